"""From a router's logits to each token's experts and their weights. The routers themselves are the plain version."""

from kernels_pallas.routing.api import MAX_TOKENS, route, select

__all__ = ["MAX_TOKENS", "route", "select"]
