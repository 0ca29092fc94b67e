"""Passes of the model over a cache. Each plans its blocks, allocates them and only then writes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.cache.groups import Cache, drop_dead_blocks
from jaxinfer.cache.planner import grant, plan_blocks
from jaxinfer.cache.tiles import TILE_WIDTH, Chunk, Tiles, cut_tiles
from jaxinfer.cache.view import LayerCache, layer_caches, with_pools_of
from jaxinfer.core.status import Status, first_failure
from jaxinfer.models.decoder import ExpertLoad, Model, no_load, run_decoder
from jaxinfer.models.layers.context import StepContext
from jaxinfer.speculation.drafter import Drafter
from kernels_pallas.ragged import count_pieces


class Pass(NamedTuple):
    """The model's run over some tiles, before the cache has taken it in."""

    ctx: StepContext
    hidden: Float[Array, "tiles width hidden"]
    views: list[LayerCache]
    load: ExpertLoad
    last_input: Any = None  # of the last layer, like `hidden`


class Runs(NamedTuple):
    """For each sequence, `tokens[first : first + count]`."""

    tokens: Int[Array, "seqs length"]
    first: Int[Array, " seqs"]
    counts: Int[Array, " seqs"]
    max_count: int
    tile_width: int = TILE_WIDTH


def token_status(model: Model, tokens: Int[Array, "seqs length"], lengths: Int[Array, " seqs"]) -> jax.Array:
    used = jnp.arange(tokens.shape[1]) < lengths[:, None]
    return first_failure(
        ((lengths < 0) | (lengths > tokens.shape[1]), Status.INVALID_LENGTH),
        ((used & ((tokens < 0) | (tokens >= model.config.vocab_size))).any(axis=1), Status.INVALID_TOKEN),
    )


def reserve(cache: Cache, counts: jax.Array, max_growth: int, lookahead: Any = 0) -> tuple[Cache, jax.Array, jax.Array]:
    """Allocates for the new tokens. Returns the cache, the count that each sequence may write, and the statuses."""
    plan = plan_blocks(cache, counts, lookahead=lookahead)
    return grant(cache, plan, max_growth), jnp.where(plan.status == Status.OK, counts, 0), plan.status


def tokens_of(tokens: Int[Array, "seqs length"], tiles: Tiles, shifts: Int[Array, " seqs"]) -> jax.Array:
    """Each tile's, and the one after them. A token's column is its position plus its sequence's shift."""
    columns = (tiles.start + shifts[tiles.seq])[:, None] + jnp.arange(tiles.width + 1)
    return tokens.at[tiles.seq[:, None], columns].get(mode="clip")


def run_tiles(
    model: Model,
    cache: Cache,
    tokens: Int[Array, "tiles width"],
    tiles: Tiles,
    ctx: StepContext,
    pending: Mapping[int, Any] | None = None,
) -> Pass:
    """`pending` has, by layer, what earlier steps have left for it to store."""
    views = layer_caches(cache, range(len(model.layers)), tiles)
    for index, left in (pending or {}).items():
        views[index] = dataclasses.replace(views[index], pending=left)
    inputs, ctx = [], ctx.over(tiles)
    results = run_decoder(model, tokens, views, ctx, watch=lambda index, layer, x: inputs.append(x))
    return Pass(ctx, *results, inputs[-1].total())


def commit(model: Model, cache: Cache, done: Pass, counts: Int[Array, " tiles"]) -> Cache:
    """Adds each tile's first `counts` tokens to its sequence. Only a tentative tile may keep fewer than it has."""
    views, tiles = done.views, done.ctx.tiles
    if tiles.tentative:
        ctx = done.ctx.over(dataclasses.replace(tiles, count=counts, tentative=False))
        views = [layer.commit(view, ctx) for layer, view in zip(model.layers, views, strict=True)]
    cache = with_pools_of(cache, range(len(views)), views)
    lengths = cache.lengths.at[tiles.seq].add(counts) if tiles.chained else cache.lengths + counts
    return drop_dead_blocks(dataclasses.replace(cache, lengths=lengths))


def prefill_runs(
    model: Model,
    cache: Cache,
    runs: Runs,
    budget: int,
    ctx: StepContext,
    drafter: Drafter | None = None,
    visit: Callable[[Chunk, Any], Any] = lambda chunk, notes: notes,
    notes: Any = None,
) -> tuple[Cache, Any, Int[Array, " seqs"], ExpertLoad]:
    """Prefills in chunks of at most `budget` tokens, and shows each to the drafter and to `visit`.

    Also returns the notes that `visit` has kept, the statuses and the load.
    """
    cached = cache.lengths
    cache, counts, status = reserve(cache, runs.counts, runs.max_count)
    width = min(runs.tile_width, budget, runs.max_count)
    chunk_tiles = min(budget // width, len(cached) * -(-runs.max_count // width))

    def run_chunk(index: jax.Array, carry: tuple[Cache, Any, ExpertLoad]) -> tuple[Cache, Any, ExpertLoad]:
        cache, notes, load = carry
        tiles = cut_tiles(cached, counts, width, index * chunk_tiles + jnp.arange(chunk_tiles, dtype=jnp.int32))
        tokens = tokens_of(runs.tokens, tiles, runs.first - cached)
        done = run_tiles(model, cache, tokens[:, :-1], tiles, ctx)
        cache = commit(model, cache, done, tiles.count)
        chunk = Chunk(tiles, done.hidden, tokens[:, 1:], done.last_input)
        cache = cache if drafter is None else drafter._on_prefill(model, cache, chunk, ctx)
        return cache, visit(chunk, notes), load + done.load

    num_chunks = -(-count_pieces(counts, width).sum(dtype=jnp.int32) // chunk_tiles)
    cache, notes, load = lax.fori_loop(jnp.int32(0), num_chunks, run_chunk, (cache, notes, no_load(model)))
    return cache, notes, status, load
