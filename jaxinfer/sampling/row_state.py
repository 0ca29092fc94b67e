"""Sequences in mid-generation, and what they have produced."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.core.status import Status
from jaxinfer.models.layers.context import StepContext
from jaxinfer.sampling.packing import NO_TOKEN, PackedSampling
from jaxinfer.sampling.sampler import Ahead, History, sample


@struct.dataclass
class Speculation:
    drafts: Int[Array, "rows K"]  # for the next step to verify, then NO_TOKEN
    drafter_state: Any
    drafted: Int[Array, "rows K"]  # counts so far, by draft position
    accepted: Int[Array, "rows K"]

    @staticmethod
    def start(num_rows: int, num_drafts: int, drafter_state: Any) -> "Speculation":
        none = jnp.zeros((num_rows, num_drafts), jnp.int32)
        return Speculation(none + NO_TOKEN, drafter_state, none, none)


@struct.dataclass
class RowState:
    """All that a row has beside its blocks, in both drivers. Every leaf has rows as its first axis.

    Once a running row is prefilled, the cache holds all of its history but the last token.
    """

    history: History
    sampling: PackedSampling
    keys: UInt32[Array, "rows 2"]
    running: Bool[Array, " rows"]
    stopped: Bool[Array, " rows"]  # ended on a stop token
    status: Int[Array, " rows"]
    speculation: Speculation | None
    processor_states: tuple[Any, ...]

    @property
    def drafts(self) -> Int[Array, "rows K"]:
        return self.history.tokens[:, :0] if self.speculation is None else self.speculation.drafts

    @property
    def room(self) -> Int[Array, " rows"]:
        """The tokens that each may still produce."""
        history = self.history
        return jnp.minimum(history.tokens.shape[1], history.prompt_lengths + self.sampling.max_tokens) - history.lengths

    def sample(
        self, logits: Float[Array, "rows width vocab"], ahead: Ahead, ctx: StepContext
    ) -> Int[Array, "rows width"]:
        return sample(logits, self.sampling, self.history, ahead, self.keys, self.running, ctx.backend("truncation"))

    def with_failures(self, status: Int[Array, " rows"]) -> "RowState":
        failed = self.running & (status != Status.OK)
        return dataclasses.replace(self, running=self.running & ~failed, status=jnp.where(failed, status, self.status))


@struct.dataclass
class Emitted:
    """Each row's new tokens, padded with zeros."""

    tokens: Int[Array, "rows width"]
    logprobs: Float[Array, "rows width"]
    top_tokens: Int[Array, "rows width top"]
    top_logprobs: Float[Array, "rows width top"]
    # With drafts: the token's place in its step, the drafts of that step, and whether it is an accepted one.
    trials: Int[Array, "rows width 3"] | None = None

    @staticmethod
    def nothing(rows: RowState, width: int) -> "Emitted":
        top = (len(rows.running), width, rows.sampling.logprobs)
        trials = None if rows.speculation is None else jnp.zeros((*top[:2], 3), jnp.int32)
        tokens, top_tokens = jnp.zeros(top[:2], jnp.int32), jnp.zeros(top, jnp.int32)
        return Emitted(tokens, tokens.astype(jnp.float32), top_tokens, top_tokens.astype(jnp.float32), trials)


def put_runs(array: jax.Array, starts: jax.Array, counts: jax.Array, values: jax.Array) -> jax.Array:
    """Writes each row's first `counts` values from column `starts` on."""
    if values.shape[:2] == (1, 1):  # a scatter of one element costs a GPU three kernels, and the second is dropped
        values = jnp.repeat(values, 2, axis=1)
    offsets = jnp.arange(values.shape[1])
    columns = jnp.where(offsets < counts[:, None], starts[:, None] + offsets, array.shape[1])
    return array.at[jnp.arange(len(array))[:, None], columns].set(values, mode="drop")


def where_rows(mask: Bool[Array, " rows"], chosen: Any, others: Any) -> Any:
    """For pytrees whose leaves all have rows as their first axis."""
    return jax.tree.map(lambda x, y: jnp.where(mask.reshape(-1, *[1] * (x.ndim - 1)), x, y), chosen, others)
