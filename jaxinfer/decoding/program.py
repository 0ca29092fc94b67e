"""A whole generation on the device: as one XLA program, or a step at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.cache.fork import first_sequences, fork
from jaxinfer.cache.groups import Cache
from jaxinfer.cache.planner import BlockPlan, plan_blocks
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.core.status import Status, first_failure
from jaxinfer.decoding import loop
from jaxinfer.decoding.config import Plugins, StepConfig
from jaxinfer.decoding.outputs import GenerateOutput
from jaxinfer.decoding.passes import Runs, prefill_runs, token_status
from jaxinfer.models.decoder import ExpertLoad, Model
from jaxinfer.models.spmd import on_mesh
from jaxinfer.parallel.data import all_rows, own_rows, split_rows
from jaxinfer.sampling.packing import NO_LIMIT, PackedSampling, out_of_range, seed_words
from jaxinfer.sampling.row_state import Emitted, RowState, Speculation
from jaxinfer.sampling.sampler import History, sample_keys


class Prompts(NamedTuple):
    tokens: Int[Array, "batch length"]
    lengths: Int[Array, " batch"]
    key: jax.Array
    sampling: PackedSampling
    plugins: Plugins


@dataclasses.dataclass(frozen=True)
class Sizes(StepConfig):
    max_new_tokens: int


@struct.dataclass
class Progress:
    """All of a generation but its cache."""

    rows: RowState
    plugins: Plugins
    emitted: Emitted
    load: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)


@functools.partial(jax.jit, static_argnames="sizes")
@on_mesh
def run_to_end(model: Model, prompts: Prompts, *, sizes: Sizes) -> GenerateOutput:
    """`sizes.layout` is that of one dp rank."""
    batch, width = prompts.tokens.shape
    rows = split_rows(model.mesh, batch)
    tokens, lengths, sampling = own_rows(rows, (prompts.tokens, prompts.lengths, prompts.sampling))
    indices = rows.own(jnp.arange(rows.count), axis=0)
    own = prompts._replace(tokens=tokens, lengths=jnp.where(indices < batch, lengths, 0), sampling=sampling)
    cache, progress = _start(model, sizes.layout.empty_cache(), own, sizes=sizes, indices=indices)
    _, progress = _run(model, cache, progress, max_steps=NO_LIMIT)
    by_row = dataclasses.replace(output_of(progress, width), tokens_per_expert=None)  # type: ignore[arg-type]
    return dataclasses.replace(all_rows(rows, by_row, batch * sampling.n), tokens_per_expert=rows.sum(progress.load))


def output_of(progress: Progress, prompt_width: int) -> GenerateOutput:
    rows, emitted, history = progress.rows, progress.emitted, progress.rows.history
    position = jnp.arange(prompt_width + emitted.tokens.shape[1])
    counts = rows.speculation or Speculation.start(len(rows.running), 0, None)
    return GenerateOutput(
        tokens=emitted.tokens,
        logprobs=emitted.logprobs,
        lengths=history.lengths - history.prompt_lengths,
        top_tokens=emitted.top_tokens,
        top_logprobs=emitted.top_logprobs,
        sequences=_with_width(history.tokens, len(position)),
        completion_mask=(position >= history.prompt_lengths[:, None]) & (position < history.lengths[:, None]),
        stopped=rows.stopped,
        status=rows.status,
        num_drafted=counts.drafted.sum(axis=1, dtype=jnp.int32),
        num_accepted=counts.accepted.sum(axis=1, dtype=jnp.int32),
        accepted_mask=jnp.zeros(emitted.tokens.shape, bool) if emitted.trials is None else emitted.trials[..., 2] > 0,
        drafted_by_position=counts.drafted,
        accepted_by_position=counts.accepted,
        tokens_per_expert=progress.load,
        kernels=progress.kernels,
    )


@jax.jit
def next_plan(cache: Cache, progress: Progress) -> BlockPlan:
    counts, lookahead = loop.next_writes(progress.rows, progress.plugins.drafter)
    return plan_blocks(cache, counts, lookahead=lookahead)


def _start(
    model: Model, cache: Cache, prompts: Prompts, *, sizes: Sizes, indices: Any = None
) -> tuple[Cache, Progress]:
    """Prefills each prompt once, but for its last token, and forks it for its samples.

    The last token is left to the first decode step. So prefill needs no logits, there is one sampler, and an MTP head
    always knows the token that follows. `indices` are the prompts' places in the whole batch, if this is a part of it.
    """
    model, prompts = lax.stop_gradient((model, prompts))
    rows, n, (batch, width) = _start_rows(model, prompts, sizes, indices), prompts.sampling.n, prompts.tokens.shape
    cache, ctx = first_sequences(cache, batch), prompts.plugins.context(model, sizes.kernels)
    runs = Runs(rows.history.tokens[::n], cache.lengths, jnp.maximum(rows.history.lengths[::n] - 1, 0), width)
    cache, _, status, load = prefill_runs(model, cache, runs, sizes.budget, ctx, prompts.plugins.drafter)
    rows, emitted = rows.with_failures(jnp.repeat(status, n)), Emitted.nothing(rows, sizes.max_new_tokens)
    # In the experts' load, each of the n samples counts its prompt.
    return fork(cache, n), Progress(rows, prompts.plugins, emitted, load * n, sizes.kernels)


def _run(model: Model, cache: Cache, progress: Progress, *, max_steps: int) -> tuple[Cache, Progress]:
    model, rows = lax.stop_gradient(model), progress.rows
    cache, rows, emitted, load = loop.decode(
        model,
        cache,
        rows,
        progress.plugins,
        progress.emitted,
        rows.history.prompt_lengths,
        max_steps,
        progress.plugins.context(model, progress.kernels),
        min(max_steps, _steps_per_check()),
    )
    return cache, dataclasses.replace(progress, rows=rows, emitted=emitted, load=progress.load + load)


def _steps_per_check() -> int:
    """See `loop.decode`."""
    return 16 if jax.default_backend() == "gpu" else 1


start = jax.jit(on_mesh(_start), static_argnames="sizes")
run = jax.jit(on_mesh(_run), static_argnames="max_steps")


def _start_rows(model: Model, prompts: Prompts, sizes: Sizes, indices: Any) -> RowState:
    tokens, lengths, key, sampling, plugins = prompts
    (batch, width), max_model_len = tokens.shape, sizes.layout.max_model_len
    status = token_status(model, tokens, lengths)
    status = first_failure(
        (status != Status.OK, status),
        (lengths >= max_model_len, Status.TOO_LONG),
        (out_of_range(sampling, model.config.vocab_size), Status.INVALID_SAMPLING),
    )
    lengths = jnp.where(status == Status.OK, lengths, 0)
    tokens = _with_width(jnp.where(jnp.arange(width) < lengths[:, None], tokens, 0), max_model_len)
    # One prompt at a time, because some generators draw differently under vmap.
    indices = jnp.arange(batch) if indices is None else indices
    drawn = lax.map(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32), indices)
    seeds = jnp.where(sampling.seed[:, None] >= 0, seed_words(sampling), drawn)
    sampling = dataclasses.replace(sampling, max_tokens=jnp.minimum(sampling.max_tokens, sizes.max_new_tokens))
    if sampling._constraints is not None:
        sampling = dataclasses.replace(sampling, _constraints=sampling._constraints.after_prompts(tokens, lengths))
    history, sampling, seeds, status = jax.tree.map(
        lambda x: jnp.repeat(x, sampling.n, axis=0), (History(tokens, lengths, lengths), sampling, seeds, status)
    )
    keys = sample_keys(seeds, jnp.tile(jnp.arange(sampling.n), batch))
    return dataclasses.replace(loop.start_rows(history, sampling, keys, plugins, sizes.num_drafts), status=status)


def _with_width(tokens: jax.Array, width: int) -> jax.Array:
    return jnp.pad(tokens[:, :width], ((0, 0), (0, max(0, width - tokens.shape[1]))))
