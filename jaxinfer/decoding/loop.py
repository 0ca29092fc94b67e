"""The decoding step and loop that both drivers run: `generate` once, and the engine a few steps at a time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.cache.groups import Cache
from jaxinfer.cache.tiles import Tiles, one_tile_each
from jaxinfer.decoding.config import Plugins
from jaxinfer.decoding.journals import Journals
from jaxinfer.decoding.passes import Pass, commit, reserve, run_tiles
from jaxinfer.models.decoder import ExpertLoad, Model, compute_logits, no_load
from jaxinfer.models.layers.context import StepContext
from jaxinfer.sampling.packing import NO_TOKEN
from jaxinfer.sampling.processors import advance
from jaxinfer.sampling.row_state import Emitted, RowState, Speculation, put_runs, where_rows
from jaxinfer.sampling.sampler import History
from jaxinfer.speculation.acceptance import accept, count_leading
from jaxinfer.speculation.drafter import DraftContext, Drafter

_Progress = tuple[jax.Array, Cache, RowState, Emitted, ExpertLoad, Journals]


def start_rows(history: History, sampling: Any, keys: jax.Array, plugins: Plugins, num_drafts: int) -> RowState:
    """A row with a history is running. That may include generated tokens, as after a preemption."""
    count, drafter, processors = len(keys), plugins.drafter, plugins.processors
    speculation = None if drafter is None else Speculation.start(count, num_drafts, drafter.init_state(count))
    states = advance(processors, tuple(each.init_state(count) for each in processors), history, history.prompt_lengths)
    stopped, status = jnp.zeros(count, bool), jnp.zeros(count, jnp.int32)
    return RowState(history, sampling, keys, history.lengths > 0, stopped, status, speculation, states)


def decode(
    model: Model,
    cache: Cache,
    rows: RowState,
    plugins: Plugins,
    emitted: Emitted,
    origin: Int[Array, " rows"],
    max_steps: Any,
    ctx: StepContext,
    steps_per_check: int = 1,
) -> tuple[Cache, RowState, Emitted, ExpertLoad]:
    """Steps until no row is running. The token at position `origin` goes to the first column of `emitted`.

    A GPU waits for the host to check a loop's condition, but not for a counted loop or a branch. So several steps may
    share one check, each in a branch that is skipped once the rows have stopped.
    """

    def turn(carry: _Progress) -> _Progress:
        count, cache, before, emitted, load_so_far, journals = carry
        cache, rows, tokens, tiles = begin_step(cache, before, plugins)
        done = run_tiles(model, cache, tokens, tiles, ctx, given := journals.for_step(count, max_steps))
        cache, rows, new = end_step(model, cache, rows, plugins, done, ctx)
        starts, counts = before.history.lengths - origin, rows.history.lengths - before.history.lengths
        emitted = jax.tree.map(lambda old, values: put_runs(old, starts, counts, values), emitted, new)
        return count + 1, cache, rows, emitted, load_so_far + done.load, journals.after(given, done)

    def goes_on(carry: _Progress) -> jax.Array:
        return (carry[0] < max_steps) & carry[2].running.any()

    def turns(carry: _Progress) -> _Progress:
        return lax.fori_loop(0, steps_per_check, lambda _, now: lax.cond(goes_on(now), turn, lambda x: x, now), carry)

    start = (jnp.int32(0), cache, rows, emitted, no_load(model), Journals.start(model, rows, ctx))
    _, cache, rows, emitted, load, journals = lax.while_loop(goes_on, turns if steps_per_check > 1 else turn, start)
    return journals.flush(cache), rows, emitted, load


def next_writes(rows: RowState, drafter: Drafter | None) -> tuple[Int[Array, " rows"], dict[str, jax.Array]]:
    """The tokens that the next step verifies, and by group the lookahead that its drafter writes after them.

    Both stop where plain decoding's writes would, so speculation never needs more blocks for a whole request.
    """
    # The token after the drafts must fit too.
    counts = jnp.where(rows.running, jnp.minimum(1 + count_leading(rows.drafts != NO_TOKEN), rows.room), 0)
    if (constraints := rows.sampling._constraints) is not None:  # a mask from the host does not hold after a draft
        counts = jnp.where(constraints.is_for_one_token, jnp.minimum(counts, 1), counts)
    lookahead = {} if drafter is None else drafter._lookahead(rows.drafts.shape[1])
    room = jnp.where(rows.running, rows.room - counts, 0)
    return counts, {name: jnp.clip(room, 0, most) for name, most in lookahead.items()}


def begin_step(cache: Cache, rows: RowState, plugins: Plugins) -> tuple[Cache, RowState, jax.Array, Tiles]:
    """Plans and allocates. Also returns what the model is to run over: each row's last token, and its drafts."""
    history, most = rows.history, rows.drafts.shape[1]
    last = history.tokens[jnp.arange(len(rows.running)), jnp.maximum(history.lengths - 1, 0)]
    counts, lookahead = next_writes(rows, plugins.drafter)
    cache, counts, status = reserve(cache, counts, max(1, 2 * most), lookahead)
    tiles = one_tile_each(cache.lengths, counts, most + 1, tentative=most > 0)
    return cache, rows.with_failures(status), jnp.concatenate([last[:, None], rows.drafts], axis=1), tiles


def end_step(
    model: Model, cache: Cache, rows: RowState, plugins: Plugins, done: Pass, ctx: StepContext
) -> tuple[Cache, RowState, Emitted]:
    """Verifies the drafts, commits the accepted ones, and drafts again."""
    logits, num_offered = compute_logits(model, done.hidden, done.ctx), jnp.maximum(done.ctx.tiles.count - 1, 0)
    rows, emitted, kept, non_finite = accept(
        model.config, rows, logits, num_offered, plugins.processors, plugins.automata, ctx
    )
    cache = commit(model, cache, done, kept)
    if plugins.drafter is not None:
        cache, rows = _draft(plugins.drafter, DraftContext(done.hidden, kept, rows, model, ctx), cache, non_finite)
    return cache, rows, emitted


def _draft(drafter: Drafter, context: DraftContext, cache: Cache, non_finite: jax.Array) -> tuple[Cache, RowState]:
    rows = context._rows
    assert rows.speculation is not None
    drafts, state, cache = drafter._draft(context, rows.speculation.drafter_state, cache)
    drafts = where_rows(context.num_new > 0, drafts, rows.drafts)
    usable = (drafts >= 0) & (drafts < context._model.config.vocab_size) & ~non_finite[:, None]
    speculation = dataclasses.replace(rows.speculation, drafts=jnp.where(usable, drafts, NO_TOKEN), drafter_state=state)
    return cache, dataclasses.replace(rows, speculation=speculation)
