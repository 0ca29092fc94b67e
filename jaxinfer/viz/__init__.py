"""Pictures of the cache, the experts, drafts and an engine's run. The names below are public."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError('jaxinfer.viz needs matplotlib. Install it with: pip install "jaxinfer[viz]"')

from jaxinfer.viz.acceptance import plot_acceptance
from jaxinfer.viz.drafts import show_drafts
from jaxinfer.viz.experts import plot_experts
from jaxinfer.viz.pages import plot_pages
from jaxinfer.viz.pool_use import plot_pool_use

__all__ = ["plot_acceptance", "plot_experts", "plot_pages", "plot_pool_use", "show_drafts"]
