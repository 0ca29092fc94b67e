"""The decoding step and loop that both drivers run: `generate` once, and the engine a few steps at a time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.cache.groups import Cache
from jaxinfer.cache.tiles import Chunk, one_tile_each
from jaxinfer.decoding.passes import Runs, append_runs, commit, reserve, run_tiles
from jaxinfer.models.decoder import ExpertLoad, Model, compute_logits, no_load
from jaxinfer.models.layers.context import StepContext
from jaxinfer.sampling.packing import NO_TOKEN
from jaxinfer.sampling.row_state import Emitted, RowState, put_runs, where_rows
from jaxinfer.speculation.acceptance import accept, count_leading
from jaxinfer.speculation.drafter import DraftContext, Drafter
from jaxinfer.speculation.mtp import MTPDrafter, lookahead_by_group, run_head

_Progress = tuple[jax.Array, Cache, RowState, Emitted, ExpertLoad]


def prefill_rows(
    model: Model, cache: Cache, rows: RowState, drafter: Drafter | None, max_count: int, budget: int, ctx: StepContext
) -> tuple[Cache, Int[Array, " rows"], ExpertLoad]:
    """Prefills each running row's history but for its last token. Also returns the statuses and the load.

    That one is left to the first decode step, so prefill needs no logits, there is one sampler, and an MTP head always
    knows the token that follows.
    """

    def visit(cache: Cache, chunk: Chunk, notes: None) -> tuple[Cache, None]:
        return keep_drafter_up(model, cache, drafter, chunk, ctx), notes

    runs = Runs(rows.history.tokens, cache.lengths, jnp.where(rows.running, rows.history.lengths - 1, 0), max_count)
    cache, _, status, load = append_runs(model, cache, runs, budget, ctx, visit, None)
    return cache, status, load


def keep_drafter_up(model: Model, cache: Cache, drafter: Drafter | None, chunk: Chunk, ctx: StepContext) -> Cache:
    """An MTP head caches the prompt too."""
    return run_head(model, cache, chunk, ctx)[1] if isinstance(drafter, MTPDrafter) else cache


def decode(
    model: Model,
    cache: Cache,
    rows: RowState,
    drafter: Drafter | None,
    emitted: Emitted,
    origin: Int[Array, " rows"],
    max_steps: Any,
    ctx: StepContext,
) -> tuple[Cache, RowState, Emitted, ExpertLoad]:
    """Steps until no row is running. The token at position `origin` goes to the first column of `emitted`."""

    def step(carry: _Progress) -> _Progress:
        count, cache, before, emitted, load_so_far = carry
        cache, rows, new, load = _advance(model, cache, before, drafter, ctx)
        starts, counts = before.history.lengths - origin, rows.history.lengths - before.history.lengths
        emitted = jax.tree.map(lambda old, values: put_runs(old, starts, counts, values), emitted, new)
        return count + 1, cache, rows, emitted, load_so_far + load

    start = (jnp.int32(0), cache, rows, emitted, no_load(model))
    return lax.while_loop(lambda carry: (carry[0] < max_steps) & carry[2].running.any(), step, start)[1:]


def next_writes(rows: RowState, drafter: Drafter | None) -> tuple[Int[Array, " rows"], Any]:
    """The tokens that the next step verifies, and the lookahead that its drafter writes after them."""
    # The token after the drafts must fit too.
    counts = jnp.where(rows.running, jnp.minimum(1 + count_leading(rows.drafts != NO_TOKEN), rows.room), 0)
    if not isinstance(drafter, MTPDrafter):
        return counts, 0
    return counts, lookahead_by_group(rows.drafts.shape[1], jnp.where(rows.running, rows.room - counts, 0))


def _advance(
    model: Model, cache: Cache, rows: RowState, drafter: Drafter | None, ctx: StepContext
) -> tuple[Cache, RowState, Emitted, ExpertLoad]:
    """Plans and allocates, verifies the drafts, commits the accepted ones, and drafts again."""
    history, most = rows.history, rows.drafts.shape[1]
    last = history.tokens[jnp.arange(len(rows.running)), jnp.maximum(history.lengths - 1, 0)]
    counts, lookahead = next_writes(rows, drafter)
    cache, counts, status = reserve(cache, counts, max(1, 2 * most), lookahead)

    tiles = one_tile_each(cache.lengths, counts, most + 1, tentative=most > 0)
    done = run_tiles(model, cache, jnp.concatenate([last[:, None], rows.drafts], axis=1), tiles, ctx)
    logits = compute_logits(model, done.hidden, ctx)
    num_offered = jnp.maximum(counts - 1, 0)
    rows, emitted, kept, non_finite = accept(model.config, rows.with_failures(status), logits, num_offered, ctx)
    cache = commit(model, cache, done, kept)
    if drafter is not None:
        cache, rows = _draft(drafter, DraftContext(done.hidden, kept, rows, model, ctx), cache, non_finite)
    return cache, rows, emitted, done.load


def _draft(drafter: Drafter, context: DraftContext, cache: Cache, non_finite: jax.Array) -> tuple[Cache, RowState]:
    rows, advanced = context._rows, context.num_new > 0
    assert rows.speculation is not None
    state = rows.speculation.drafter_state
    if isinstance(drafter, MTPDrafter):
        drafts, cache = drafter.propose(context, cache)
    else:
        drafts, new_state = _checked_proposal(drafter.propose(context, state), rows)
        state = where_rows(advanced, new_state, state)
    drafts = where_rows(advanced, drafts, rows.drafts)
    usable = (drafts >= 0) & (drafts < context._model.config.vocab_size) & ~non_finite[:, None]
    speculation = dataclasses.replace(rows.speculation, drafts=jnp.where(usable, drafts, NO_TOKEN), drafter_state=state)
    return cache, dataclasses.replace(rows, speculation=speculation)


def _checked_proposal(proposal: Any, rows: RowState) -> tuple[jax.Array, Any]:
    if not isinstance(proposal, tuple) or len(proposal) != 2:
        raise ValueError(f"A drafter's propose must return (drafts, state), not a {type(proposal).__name__}.")
    drafts, state = jnp.asarray(proposal[0]), proposal[1]
    if drafts.shape != rows.drafts.shape or not jnp.issubdtype(drafts.dtype, jnp.integer):
        raise ValueError(
            f"A drafter must propose integers of shape {list(rows.drafts.shape)}, [rows, num_speculative_tokens], "
            f"not {drafts.dtype} of shape {list(drafts.shape)}."
        )
    assert rows.speculation is not None
    before, after = (
        jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)
        for tree in (rows.speculation.drafter_state, state)
    )
    if before != after:
        raise ValueError(f"A drafter's propose must return a state like that of its init_state, {before}, not {after}.")
    return drafts.astype(jnp.int32), state
