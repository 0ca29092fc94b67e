"""`generate`: prefill and the whole decoding loop as one XLA program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.decoding import loop
from jaxinfer.decoding.packing import (
    NO_LIMIT,
    PackedSampling,
    check_against_vocabulary,
    for_batch,
    out_of_range,
    pack_sampling,
    seed_words,
)
from jaxinfer.decoding.params import SamplingParams, one_per_prompt
from jaxinfer.decoding.sampling import History, sample_keys
from jaxinfer.decoding.setup import (
    cache_layout,
    check_cache_fits,
    check_decode_capacity,
    chunk_budget,
    select_kernels,
    step_options,
)
from jaxinfer.decoding.steps import pad_to_bucket, token_status
from jaxinfer.kernels import KernelReport, KernelRequest
from jaxinfer.models.decoder import ExpertLoad, Model, no_load
from jaxinfer.models.spmd import on_mesh
from jaxinfer.options import PAGE_SIZE
from jaxinfer.status import Status, first_failure
from jaxinfer.validation import check_count, is_traced, padded_tokens

DEFAULT_NEW_TOKENS = 32
GREEDY = SamplingParams(temperature=0)


@struct.dataclass
class GenerateOutput:
    """Rows are batch x n, prompt-major. Padding is token 0 with log-probability 0."""

    tokens: Int[Array, "rows max_new_tokens"]  # new ones only; a stop token is the last
    logprobs: Float[Array, "rows max_new_tokens"]  # before penalties, temperature and truncation
    lengths: Int[Array, " rows"]  # of `tokens`
    top_tokens: Int[Array, "rows max_new_tokens logprobs"]  # the likeliest first
    top_logprobs: Float[Array, "rows max_new_tokens logprobs"]
    sequences: Int[Array, "rows length+max_new_tokens"]  # prompt and completion, with no gap
    completion_mask: Bool[Array, "rows length+max_new_tokens"]
    stopped: Bool[Array, " rows"]  # ended on a stop token, not on a limit or an error
    status: Int[Array, " rows"]
    tokens_per_expert: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)


def generate(
    model: Model,
    tokens: Any,
    lengths: Any,
    key: jax.Array,
    *,
    max_new_tokens: int | None = None,
    sampling: SamplingParams | Sequence[SamplingParams] | PackedSampling = GREEDY,
    max_num_batched_tokens: int | None = None,
    max_dispatch_tokens_per_rank: int | None = None,
    page_size: int = PAGE_SIZE,
    dcp_interleave: int = 1,
    kernels: KernelRequest = "auto",
) -> GenerateOutput:
    """Continues the right-padded prompts `tokens[b, :lengths[b]]`. A length of 0 is an inactive row.

    Pure, so it works under the caller's `jit`, `scan` and `grad`; no gradient flows through it. `max_new_tokens` is
    static. It defaults to 32, or to the largest `max_tokens` in the SamplingParams if that is more.
    """
    report = select_kernels(model, kernels=kernels, page_size=page_size)
    config, options = model.config, step_options(model, page_size, dcp_interleave)
    tokens, lengths = padded_tokens(tokens, lengths, vocab_size=config.vocab_size, max_length=config.max_model_len - 1)
    batch, width = tokens.shape
    new = _default_new_tokens(model, sampling, batch) if max_new_tokens is None else max_new_tokens
    if check_count("max_new_tokens", new) >= NO_LIMIT:
        raise ValueError(f"max_new_tokens={new} sets the size of the output, and is too large for it.")
    if not isinstance(sampling, PackedSampling):
        each = one_per_prompt(sampling, batch)
        sampling = pack_sampling(each) if each else jax.tree.map(lambda x: x[:0], pack_sampling(GREEDY))
    sampling = for_batch(sampling, batch)
    check_against_vocabulary(sampling.stop_token_ids, sampling.logprobs, config.vocab_size)
    key, budget = _as_key(key), chunk_budget(config, options, max_num_batched_tokens, max_dispatch_tokens_per_rank)
    check_decode_capacity(config, options, batch * sampling.n, max_dispatch_tokens_per_rank)
    if batch == 0:
        return _no_rows(model, width, new, sampling.logprobs, report)

    tokens = pad_to_bucket(tokens, lengths)
    layout = cache_layout(config, options, batch * sampling.n, min(tokens.shape[1] + new, config.max_model_len))
    check_cache_fits(model, layout, "Lower the batch, n or max_new_tokens, or use ji.LLM, which queues its requests.")
    output = _generate(model, tokens, lengths, key, sampling, new=new, layout=layout, budget=budget, kernels=report)
    if tokens.shape[1] == width:
        return output
    sequences, mask = (_first_columns(array, width + new) for array in (output.sequences, output.completion_mask))
    return dataclasses.replace(output, sequences=sequences, completion_mask=mask)


def _first_columns(array: jax.Array, count: int) -> jax.Array:
    if is_traced(array):
        return array[:, :count]
    return jax.device_put(np.asarray(array)[:, :count], array.sharding)  # on the device, each count would compile


@functools.partial(jax.jit, static_argnames=("new", "layout", "budget", "kernels"))
@on_mesh
def _generate(
    model: Model,
    tokens: jax.Array,
    lengths: jax.Array,
    key: jax.Array,
    sampling: PackedSampling,
    *,
    new: int,
    layout: CacheLayout,
    budget: int,
    kernels: KernelReport,
) -> GenerateOutput:
    model, sampling = lax.stop_gradient((model, sampling))
    width = tokens.shape[1]
    rows = _start_rows(model, tokens, lengths, key, sampling, layout.max_model_len)
    cache, rows, prefill_load = loop.catch_up(model, layout.empty_cache(), rows, budget, kernels, max_length=width)
    _, rows, emitted, decode_load = loop.decode(model, cache, rows, new, kernels)

    history, position = rows.history, jnp.arange(width + new)
    return GenerateOutput(
        tokens=emitted.tokens,
        logprobs=emitted.logprobs,
        lengths=history.lengths - history.prompt_lengths,
        top_tokens=emitted.top_tokens,
        top_logprobs=emitted.top_logprobs,
        sequences=_with_width(history.tokens, width + new),
        completion_mask=(position >= history.prompt_lengths[:, None]) & (position < history.lengths[:, None]),
        stopped=rows.stopped,
        status=rows.status,
        tokens_per_expert=prefill_load + decode_load,
        kernels=kernels,
    )


def _start_rows(
    model: Model, tokens: jax.Array, lengths: jax.Array, key: jax.Array, sampling: PackedSampling, max_length: int
) -> loop.Rows:
    batch, width = tokens.shape
    status = token_status(model, tokens, lengths)
    status = first_failure(
        (status != Status.OK, status),
        (lengths >= max_length, Status.TOO_LONG),
        (out_of_range(sampling, model.config.vocab_size), Status.INVALID_SAMPLING),
    )
    lengths = jnp.where(status == Status.OK, lengths, 0)
    tokens = _with_width(jnp.where(jnp.arange(width) < lengths[:, None], tokens, 0), max_length)
    # One prompt at a time, because some generators draw differently under vmap.
    drawn = lax.map(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32), jnp.arange(batch))
    seeds = jnp.where(sampling.seed[:, None] >= 0, seed_words(sampling), drawn)
    rows = loop.Rows(History(tokens, lengths, lengths), sampling, seeds, lengths > 0, jnp.zeros(batch, bool), status)
    rows = jax.tree.map(lambda x: jnp.repeat(x, sampling.n, axis=0), rows)
    return dataclasses.replace(rows, keys=sample_keys(rows.keys, jnp.tile(jnp.arange(sampling.n), batch)))


def _with_width(tokens: jax.Array, width: int) -> jax.Array:
    return jnp.pad(tokens[:, :width], ((0, 0), (0, max(0, width - tokens.shape[1]))))


def _default_new_tokens(model: Model, sampling: Any, batch: int) -> int:
    if not isinstance(sampling, PackedSampling):
        limits = [params.max_tokens or 0 for params in one_per_prompt(sampling, batch)]
    elif is_traced(sampling.max_tokens):
        raise ValueError("Give max_new_tokens when the sampling settings are traced: it sets the size of the output.")
    else:
        limits = [limit for limit in np.ravel(sampling.max_tokens).tolist() if limit < NO_LIMIT]
    return max(DEFAULT_NEW_TOKENS, min(max(limits, default=0), model.config.max_model_len))


def _as_key(key: Any) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return jnp.asarray(key)
    raise ValueError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}.")


def _no_rows(model: Model, width: int, new: int, top: int, kernels: KernelReport) -> GenerateOutput:
    def empty(dtype: Any, *shape: int) -> jax.Array:
        return jnp.zeros((0, *shape), dtype)

    return GenerateOutput(
        tokens=empty(jnp.int32, new),
        logprobs=empty(jnp.float32, new),
        lengths=empty(jnp.int32),
        top_tokens=empty(jnp.int32, new, top),
        top_logprobs=empty(jnp.float32, new, top),
        sequences=empty(jnp.int32, width + new),
        completion_mask=empty(bool, width + new),
        stopped=empty(bool),
        status=empty(jnp.int32),
        tokens_per_expert=no_load(model),
        kernels=kernels,
    )
