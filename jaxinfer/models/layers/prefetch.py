"""Says which weight is read next, so that a product's kernel can fetch it while it works on its own."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import jax

from jaxinfer.models.layers.linear import Linear

if TYPE_CHECKING:
    from jaxinfer.models.layers.context import StepContext
    from jaxinfer.models.layers.decoder_layer import Layer


def _weights(module: Any) -> tuple[jax.Array, ...]:
    """The first matrix of each Linear. A module's fields are in the order of their use."""
    leaves = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Linear))
    return tuple(leaf.matrices[0] for leaf in leaves if isinstance(leaf, Linear))


def read_order(layer: Layer) -> tuple[Any, ...]:
    """None stands for the experts, since it is not known which come next."""
    if all(weight.ndim == 2 for weight in _weights(layer)):
        return _weights(layer)
    moe: Any = layer.feed_forward
    last = _weights(layer.mixer and layer.mixer.output)
    inner = [weight for weight in _weights(layer.mixer) if weight is not last[0]]
    return *inner, *last, *_weights(moe.router), None, *_weights(moe.down)


def upcoming(ctx: StepContext, linear: Linear) -> jax.Array | None:
    """The weight that is read after this one, or its codes."""
    following = (after for own, after in itertools.pairwise(ctx.read_order) if own is linear.matrices[0])
    return next((getattr(weight, "codes", weight) for weight in following), None)
