"""Drafts with the model's MTP head. Its state is a group of the cache, so it is paged, split and shared like any."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.cache.groups import Cache
from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import DraftAttentionSpec, GroupSpec
from jaxinfer.cache.tiles import Chunk, one_tile_each
from jaxinfer.cache.view import layer_caches, with_pools_of
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import embed
from jaxinfer.sampling.packing import NO_TOKEN
from jaxinfer.speculation import draft_head
from jaxinfer.speculation.draft_logits import MAX_ROWS, draft_logits, narrow_copy
from jaxinfer.speculation.drafter import DraftContext, Drafter
from kernels_pallas.quantized.weight import Quantized


class MTPDrafter(Drafter):
    """Between steps, the head has a slot for every cached token, written from the model's own hidden states."""

    output_copy: Quantized | None = struct.field(default=None, repr=False, kw_only=True)
    head_copies: draft_head.Copies | None = struct.field(default=None, repr=False, kw_only=True)

    _uses_head = True

    def _for_weights(self, model: Model, kernels: KernelReport, min_rows: int, num_drafts: int) -> Drafter:
        copy = narrow_copy(model, kernels) if min_rows <= MAX_ROWS else None
        head_copies = None if copy is None else draft_head.narrow_copies(model, kernels, min_rows * (num_drafts + 1))
        return dataclasses.replace(self, output_copy=copy, head_copies=head_copies)

    def _cache_specs(self, config: ModelConfig, options: StepOptions) -> list[GroupSpec]:
        return [config.mtp.cache_spec(options)] if config.mtp else []

    def _lookahead(self, num_drafts: int) -> dict[str, int]:
        return {DraftAttentionSpec.kind: num_drafts - 1}

    def _on_prefill(self, model: Model, cache: Cache, chunk: Chunk, ctx: StepContext) -> Cache:
        return run_head(model, cache, chunk, ctx)[1]

    def _draft(self, context: DraftContext, state: Any, cache: Cache) -> tuple[Int[Array, "rows K"], Any, Cache]:
        model, ctx, rows = context._model, context._step, context._rows
        row, count, cached = jnp.arange(len(context.lengths)), context.num_speculative_tokens, cache.lengths
        if self.head_copies and len(row) * (count + 1) <= draft_head.MAX_TOKENS:
            model, ctx = draft_head.with_copies(model, ctx, self.head_copies)

        # The slots of the accepted drafts were written from guessed hidden states, so they are written again.
        tiles = one_tile_each(cached - context.num_new, context.num_new, count + 1)
        next_tokens = context.tokens.at[row[:, None], tiles.positions + 1].get(mode="clip")
        hidden, cache = run_head(model, cache, Chunk(tiles, context.hidden, next_tokens), ctx)
        hidden = hidden[row, jnp.maximum(context.num_new - 1, 0)]
        drafts = jnp.full((len(row), count), NO_TOKEN, jnp.int32)
        drafts = drafts.at[:, 0].set(context.choose(draft_logits(model, self.output_copy, hidden, ctx), drafts, 0))

        def draft_next(
            index: jax.Array, carry: tuple[Cache, jax.Array, jax.Array]
        ) -> tuple[Cache, jax.Array, jax.Array]:
            cache, hidden, drafts = carry
            writes = rows.running & (context.num_new > 0) & (index <= rows.room)
            tiles = one_tile_each(cached + index - 1, writes.astype(jnp.int32), 1)
            hidden, cache = run_head(model, cache, Chunk(tiles, hidden[:, None], drafts[:, index - 1, None]), ctx)
            chosen = context.choose(draft_logits(model, self.output_copy, hidden[:, 0], ctx), drafts, index)
            return cache, hidden[:, 0], drafts.at[:, index].set(chosen)

        if count > 1:
            cache, _, drafts = lax.fori_loop(1, count, draft_next, (cache, hidden, drafts))
        return drafts, state, cache


def run_head(model: Model, cache: Cache, chunk: Chunk, ctx: StepContext) -> tuple[jax.Array, Cache]:
    assert model.mtp is not None
    layers = [len(model.layers)]  # its pool comes after those of the model's layers
    (view,) = layer_caches(cache, layers, chunk.tiles)
    embeddings = embed(model.embedding, chunk.next_tokens, model.vocab)
    hidden, updated = model.mtp(chunk.hidden, embeddings, view, ctx.over(chunk.tiles))
    return hidden, with_pools_of(cache, layers, [updated])
