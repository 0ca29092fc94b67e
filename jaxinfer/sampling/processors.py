"""The hook by which something with a state of its own, such as a grammar, changes the logits before the sampler."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.sampling.row_state import where_rows
from jaxinfer.sampling.sampler import History

States = tuple[Any, ...]  # one for each processor


class LogitsProcessor(struct.PyTreeNode):
    """Its state follows from the generated tokens alone, so it is rebuilt after a preemption."""

    def init_state(self, num_rows: int) -> Any:
        """A pytree of arrays with rows as their first axis."""
        return None

    def apply(self, state: Any, logits: Float[Array, "rows vocab"]) -> Float[Array, "rows vocab"]:
        raise NotImplementedError

    def advance(self, state: Any, tokens: Int[Array, " rows"]) -> Any:
        return state


def process(
    processors: Sequence[LogitsProcessor], states: States, logits: Float[Array, "rows K+1 vocab"], drafts: jax.Array
) -> Float[Array, "rows K+1 vocab"]:
    """Each position gets the states that the drafts before it would leave."""
    if not processors:
        return logits
    processed = list(jnp.unstack(logits, axis=1))
    for processor, state in zip(processors, states, strict=True):
        for place in range(len(processed)):
            state = processor.advance(state, jnp.maximum(drafts[:, place - 1], 0)) if place else state
            processed[place] = processor.apply(state, processed[place])
    return jnp.stack(processed, axis=1)


def advance(
    processors: Sequence[LogitsProcessor], states: States, history: History, start: jax.Array, most: int | None = None
) -> States:
    """Over each row's tokens from `start` on. A static bound on their number spares a GPU a loop."""

    def step(offset: Any, states: States) -> States:
        tokens = history.tokens.at[jnp.arange(len(start)), start + offset].get(mode="clip")
        advanced = tuple(each.advance(state, tokens) for each, state in zip(processors, states, strict=True))
        return where_rows(start + offset < history.lengths, advanced, states)

    return lax.fori_loop(0, most or (history.lengths - start).max(), step, states) if processors else ()
