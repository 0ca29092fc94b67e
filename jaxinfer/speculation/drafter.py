"""The interface between the decoding step and whatever guesses the next few tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.cache.groups import Cache
from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import GroupSpec
from jaxinfer.cache.tiles import Chunk
from jaxinfer.core import display
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import embed
from jaxinfer.sampling.row_state import RowState, where_rows
from jaxinfer.sampling.sampler import Ahead

MAX_DRAFTS = 8


@dataclasses.dataclass(frozen=True, repr=False)
class DraftContext:
    """What a drafter sees after a step."""

    hidden: Float[Array, "rows K+1 hidden"]  # the first `num_new` are the states that predicted the new tokens
    num_new: Int[Array, " rows"]  # tokens that this step added; the drafts of a row with none are ignored
    _rows: RowState
    _model: Model
    _step: StepContext

    @property
    def num_speculative_tokens(self) -> int:
        return self._rows.drafts.shape[1]

    @property
    def tokens(self) -> Int[Array, "rows max_model_len"]:
        """Each row's prompt and output so far, then padding."""
        return self._rows.history.tokens

    @property
    def lengths(self) -> Int[Array, " rows"]:
        return self._rows.history.lengths

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        return embed(self._model.embedding, tokens, self._model.vocab)

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        return compute_logits(self._model, hidden, self._step)

    def choose(self, logits: Float[Array, "rows vocab"], drafts: Int[Array, "rows K"], index: Any) -> jax.Array:
        """Picks draft number `index`, after `drafts[:, :index]`, as the sampler will pick the token in its place.

        It uses the same settings and the same noise, so logits that are close to the model's are mostly accepted.
        """
        return self._rows.sample(logits[:, None], Ahead(drafts, jnp.asarray(index)[None]), self._step)[:, 0]


class Drafter(struct.PyTreeNode):
    """Subclass it and write `propose`. A subclass is a frozen dataclass and a pytree, whose fields are its weights."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**{"repr": False} | options)  # a dataclass's own would print the arrays

    def __repr__(self) -> str:
        return display.line(self, *(each.name for each in dataclasses.fields(self) if each.repr))

    def init_state(self, num_rows: int) -> Any:
        """A pytree of arrays with rows as their first axis. A row starts from it, also after a preemption."""
        return None

    def propose(self, context: DraftContext, state: Any) -> tuple[Int[Array, "rows K"], Any]:
        """Returns K guesses at what follows each row, and the new state. A row's guesses end at its first -1.

        It runs inside the jitted step. A wrong guess costs time and never changes the output.
        """
        raise NotImplementedError

    # The hooks below are for a drafter that keeps a part of its state in the cache, as an MTP head does.

    _uses_head = False

    def _for_weights(self, model: Model, kernels: KernelReport, min_rows: int) -> "Drafter":
        """With whatever it derives from the model's weights, for steps of at least so many rows."""
        return self

    def _cache_specs(self, config: ModelConfig, options: StepOptions) -> list[GroupSpec]:
        """Those of its own layers, whose pools come after the model's."""
        return []

    def _lookahead(self, num_drafts: int) -> dict[str, int]:
        """By group, the most positions that it writes past a step's own."""
        return {}

    def _on_prefill(self, model: Model, cache: Cache, chunk: Chunk, ctx: StepContext) -> Cache:
        return cache

    def _draft(self, context: DraftContext, state: Any, cache: Cache) -> tuple[Int[Array, "rows K"], Any, Cache]:
        drafts, new_state = _checked(self.propose(context, state), context._rows.drafts.shape, state)
        return drafts, where_rows(context.num_new > 0, new_state, state), cache


def _checked(proposal: Any, shape: tuple[int, ...], old_state: Any) -> tuple[jax.Array, Any]:
    if not isinstance(proposal, tuple) or len(proposal) != 2:
        raise ValueError(f"A drafter's propose must return (drafts, state), not a {type(proposal).__name__}.")
    drafts, state = jnp.asarray(proposal[0]), proposal[1]
    if drafts.shape != shape or not jnp.issubdtype(drafts.dtype, jnp.integer):
        raise ValueError(
            f"A drafter must propose integers of shape {list(shape)}, [rows, num_speculative_tokens], "
            f"not {drafts.dtype} of shape {list(drafts.shape)}."
        )
    before, after = (
        jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree) for tree in (old_state, state)
    )
    if before != after:
        raise ValueError(f"A drafter's propose must return a state like that of its init_state, {before}, not {after}.")
    return drafts.astype(jnp.int32), state
