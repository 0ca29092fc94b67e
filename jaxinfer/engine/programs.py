"""The engine's three compiled programs. They donate the cache and the rows.

The rows stay on the device between calls, but for their sampling settings, whose shapes depend on who is running.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.cache.groups import Cache, Pool
from jaxinfer.cache.tiles import Chunk
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.decoding import loop
from jaxinfer.decoding.config import Plugins
from jaxinfer.decoding.passes import Runs, prefill_runs
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.spmd import on_mesh
from jaxinfer.sampling.packing import PackedSampling
from jaxinfer.sampling.row_state import Emitted, RowState, where_rows
from jaxinfer.sampling.sampler import History, sample_keys


class Edits(NamedTuple):
    copies: dict[str, Int[Array, "most 2"]]  # by group: source and target, then -1
    tokens: Int[Array, "3 most"]  # row, position and value; padding has a row past the end
    # Of the request that arrives in each row. A length of 0 leaves the row as it is.
    lengths: Int[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    seeds: UInt32[Array, "rows 2"]
    sample_indices: Int[Array, " rows"]


class Scores(NamedTuple):
    """Of the token after each scored position, row after row."""

    logprobs: Float[Array, " budget"]
    is_greedy: Bool[Array, " budget"]
    top: tuple[Float[Array, "budget top"], Int[Array, "budget top"]] | None  # of the likeliest, and their ids


_Notes = tuple[Scores | None, Int[Array, " rows"]]  # and the tokens whose hidden state is not finite


class Outcome(NamedTuple):
    emitted: Emitted
    lengths: Int[Array, " rows"]
    running: Bool[Array, " rows"]
    stopped: Bool[Array, " rows"]
    status: Int[Array, " rows"]


@functools.partial(jax.jit, donate_argnums=(1, 2))
@on_mesh
def edit(model: Model, cache: Cache, rows: RowState, plugins: Plugins, edits: Edits) -> tuple[Cache, RowState]:
    groups = {
        name: dataclasses.replace(group, pools=_copy_blocks(group.pools, edits.copies[name]))
        for name, group in cache.groups.items()
    }
    row, position, value = edits.tokens
    tokens = rows.history.tokens.at[row, position].set(value, mode="drop")
    history, keys = History(tokens, edits.lengths, edits.prompt_lengths), sample_keys(edits.seeds, edits.sample_indices)
    rows = where_rows(edits.lengths > 0, loop.start_rows(history, None, keys, plugins, rows.drafts.shape[1]), rows)
    rows = dataclasses.replace(rows, history=dataclasses.replace(rows.history, tokens=tokens))
    return dataclasses.replace(cache, groups=groups), rows


def _copy_blocks(pools: dict[int, Pool], copies: jax.Array) -> dict[int, Pool]:
    """In order, because the source of one copy may be the target of a later one."""

    def read(pools: dict[int, Pool], index: Any) -> Any:
        return jax.tree.map(lambda pool: lax.dynamic_index_in_dim(pool, copies[index, 0]), pools)

    def copy(index: jax.Array, carry: Any) -> Any:
        pools = jax.tree.map(lambda *pair: lax.dynamic_update_index_in_dim(*pair, copies[index, 1], 0), *carry)
        # A block crosses from one turn to the next: read and written in one turn, its whole pool would be copied.
        return pools, read(pools, index + 1)

    return lax.fori_loop(0, (copies[:, 0] >= 0).sum(), copy, (pools, read(pools, 0)))[0]


@functools.partial(jax.jit, static_argnames=("chunk", "tile_width", "top", "budget", "kernels"), donate_argnums=1)
@on_mesh
def prefill(
    model: Model,
    cache: Cache,
    tokens: Int[Array, "rows max_model_len"],
    plugins: Plugins,
    counts: Int[Array, " rows"],
    num_scored: Int[Array, " rows"] | None,
    *,
    chunk: int,
    tile_width: int,
    top: int,
    budget: int,
    kernels: KernelReport,
) -> tuple[Cache, _Notes, Int[Array, " rows"]]:
    """Caches the next `counts` tokens of each row, at most `budget` in all, and scores the last `num_scored`."""
    ends, ctx = cache.lengths + counts, plugins.context(model, kernels)

    def visit(done: Chunk, notes: _Notes) -> _Notes:
        (scores, non_finite), row, positions = notes, done.tiles.seq[:, None], done.tiles.positions
        if scores is not None and num_scored is not None:
            scored = (positions >= 0) & (positions >= (ends - num_scored)[row])
            places = jnp.where(scored, (jnp.cumsum(num_scored) - ends)[row] + positions, budget)
            scores = _score(model, done, places, scores)
        found = (positions >= 0) & ~jnp.isfinite(done.hidden).all(axis=2)
        return scores, non_finite.at[row].add(found.sum(axis=1, keepdims=True))

    likeliest = (jnp.zeros((budget, top), jnp.float32), jnp.zeros((budget, top), jnp.int32)) if top else None
    blank = None if num_scored is None else Scores(jnp.zeros(budget, jnp.float32), jnp.zeros(budget, bool), likeliest)
    runs, start = Runs(tokens, cache.lengths, counts, budget, tile_width), (blank, jnp.zeros(len(counts), int))
    return prefill_runs(model, cache, runs, chunk, ctx, plugins.drafter, visit, start)[:3]


def _score(model: Model, done: Chunk, places: Int[Array, "tiles width"], scores: Scores) -> Scores:
    """Only one tile's logits exist at a time, and a tile of pure context has none."""
    wanted = (places < len(scores.logprobs)).any(axis=1)
    (tiles,) = jnp.nonzero(wanted, size=len(wanted))

    def score_tile(index: jax.Array, scores: Scores) -> Scores:
        tile = tiles[index]
        own = jax.tree.map(lambda array: array[tile][None], done)
        logits, targets = (
            compute_logits(model, own.hidden, StepContext(model.dtype).over(own.tiles))[0],
            own.next_tokens[0],
        )
        of_all = jax.nn.log_softmax(logits)
        logprobs = jnp.take_along_axis(of_all, targets[:, None], axis=1, mode="clip")[:, 0]
        top: Any = scores.top and tuple(lax.top_k(of_all, scores.top[0].shape[1]))
        new = Scores(logprobs, (logits.argmax(axis=1) == targets) & jnp.isfinite(logprobs), top)
        return jax.tree.map(lambda old, values: old.at[places[tile]].set(values, mode="drop"), scores, new)

    return lax.fori_loop(0, wanted.sum(), score_tile, scores)


@functools.partial(jax.jit, static_argnames=("max_steps", "kernels"), donate_argnums=(1, 2))
@on_mesh
def decode(
    model: Model,
    cache: Cache,
    all_rows: RowState,
    plugins: Plugins,
    sampling: PackedSampling,
    chosen: Int[Array, " rows"],
    steps: Int[Array, ""],
    *,
    max_steps: int,
    kernels: KernelReport,
) -> tuple[Cache, RowState, Outcome]:
    """Steps the `chosen` rows, which are padded with one past the end."""
    rows = jax.tree.map(lambda array: array.at[chosen].get(mode="clip"), all_rows)
    rows = dataclasses.replace(rows, sampling=sampling, running=chosen < len(all_rows.running))
    emitted, ctx = Emitted.nothing(rows, max_steps * (rows.drafts.shape[1] + 1)), plugins.context(model, kernels)
    cache, rows, emitted, _ = loop.decode(model, cache, rows, plugins, emitted, rows.history.lengths, steps, ctx)
    kept = dataclasses.replace(rows, sampling=all_rows.sampling)  # which is None
    all_rows = jax.tree.map(lambda array, new: array.at[chosen].set(new, mode="drop"), all_rows, kept)
    return cache, all_rows, Outcome(emitted, rows.history.lengths, rows.running, rows.stopped, rows.status)
