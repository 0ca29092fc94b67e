"""The decoding loop that both drivers run: `generate` once, and the engine a few steps at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.cache.groups import Cache
from jaxinfer.decoding.packing import NO_TOKEN, PackedSampling
from jaxinfer.decoding.sampling import History, sample
from jaxinfer.decoding.steps import append_runs, append_token
from jaxinfer.kernels import KernelReport
from jaxinfer.models.decoder import ExpertLoad, Model, no_load
from jaxinfer.status import Status, first_failure


@struct.dataclass
class Rows:
    """Sequences in mid-generation. The cache holds all of a running row's history but the last token."""

    history: History
    sampling: PackedSampling
    keys: UInt32[Array, "rows 2"]
    running: Bool[Array, " rows"]
    stopped: Bool[Array, " rows"]  # ended on a stop token
    status: Int[Array, " rows"]


@struct.dataclass
class Emitted:
    """What each row produced in one run of the loop, padded with zeros."""

    tokens: Int[Array, "rows steps"]
    logprobs: Float[Array, "rows steps"]
    top_tokens: Int[Array, "rows steps top"]
    top_logprobs: Float[Array, "rows steps top"]


_Progress = tuple[jax.Array, Cache, Rows, Emitted, ExpertLoad]


def catch_up(
    model: Model, cache: Cache, rows: Rows, budget: int, kernels: KernelReport, max_length: int | None = None
) -> tuple[Cache, Rows, ExpertLoad]:
    """Prefills the running rows that have nothing cached, none of which is longer than `max_length`.

    A row's last token is left to the first decode step, so prefill needs no logits and there is one sampler.
    """
    lengths = jnp.where(rows.running & (cache.lengths == 0), rows.history.lengths - 1, 0)
    cache, _, status, load = append_runs(model, cache, rows.history.tokens[:, :max_length], lengths, budget, kernels)
    return cache, _with_failures(rows, status), load


def decode(
    model: Model, cache: Cache, rows: Rows, steps: int, kernels: KernelReport
) -> tuple[Cache, Rows, Emitted, ExpertLoad]:
    """Runs until no row is running, for at most `steps` steps."""
    num_rows, first = len(rows.running), rows.history.lengths
    top = (num_rows, steps, rows.sampling.logprobs)
    nothing = Emitted(
        jnp.zeros(top[:2], jnp.int32),
        jnp.zeros(top[:2], jnp.float32),
        jnp.zeros(top, jnp.int32),
        jnp.zeros(top, jnp.float32),
    )

    def step(carry: _Progress) -> _Progress:
        count, cache, before, emitted, load_so_far = carry
        cache, rows, new, load = _advance(model, cache, before, kernels)
        column = jnp.where(rows.history.lengths > before.history.lengths, before.history.lengths - first, steps)
        emitted = jax.tree.map(lambda old, x: old.at[jnp.arange(num_rows), column].set(x, mode="drop"), emitted, new)
        return count + 1, cache, rows, emitted, load_so_far + load

    _, cache, rows, emitted, load = lax.while_loop(
        lambda carry: (carry[0] < steps) & carry[2].running.any(),
        step,
        (jnp.int32(0), cache, rows, nothing, no_load(model)),
    )
    return cache, rows, emitted, load


def _advance(model: Model, cache: Cache, rows: Rows, kernels: KernelReport) -> tuple[Cache, Rows, Emitted, ExpertLoad]:
    """One token for each running row. The Emitted that it returns has no `steps` axis."""
    history, row = rows.history, jnp.arange(len(rows.running))
    last = history.tokens[row, jnp.maximum(history.lengths - 1, 0)]
    cache, output = append_token(model, cache, last, rows.running, kernels)
    logits = output.logits
    normaliser = jax.nn.logsumexp(logits, axis=1)
    status = first_failure(
        (output.status != Status.OK, output.status), (~jnp.isfinite(normaliser), Status.NON_FINITE_LOGITS)
    )
    rows = _with_failures(rows, status)

    tokens = sample(logits, rows.sampling, history, rows.keys, rows.running)
    if rows.sampling.logprobs:
        top_logits, top_tokens = lax.top_k(logits, rows.sampling.logprobs)
    else:
        top_logits, top_tokens = logits[:, :0], tokens[:, None][:, :0]
    model_stops = tuple(token for token in model.config.stop_token_ids if 0 <= token < model.config.vocab_size)
    emitted = Emitted(tokens, logits[row, tokens] - normaliser, top_tokens, top_logits - normaliser[:, None])
    return cache, _append(rows, tokens, model_stops), emitted, output.tokens_per_expert


def _append(rows: Rows, tokens: Int[Array, " rows"], model_stops: tuple[int, ...]) -> Rows:
    history, sampling = rows.history, rows.sampling
    num_rows, max_length = history.tokens.shape
    column = jnp.where(rows.running, history.lengths, max_length)
    history = dataclasses.replace(
        history,
        tokens=history.tokens.at[jnp.arange(num_rows), column].set(tokens, mode="drop"),
        lengths=history.lengths + rows.running,
    )
    # Never an empty array: as an input of shard_map, that crashes the compiler of JAX 0.11.
    is_eos = (tokens[:, None] == np.array([[*model_stops, NO_TOKEN]], np.int32)).any(axis=1)
    stops = (is_eos & ~sampling.ignore_eos) | (tokens[:, None] == sampling.stop_token_ids).any(axis=1)
    full = (history.lengths >= max_length) | (history.lengths - history.prompt_lengths >= sampling.max_tokens)
    return dataclasses.replace(
        rows, history=history, running=rows.running & ~stops & ~full, stopped=rows.stopped | (rows.running & stops)
    )


def _with_failures(rows: Rows, status: Int[Array, " rows"]) -> Rows:
    failed = rows.running & (status != Status.OK)
    return dataclasses.replace(rows, running=rows.running & ~failed, status=jnp.where(failed, status, rows.status))
