"""The engine's compiled programs. They donate the cache and the rows.

The rows stay on the device between calls, but for their sampling settings, whose shapes depend on who is running.
Between calls the cache is only its pools, and each call brings the tables of its own sequences.
"""

import dataclasses
import inspect
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.cache.groups import Cache, Pool
from jaxinfer.cache.tiles import Chunk
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.decoding import loop
from jaxinfer.decoding.config import Plugins
from jaxinfer.decoding.mixed import mixed_step
from jaxinfer.decoding.passes import Runs, prefill_runs
from jaxinfer.engine.config import MAX_STEPS
from jaxinfer.engine.transfer import Bundle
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


class Prompts(NamedTuple):
    """Each row caches its next `counts` tokens, and scores the last `num_scored` of those."""

    tables: dict[str, BlockTable]
    cached: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    num_scored: Int[Array, " rows"] | None


class Steps(NamedTuple):
    """The `chosen` rows, which are padded with one past the end, take so many steps. The device knows their lengths."""

    tables: dict[str, BlockTable]
    chosen: Int[Array, " chosen"]
    sampling: PackedSampling
    number: Int[Array, ""]


class Scores(NamedTuple):
    """The scores of the token after each scored position, row after row."""

    logprobs: Float[Array, " budget"]
    is_greedy: Bool[Array, " budget"]
    top: tuple[Float[Array, "budget top"], Int[Array, "budget top"]] | None  # of the likeliest, and their ids


class Notes(NamedTuple):
    """What a prefill reports to the host."""

    scores: Scores | None
    non_finite: Int[Array, " rows"]  # tokens whose hidden state is not finite
    status: Int[Array, " rows"]


class Outcome(NamedTuple):
    emitted: Emitted
    lengths: Int[Array, " rows"]
    running: Bool[Array, " rows"]
    stopped: Bool[Array, " rows"]
    status: Int[Array, " rows"]


def only_pools(cache: Cache) -> Cache:
    return _with_tables(cache, dict.fromkeys(cache.groups), None)


def _with_tables(cache: Cache, tables: dict[str, Any], lengths: Any) -> Cache:
    return dataclasses.replace(cache._with_blocks(lambda name, _: tables[name]), lengths=lengths)


def _program(function: Any) -> Any:
    """`function(model, cache, rows, plugins, *inputs, **sizes)` returns the cache, the rows, and its results.

    The program takes those inputs as a Bundle, and returns the results as one.
    """

    def run(model: Model, cache: Cache, rows: RowState, plugins: Plugins, inputs: Bundle, **sizes: Any) -> Any:
        cache, rows, *results = function(model, cache, rows, plugins, *inputs.open(), **sizes)
        return cache, rows, Bundle.of(results, jnp)

    run.__name__ = function.__name__
    return jax.jit(on_mesh(run), static_argnames=inspect.getfullargspec(function).kwonlyargs, donate_argnums=(1, 2))


@_program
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


@_program
def prefill(
    model: Model,
    cache: Cache,
    rows: RowState,
    plugins: Plugins,
    prompts: Prompts,
    *,
    chunk: int,
    tile_width: int,
    top: int,
    budget: int,
    kernels: KernelReport,
) -> tuple[Cache, RowState, Notes]:
    """At most `budget` tokens in all, in passes of `chunk`."""
    tables, cached, counts, num_scored = prompts
    ends, ctx = cached + counts, plugins.context(model, kernels)

    def visit(done: Chunk, notes: Any) -> Any:
        (scores, non_finite), row, positions = notes, done.tiles.seq[:, None], done.tiles.positions
        if scores is not None and num_scored is not None:
            scored = (positions >= 0) & (positions >= (ends - num_scored)[row])
            places = jnp.where(scored, (jnp.cumsum(num_scored) - ends)[row] + positions, budget)
            scores = _score(model, done, places, scores)
        if scores is None and plugins.drafter is None:
            # No cache depends on more than the last layer's input. If nothing reads its output, XLA leaves that out.
            done = done._replace(hidden=cast(jax.Array, done.last_input))
        return scores, _count_non_finite(done, non_finite)

    likeliest = (jnp.zeros((budget, top), jnp.float32), jnp.zeros((budget, top), jnp.int32)) if top else None
    blank = None if num_scored is None else Scores(jnp.zeros(budget, jnp.float32), jnp.zeros(budget, bool), likeliest)
    cache, runs = _with_tables(cache, tables, cached), Runs(rows.history.tokens, cached, counts, budget, tile_width)
    start = blank, jnp.zeros_like(counts)
    cache, (scores, non_finite), status, _ = prefill_runs(model, cache, runs, chunk, ctx, plugins.drafter, visit, start)
    return only_pools(cache), rows, Notes(scores, non_finite, status)


def _count_non_finite(done: Chunk, counts: Int[Array, " rows"]) -> Int[Array, " rows"]:
    found = (done.tiles.positions >= 0) & ~jnp.isfinite(done.hidden).all(axis=2)
    return counts.at[done.tiles.seq].add(found.sum(axis=1, dtype=counts.dtype))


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


@_program
def decode(
    model: Model, cache: Cache, all_rows: RowState, plugins: Plugins, steps: Steps, *, kernels: KernelReport
) -> tuple[Cache, RowState, Outcome]:
    cache, rows = _take_rows(cache, all_rows, steps)
    emitted, ctx = Emitted.nothing(rows, MAX_STEPS * (rows.drafts.shape[1] + 1)), plugins.context(model, kernels)
    cache, rows, emitted, _ = loop.decode(model, cache, rows, plugins, emitted, rows.history.lengths, steps.number, ctx)
    return only_pools(cache), *_put_rows(all_rows, steps, rows, emitted)


@_program
def mixed(
    model: Model,
    cache: Cache,
    all_rows: RowState,
    plugins: Plugins,
    prompts: Prompts,
    steps: Steps,
    *,
    chunk: int,
    tile_width: int,
    kernels: KernelReport,
) -> tuple[Cache, RowState, Notes, Outcome]:
    """One chunk, which scores nothing, and one step."""
    runs = Runs(all_rows.history.tokens, prompts.cached, prompts.counts, chunk, tile_width)
    parts = *_take_rows(cache, all_rows, steps), _with_tables(cache, prompts.tables, prompts.cached)
    cache, rows, emitted, done, status = mixed_step(model, *parts, runs, plugins, plugins.context(model, kernels))
    all_rows, outcome = _put_rows(all_rows, steps, rows, emitted)
    return only_pools(cache), all_rows, Notes(None, _count_non_finite(done, jnp.zeros_like(status)), status), outcome


def _take_rows(cache: Cache, all_rows: RowState, steps: Steps) -> tuple[Cache, RowState]:
    """A row may have ended in the call before, which the host had not heard when it chose it."""
    rows = jax.tree.map(lambda array: array.at[steps.chosen].get(mode="clip"), all_rows)
    running = rows.running & (steps.chosen < len(all_rows.running))
    cache = _with_tables(cache, steps.tables, jnp.where(running, rows.history.lengths - 1, 0))
    return cache, dataclasses.replace(rows, sampling=steps.sampling, running=running)


def _put_rows(all_rows: RowState, steps: Steps, rows: RowState, emitted: Emitted) -> tuple[RowState, Outcome]:
    kept = dataclasses.replace(rows, sampling=all_rows.sampling)  # which is None
    all_rows = jax.tree.map(lambda array, new: array.at[steps.chosen].set(new, mode="drop"), all_rows, kept)
    return all_rows, Outcome(emitted, rows.history.lengths, rows.running, rows.stopped, rows.status)
