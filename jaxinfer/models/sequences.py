"""A batch of whole sequences, for the calls that run with no cache: its checks, and the decoder's pass over it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_TOKENS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import different_lengths, integer_array, is_traced, pad_rows, padded_tokens
from jaxinfer.models.buckets import pad_to_bucket
from jaxinfer.models.decoder import Model, Watcher, check_model, run_decoder
from jaxinfer.models.hooks import Hooks, checked_hooks
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.spmd import beside_model
from jaxinfer.parallel.data import all_rows, own_rows, split_rows


@struct.dataclass
class Sequences:
    tokens: Int[Array, "batch length"]
    lengths: Any = None  # [batch], if the rows were given with different ones
    segment_ids: Any = None  # [batch, length], if a row holds several sequences
    embeddings: Any = None  # [batch, length, hidden], in the place of the tokens' own
    hooks: Hooks | None = None
    remat: bool = struct.field(pytree_node=False, default=True)

    @property
    def positions(self) -> Int[Array, "batch length"]:
        """They start again at 0 wherever the segment id changes."""
        columns = jnp.broadcast_to(jnp.arange(self.tokens.shape[1]), self.tokens.shape)
        if self.segment_ids is None:
            return columns
        is_first = self.segment_ids != jnp.roll(self.segment_ids, 1, axis=1)
        return columns - lax.cummax(jnp.where(is_first, columns, 0), axis=1)

    def context(self, model: Model) -> StepContext:
        ctx = StepContext(model.dtype, hooks=self.hooks, remat=self.remat, packed=self.segment_ids is not None)
        return dataclasses.replace(ctx.at(self.positions), is_real=None if self.hooks is None else self.is_real)

    def run(self, model: Model, watch: Watcher | None = None) -> Float[Array, "batch length hidden"]:
        """The hidden states after the final norm."""
        caches = [None] * len(model.layers)
        return run_decoder(model, self.tokens, caches, self.context(model), self.embeddings, watch)[0]

    def finish(self, model: Model, results: Float[Array, "batch length ..."]) -> jax.Array:
        """With NaN from a token outside the vocabulary on and past the model's length, and 0 where a row was padded."""
        by_token = (..., *[None] * (results.ndim - 2))
        is_invalid = after_invalid_token(model, self.tokens)
        if self.segment_ids is not None:  # traced ones could not be checked
            is_invalid |= self.positions >= model.config.max_model_len
        results = jnp.where(is_invalid[by_token], jnp.nan, results)
        return results if self.lengths is None else jnp.where(self.is_real[by_token], results, 0)

    @property
    def is_real(self) -> Bool[Array, "batch length"]:
        return self.positions >= 0 if self.lengths is None else jnp.arange(self.tokens.shape[1]) < self.lengths[:, None]

    def in_a_bucket(self) -> "Sequences":
        """A hook is shown the shape that the caller gave."""
        if self.embeddings is not None or self.hooks is not None or is_traced((self.tokens, self.segment_ids)):
            return self
        tokens, segment_ids = jax.tree.map(pad_to_bucket, (self.tokens, self.segment_ids))
        return dataclasses.replace(self, tokens=tokens, segment_ids=segment_ids)


def checked_sequences(
    model: Model, tokens: Any, inputs_embeds: Any = None, segment_ids: Any = None, hooks: Any = None, remat: Any = True
) -> Sequences:
    check_model(model)
    if not isinstance(remat, bool):
        raise RequestError(f"remat={quoted(remat)} must be True or False.")
    if inputs_embeds is not None:
        inputs_embeds = _checked_embeddings(model, inputs_embeds)
        if tokens is None and (model._layer_embeddings or model.config.ngrams):
            raise RequestError("Layers of this model embed the tokens too, so give them beside inputs_embeds.")
        tokens = np.zeros(inputs_embeds.shape[:2], np.int32) if tokens is None else tokens
    elif tokens is None:
        raise RequestError("Give tokens or inputs_embeds.")
    longest = model.config.max_model_len if segment_ids is None else MAX_TOKENS
    tokens, lengths = padded_tokens(tokens, None, vocab_size=model.config.vocab_size, max_length=longest)
    if not len(tokens):
        raise RequestError("tokens has no rows.")
    if segment_ids is not None:
        segment_ids = _checked_segments(segment_ids, lengths, model.config.max_model_len)
    for name, array in {"segment_ids": segment_ids, "inputs_embeds": inputs_embeds}.items():
        if array is not None and array.shape[:2] != tokens.shape:
            raise RequestError(f"{name} has shape {list(array.shape)}, and tokens has {list(tokens.shape)}.")
    if (lengths == tokens.shape[1]).all():
        lengths = None
    else:  # the padding is masked at the end, and must not spoil a gradient before that
        tokens = tokens * (np.arange(tokens.shape[1]) < lengths[:, None])
    inputs_embeds, hooks = beside_model(model, (inputs_embeds, checked_hooks(hooks)))
    return Sequences(tokens, lengths, segment_ids, inputs_embeds, hooks, remat)


def by_dp_rank(function: Callable[..., Any], model: Model, batch: Sequences, *by_row: jax.Array) -> Any:
    """`function(batch, *by_row)` on this rank's rows, and then all ranks' results. Each has the rows first."""
    count = len(batch.tokens)
    rows = split_rows(model.mesh, count)
    own, *others = own_rows(rows, (dataclasses.replace(batch, hooks=None), *by_row))
    return all_rows(rows, function(dataclasses.replace(own, hooks=batch.hooks), *others), count)


def after_invalid_token(model: Model, tokens: Int[Array, "batch length"]) -> Bool[Array, "batch length"]:
    return jnp.cumsum((tokens < 0) | (tokens >= model.config.vocab_size), axis=1) > 0


def _checked_embeddings(model: Model, embeddings: Any) -> Any:
    size = model.config.hidden_size
    is_array = isinstance(embeddings, jax.Array | np.ndarray)
    if not is_array or embeddings.shape[2:] != (size,) or not jnp.issubdtype(embeddings.dtype, jnp.floating):
        got = f"{embeddings.dtype} of shape {list(embeddings.shape)}" if is_array else quoted(embeddings)
        raise RequestError(f"inputs_embeds must be an array of floats of shape [batch, length, {size}], not {got}.")
    return embeddings


def _checked_segments(segment_ids: Any, lengths: Int[np.ndarray, " batch"], max_length: int) -> Any:
    if own := different_lengths(segment_ids):
        if own != lengths.tolist():
            raise RequestError(f"The rows of segment_ids have lengths {quoted(own)}, unlike those of tokens.")
        segment_ids = pad_rows("segment_ids", segment_ids, own)
    segment_ids = integer_array("segment_ids", segment_ids, ("batch", "length"))
    if is_traced(segment_ids):
        return segment_ids
    for row, (ids, length) in enumerate(zip(segment_ids, lengths, strict=False)):  # the shapes are compared next
        ends = np.flatnonzero(ids[:length][1:] != ids[:length][:-1]) + 1
        if (size := np.diff(ends, prepend=0, append=length).max()) > max_length:
            raise RequestError(f"Row {row} has a segment of {size} tokens, and at most {max_length} fit. Shorten it.")
    # Two ids of 64 bits could become equal in 32.
    return np.unique(segment_ids, return_inverse=True)[1].reshape(segment_ids.shape).astype(np.int32)
