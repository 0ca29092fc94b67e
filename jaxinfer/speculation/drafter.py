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
    """What `Drafter.propose` sees after each step. Below, K is `num_speculative_tokens`.

    Attributes:
        hidden: `[rows, K + 1, hidden]`, the model's last hidden states. A row's first `num_new` are those that
            predicted its new tokens.
        num_new: `[rows]`, how many tokens this step added. The drafts of a row with none are ignored.

    Example:
        >>> class Bigram(ji.Drafter):  # guesses one token, from the last token's embedding alone
        ...     def propose(self, context, state):
        ...         last = jnp.take_along_axis(context.tokens, context.lengths[:, None] - 1, axis=1)[:, 0]
        ...         drafts = jnp.full((len(last), context.num_speculative_tokens), -1)
        ...         guess = context.choose(context.logits(context.embed(last)), drafts, 0)
        ...         return drafts.at[:, 0].set(guess), state
        >>> prompts, key = [tokenizer.encode("Hello")], jax.random.key(0)
        >>> out = ji.generate(model, prompts, None, key, num_speculative_tokens=1, drafter=Bigram())
    """

    hidden: Float[Array, "rows K+1 hidden"]
    num_new: Int[Array, " rows"]
    _rows: RowState
    _model: Model
    _step: StepContext

    @property
    def num_speculative_tokens(self) -> int:
        """K, the number of drafts to propose for each row, as a Python integer."""
        return self._rows.drafts.shape[1]

    @property
    def tokens(self) -> Int[Array, "rows max_model_len"]:
        """`[rows, max_model_len]`, each row's prompt and output so far, followed by padding."""
        return self._rows.history.tokens

    @property
    def lengths(self) -> Int[Array, " rows"]:
        """`[rows]`, how many of `tokens` are real."""
        return self._rows.history.lengths

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        """Looks tokens up in the model's embedding matrix.

        Args:
            tokens: Token ids, in any shape.

        Returns:
            Their embeddings, with a last axis of the model's hidden size.
        """
        return embed(self._model.embedding, tokens, self._model.vocab)

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        """Multiplies hidden states by the model's output matrix.

        Args:
            hidden: States whose last axis has the model's hidden size, as they are after the final norm.

        Returns:
            Their logits in float32, with a last axis of the vocabulary's size.
        """
        return compute_logits(self._model, hidden, self._step)

    def choose(self, logits: Float[Array, "rows vocab"], drafts: Int[Array, "rows K"], index: Any) -> jax.Array:
        """Picks a draft as the sampler will pick the token in its place.

        It uses the same settings and the same random numbers, so logits that are close to the model's give drafts that
        are mostly accepted.

        Args:
            logits: `[rows, vocab]`, your logits for this draft.
            drafts: `[rows, K]`, of which the first `index` columns hold the drafts before this one.
            index: Which draft of the step this is, from 0.

        Returns:
            A token id for each row.
        """
        return self._rows.sample(logits[:, None], Ahead(drafts, jnp.asarray(index)[None]), self._step)[:, 0]


class Drafter(struct.PyTreeNode):
    """The base class for your own source of guessed tokens (drafts) in speculative decoding.

    Subclass it, write `propose`, and pass an instance as `drafter=` to `LLM` or `ji.generate`. A subclass is a frozen
    dataclass and a pytree, whose fields are its weights. A wrong guess costs time and never changes the output.

    Example:
        >>> class Repeat(ji.Drafter):  # guesses that the last token comes again
        ...     def init_state(self, num_rows):
        ...         return jnp.zeros(num_rows, jnp.int32)  # counts the steps, just to show a state
        ...
        ...     def propose(self, context, state):
        ...         last = jnp.take_along_axis(context.tokens, context.lengths[:, None] - 1, axis=1)
        ...         return jnp.repeat(last, context.num_speculative_tokens, axis=1), state + 1
        >>> prompts, key = [tokenizer.encode("Hello")], jax.random.key(0)
        >>> out = ji.generate(model, prompts, None, key, num_speculative_tokens=2, drafter=Repeat())
        >>> out.drafted_by_position.shape
        (1, 2)
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**{"repr": False} | options)  # a dataclass's own would print the arrays

    def __repr__(self) -> str:
        return display.line(self, *(each.name for each in dataclasses.fields(self) if each.repr))

    def init_state(self, num_rows: int) -> Any:
        """Gives the state that a row starts from, also after a preemption. Override it if the drafter has a state.

        Args:
            num_rows: The number of rows in the batch.

        Returns:
            A pytree of arrays whose first axis is `num_rows`. The default is None.
        """
        return None

    def propose(self, context: DraftContext, state: Any) -> tuple[Int[Array, "rows K"], Any]:
        """Guesses what follows each row. Every subclass must write it.

        It runs inside the jitted step, so it must be pure.

        Args:
            context: A `DraftContext`, with each row's tokens and the model's hidden states.
            state: What `init_state` or the last `propose` returned.

        Returns:
            The guesses, as integers `[rows, num_speculative_tokens]`, and a new state with the structure, shapes and
            dtypes of the old one. A row's guesses end at its first -1.
        """
        raise NotImplementedError

    # The hooks below are for a drafter that keeps a part of its state in the cache, as an MTP head does.

    _uses_head = False

    def _for_weights(self, model: Model, kernels: KernelReport, min_rows: int, num_drafts: int) -> "Drafter":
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
