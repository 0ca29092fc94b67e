"""The interface between the decoding step and whatever guesses the next few tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.core import display
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import embed
from jaxinfer.sampling.row_state import RowState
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
