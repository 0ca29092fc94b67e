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
    """The base class for your own code that changes the logits before the sampler sees them.

    Subclass it, write `apply`, and pass an instance in `logits_processors=` to `LLM`, `ji.generate` or
    `ji.start_generation`. A subclass is a frozen dataclass and a pytree, so other values in its fields compile nothing.
    Its methods run inside the jitted step, and must be pure.

    Its state must follow from the generated tokens alone, because it is tried out on drafts and rebuilt after a
    preemption. Which request a row holds changes from step to step, so treat each row by its state and not by its
    index.

    Example:
        >>> class NoStutter(ji.LogitsProcessor):  # never the same token twice in a row
        ...     def init_state(self, num_rows):
        ...         return jnp.full(num_rows, -1, jnp.int32)
        ...
        ...     def apply(self, state, logits):
        ...         return jnp.where(jnp.arange(logits.shape[1]) == state[:, None], -jnp.inf, logits)
        ...
        ...     def advance(self, state, tokens):
        ...         return tokens
        >>> prompts, key = [tokenizer.encode("Hello")], jax.random.key(0)
        >>> out = ji.generate(model, prompts, None, key, max_new_tokens=8, logits_processors=[NoStutter()])
        >>> bool(out.tokens[0, 0] == out.tokens[0, 1])
        False
    """

    def init_state(self, num_rows: int) -> Any:
        """Gives the state before any token is generated. Override it if the processor has a state.

        Args:
            num_rows: The number of rows in the batch.

        Returns:
            A pytree of arrays whose first axis is `num_rows`. The default is None.
        """
        return None

    def apply(self, state: Any, logits: Float[Array, "rows vocab"]) -> Float[Array, "rows vocab"]:
        """Gives the logits from which the next token is chosen. Every subclass must write it.

        Args:
            state: What `init_state` or `advance` returned.
            logits: `[rows, vocab]`, in float32.

        Returns:
            An array of the same shape and dtype. A logit of `-inf` rules its token out.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(state, logits).")

    def advance(self, state: Any, tokens: Int[Array, " rows"]) -> Any:
        """Gives the state once each row has chosen a token. By default the state stays as it is.

        Args:
            state: The state before that token.
            tokens: `[rows]`, the token of each row.

        Returns:
            A state with the same structure, shapes and dtypes.
        """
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
