"""A user's function that may change what a layer puts out: `hooks(layer, hidden, positions) -> hidden`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import quoted
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.layers.norm import Residual

Hooks = Callable[[int, Float[Array, "tiles width hidden"], Int[Array, "tiles width"]], jax.Array]


def checked_hooks(hooks: Any) -> Hooks | None:
    """As a pytree. A bare function becomes one with no leaves."""
    if hooks is None:
        return None
    if not callable(hooks) or isinstance(hooks, type):
        raise RequestError(
            f"hooks={quoted(hooks)} must be a function of (layer, hidden, positions), such as "
            "jax.tree_util.Partial(steer, vector)."
        )
    if not jax.tree_util.all_leaves([hooks]):
        return hooks
    if not isinstance(hooks, functools.partial) and not inspect.isfunction(inspect.unwrap(hooks)):
        raise RequestError(
            f"hooks={quoted(hooks)} belongs to an object that is no pytree, so a change to that would go unnoticed. "
            "Make its class a flax.struct.dataclass, or pass jax.tree_util.Partial(function, *its_arrays)."
        )
    return jax.tree_util.Partial(hooks)


def try_hooks(hooks: Hooks, config: ModelConfig, dtype: Any) -> None:
    """Raises now what tracing a step would."""

    def run(hooks: Hooks) -> None:
        x = Residual.start(jnp.zeros((2, 3, config.residual_size), dtype), 1.0)
        for layer in range(len(config.mixers)):
            apply_hooks(hooks, layer, x, jnp.zeros((2, 3), jnp.int32))

    jax.eval_shape(run, hooks)


def apply_hooks(hooks: Hooks, layer: int, x: Residual, positions: Int[Array, "tiles width"]) -> Residual:
    changed = hooks(layer, hidden := x.total(), positions)
    if changed is hidden:  # then the addition can still wait for the next norm
        return x
    if getattr(changed, "shape", None) != hidden.shape:
        got = f"shape {list(changed.shape)}" if hasattr(changed, "shape") else quoted(changed)
        raise RequestError(
            f"The hook was given shape {list(hidden.shape)} after layer {layer}, and returned {got}. "
            "It must return hidden states of that same shape."
        )
    kept = jnp.where(positions[..., None] >= 0, changed, hidden).astype(hidden.dtype)  # padding stays finite
    return Residual.start(kept, x.factor)
