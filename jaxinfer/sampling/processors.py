"""The hook by which something with a state of its own changes the logits before the sampler."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import quoted
from jaxinfer.sampling.row_state import where_rows
from jaxinfer.sampling.sampler import History

States = tuple[Any, ...]  # one for each processor


class LogitsProcessor(struct.PyTreeNode):
    """Changes the logits before the sampler. A subclass is a dataclass and a pytree, and its methods are pure.

    Its state must follow from the generated tokens alone: it is tried out on drafts, and rebuilt after a preemption.
    Which request a row holds changes from step to step, so treat each row by its state.
    """

    def init_state(self, num_rows: int) -> Any:
        """A pytree of arrays with rows as their first axis."""
        return None

    def apply(self, state: Any, logits: Float[Array, "rows vocab"]) -> Float[Array, "rows vocab"]:
        """The logits from which the next token is chosen. -inf rules one out."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(state, logits).")

    def advance(self, state: Any, tokens: Int[Array, " rows"]) -> Any:
        """The state once each row has chosen its token."""
        return state


def checked_processors(given: Any, vocab_size: int) -> tuple[LogitsProcessor, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, LogitsProcessor) for each in given):
        raise RequestError(f"logits_processors={quoted(given)} must be a list of instances of ji.LogitsProcessor.")

    def try_out(processor: LogitsProcessor, rows: int = 3) -> None:
        name, state = type(processor).__name__, jax.tree.map(jnp.asarray, processor.init_state(rows))
        if any(leaf.shape[:1] != (rows,) for leaf in jax.tree.leaves(state)):
            raise RequestError(f"{name}.init_state must return arrays whose first axis is num_rows.")
        logits = jnp.zeros((rows, vocab_size), jnp.float32)
        for method, new, old in (
            ("apply", processor.apply(state, logits), logits),
            ("advance", processor.advance(state, jnp.zeros(rows, jnp.int32)), state),
        ):
            got, expected = jax.tree.map(_type_of, new), jax.tree.map(_type_of, old)
            if got != expected:
                raise RequestError(f"{name}.{method} was given {expected} and returned {got}. They must be alike.")

    for processor in given:
        jax.eval_shape(try_out, processor)
    return tuple(given)


def _type_of(array: Any) -> str:
    return f"{jnp.result_type(array)}{list(jnp.shape(array))}"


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
