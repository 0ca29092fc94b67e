"""The engine's three compiled programs. They donate the cache and the board."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.cache.groups import Cache, Pool
from jaxinfer.cache.tiles import Chunk
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.decoding import loop
from jaxinfer.decoding.passes import Runs, append_runs
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.spmd import on_mesh
from jaxinfer.sampling.packing import NO_TOKEN, PackedSampling, seed_words
from jaxinfer.sampling.row_state import Emitted, RowState, Speculation, where_rows
from jaxinfer.sampling.sampler import History, sample_keys
from jaxinfer.speculation.drafter import Drafter


class Board(NamedTuple):
    """What stays on the device for each seat, beside its blocks."""

    tokens: Int[Array, "seats max_model_len"]
    drafts: Int[Array, "seats K"] | None
    drafter_state: Any


class Edits(NamedTuple):
    copies: dict[str, Int[Array, "most 2"]]  # by group: source and target, then -1
    tokens: Int[Array, "3 most"]  # row, position and value; padding has a row past the end
    arrived: Bool[Array, " seats"]


class Scores(NamedTuple):
    """Of the token after each scored position, row after row."""

    logprobs: Float[Array, " budget"]
    is_greedy: Bool[Array, " budget"]


_Notes = tuple[Scores | None, Int[Array, " seats"]]  # and the tokens whose hidden state is not finite


class Outcome(NamedTuple):
    emitted: Emitted
    lengths: Int[Array, " rows"]
    running: Bool[Array, " rows"]
    stopped: Bool[Array, " rows"]
    status: Int[Array, " rows"]


@functools.partial(jax.jit, donate_argnums=(1, 2))
@on_mesh
def edit(model: Model, cache: Cache, board: Board, drafter: Drafter | None, edits: Edits) -> tuple[Cache, Board]:
    groups = {
        name: dataclasses.replace(group, pools=_copy_blocks(group.pools, edits.copies[name]))
        for name, group in cache.groups.items()
    }
    rows, positions, values = edits.tokens
    board = board._replace(tokens=board.tokens.at[rows, positions].set(values, mode="drop"))
    if drafter is not None:
        fresh = (jnp.full((len(edits.arrived), 1), NO_TOKEN, jnp.int32), drafter.init_state(len(edits.arrived)))
        board = Board(board.tokens, *where_rows(edits.arrived, fresh, board[1:]))
    return dataclasses.replace(cache, groups=groups), board


def _copy_blocks(pools: dict[int, Pool], copies: jax.Array) -> dict[int, Pool]:
    """In order, because the source of one copy may be the target of a later one."""

    def read(pools: dict[int, Pool], index: Any) -> Any:
        return jax.tree.map(lambda pool: lax.dynamic_index_in_dim(pool, copies[index, 0]), pools)

    def copy(index: jax.Array, carry: Any) -> Any:
        pools = jax.tree.map(lambda *pair: lax.dynamic_update_index_in_dim(*pair, copies[index, 1], 0), *carry)
        # A block crosses from one turn to the next: read and written in one turn, its whole pool would be copied.
        return pools, read(pools, index + 1)

    return lax.fori_loop(0, (copies[:, 0] >= 0).sum(), copy, (pools, read(pools, 0)))[0]


@functools.partial(jax.jit, static_argnames=("chunk", "budget", "kernels"), donate_argnums=1)
@on_mesh
def prefill(
    model: Model,
    cache: Cache,
    tokens: Int[Array, "seats max_model_len"],
    drafter: Drafter | None,
    counts: Int[Array, " seats"],
    num_scored: Int[Array, " seats"] | None,
    *,
    chunk: int,
    budget: int,
    kernels: KernelReport,
) -> tuple[Cache, _Notes, Int[Array, " seats"]]:
    """Caches the next `counts` tokens of each seat, at most `budget` in all, and scores the last `num_scored`."""
    ends, ctx = cache.lengths + counts, StepContext(model.dtype, kernels)

    def visit(cache: Cache, done: Chunk, notes: _Notes) -> tuple[Cache, _Notes]:
        (scores, non_finite), seat, positions = notes, done.tiles.seq[:, None], done.tiles.positions
        if scores is not None and num_scored is not None:
            scored = (positions >= 0) & (positions >= (ends - num_scored)[seat])
            places = jnp.where(scored, (jnp.cumsum(num_scored) - ends)[seat] + positions, budget)
            scores = _score(model, done, places, scores)
        non_finite = non_finite.at[seat].add(
            ((positions >= 0) & ~jnp.isfinite(done.hidden).all(axis=2)).sum(1, keepdims=True)
        )
        return loop.keep_drafter_up(model, cache, drafter, done, ctx), (scores, non_finite)

    blank = None if num_scored is None else Scores(jnp.zeros(budget, jnp.float32), jnp.zeros(budget, bool))
    runs, start = Runs(tokens, cache.lengths, counts, budget), (blank, jnp.zeros(len(counts), int))
    return append_runs(model, cache, runs, chunk, ctx, visit, start)[:3]


def _score(model: Model, done: Chunk, places: Int[Array, "tiles width"], scores: Scores) -> Scores:
    """Only one tile's logits exist at a time, and a tile of pure context has none."""
    wanted = (places < len(scores.logprobs)).any(axis=1)
    (tiles,) = jnp.nonzero(wanted, size=len(wanted))

    def score_tile(index: jax.Array, scores: Scores) -> Scores:
        tile = tiles[index]
        logits, targets = compute_logits(model, done.hidden[tile], StepContext(model.dtype)), done.next_tokens[tile]
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], axis=1, mode="clip")[:, 0]
        new = Scores(logprobs, (logits.argmax(axis=1) == targets) & jnp.isfinite(logprobs))
        return jax.tree.map(lambda old, values: old.at[places[tile]].set(values, mode="drop"), scores, new)

    return lax.fori_loop(0, wanted.sum(), score_tile, scores)


@functools.partial(jax.jit, static_argnames=("max_steps", "kernels"), donate_argnums=(1, 2))
@on_mesh
def decode(
    model: Model,
    cache: Cache,
    board: Board,
    drafter: Drafter | None,
    sampling: PackedSampling,
    facts: Int[Array, "3 rows"],
    steps: Int[Array, ""],
    *,
    max_steps: int,
    kernels: KernelReport,
) -> tuple[Cache, Board, Outcome]:
    """`facts` has each row's seat (past the end, for padding), prompt length and sample index."""
    seats, prompt_lengths, sample_indices = facts
    running = seats < len(board.tokens)
    own: Board = jax.tree.map(lambda array: array.at[seats].get(mode="clip"), board)
    speculation = None
    if own.drafts is not None:
        speculation = Speculation(own.drafts, own.drafter_state, *jnp.zeros((2, *own.drafts.shape), jnp.int32))
    history = History(own.tokens, jnp.where(running, cache.lengths + 1, 0), prompt_lengths)
    keys = sample_keys(seed_words(sampling), sample_indices)
    rows = RowState(history, sampling, keys, running, jnp.zeros_like(running), jnp.zeros_like(seats), speculation)

    emitted = Emitted.nothing(rows, max_steps * (rows.drafts.shape[1] + 1))
    cache, rows, emitted, _ = loop.decode(
        model, cache, rows, drafter, emitted, history.lengths, steps, StepContext(model.dtype, kernels)
    )

    own = own._replace(tokens=rows.history.tokens)
    if after := rows.speculation:
        own = Board(own.tokens, after.drafts, after.drafter_state)
    board = jax.tree.map(lambda array, new: array.at[seats].set(new, mode="drop"), board, own)
    return cache, board, Outcome(emitted, rows.history.lengths, rows.running, rows.stopped, rows.status)
