"""`prefill` and `decode_step`, for stepping a cache by hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.groups import Cache, sequence_mask
from jaxinfer.cache.tiles import Chunk, one_tile_each
from jaxinfer.core.errors import RequestError
from jaxinfer.core.interrupts import interruptible
from jaxinfer.core.kernel_report import KernelReport, KernelRequest
from jaxinfer.core.status import Status
from jaxinfer.core.validation import as_token_ids, check_token_ids, integer_array, is_traced, padded_tokens
from jaxinfer.decoding.cache_setup import check_cache_suits
from jaxinfer.decoding.capacity import check_decode_capacity, chunk_budget
from jaxinfer.decoding.kernel_selection import select_kernels
from jaxinfer.decoding.outputs import StepOutput
from jaxinfer.decoding.passes import Runs, commit, prefill_runs, reserve, run_tiles, token_status
from jaxinfer.models.buckets import pad_to_bucket
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.spmd import on_mesh


@interruptible
def prefill(
    model: Model,
    cache: Cache,
    tokens: Any,
    lengths: Any = None,
    *,
    max_num_batched_tokens: int | None = None,
    max_dispatch_tokens_per_rank: int | None = None,
    kernels: KernelRequest = "auto",
) -> tuple[Cache, StepOutput]:
    """Appends `tokens[s, :lengths[s]]` to each sequence s of the cache. A length of 0 leaves it alone.

    The tokens pass through the model in chunks of at most `max_num_batched_tokens`.
    """
    check_cache_suits(model, cache)
    tokens, lengths = padded_tokens(tokens, lengths, vocab_size=model.config.vocab_size, max_length=cache.max_model_len)
    _check_one_row_each(tokens, cache)
    report = select_kernels(
        model, kernels=kernels, page_size=cache.page_size, kv_cache_dtype=cache.options.kv_cache_dtype
    )
    budget = chunk_budget(model.config, cache.options, max_num_batched_tokens, max_dispatch_tokens_per_rank)
    _check_room(cache, lengths)
    return _prefill(model, cache, pad_to_bucket(tokens, lengths), lengths, budget=budget, kernels=report)


@interruptible
def decode_step(
    model: Model,
    cache: Cache,
    tokens: Any,
    *,
    active: Any = None,
    max_dispatch_tokens_per_rank: int | None = None,
    kernels: KernelRequest = "auto",
) -> tuple[Cache, StepOutput]:
    """Appends `tokens[s]` to each sequence s of the cache, or only to those where `active` is true."""
    check_cache_suits(model, cache)
    tokens = integer_array("tokens", tokens, ("seqs",))
    _check_one_row_each(tokens, cache)
    check_decode_capacity(model.config, cache.options, len(tokens), max_dispatch_tokens_per_rank)
    active = np.ones(len(tokens), bool) if active is None else sequence_mask("active", active, cache)
    check_token_ids(tokens, model.config.vocab_size, used=active)
    report = select_kernels(
        model, kernels=kernels, page_size=cache.page_size, kv_cache_dtype=cache.options.kv_cache_dtype
    )
    _check_room(cache, active)
    return _decode_step(model, cache, as_token_ids(tokens, model.config.vocab_size), active, kernels=report)


def _check_room(cache: Cache, counts: Any) -> None:
    if is_traced((cache.lengths, counts)):
        return
    totals = np.asarray(cache.lengths) + counts
    if totals.max() > cache.max_model_len:
        raise RequestError(
            f"Sequence {totals.argmax()} would reach {totals.max()} tokens, past max_model_len={cache.max_model_len}. "
            "Leave it out of the step, release it, or make a longer cache."
        )


def _check_one_row_each(tokens: Any, cache: Cache) -> None:
    if len(tokens) != len(cache.lengths):
        raise RequestError(f"tokens has {len(tokens)} rows, and the cache has {len(cache.lengths)} sequences.")


@functools.partial(jax.jit, static_argnames=("budget", "kernels"))
@on_mesh
def _prefill(
    model: Model, cache: Cache, tokens: jax.Array, lengths: jax.Array, *, budget: int, kernels: KernelReport
) -> tuple[Cache, StepOutput]:
    def keep_last(chunk: Chunk, last_hidden: jax.Array) -> jax.Array:
        tiles = chunk.tiles
        is_last = (tiles.count > 0) & (tiles.start + tiles.count == (cache.lengths + lengths)[tiles.seq])
        tile_last = chunk.hidden[jnp.arange(len(is_last)), jnp.maximum(tiles.count - 1, 0)]
        return last_hidden.at[jnp.where(is_last, tiles.seq, len(tokens))].set(tile_last, mode="drop")

    checked, ctx = token_status(model, tokens, lengths), StepContext(model.dtype, kernels)
    runs = Runs(tokens, jnp.zeros_like(lengths), jnp.where(checked == Status.OK, lengths, 0), tokens.shape[1])
    no_hidden = jnp.zeros((len(tokens), model.config.hidden_size), model.dtype)
    filled, hidden, planned, load = prefill_runs(model, cache, runs, budget, ctx, None, keep_last, no_hidden)
    return filled, StepOutput(compute_logits(model, hidden, ctx), _either_failure(checked, planned), load, kernels)


@functools.partial(jax.jit, static_argnames="kernels")
@on_mesh
def _decode_step(
    model: Model, cache: Cache, tokens: jax.Array, active: jax.Array, *, kernels: KernelReport
) -> tuple[Cache, StepOutput]:
    counts, ctx = active.astype(jnp.int32), StepContext(model.dtype, kernels)
    checked = token_status(model, tokens[:, None], counts)
    cache, counts, planned = reserve(cache, jnp.where(checked == Status.OK, counts, 0), max_growth=1)
    done = run_tiles(model, cache, tokens[:, None], one_tile_each(cache.lengths, counts, 1), ctx)
    logits = compute_logits(model, jnp.where(counts[:, None] > 0, done.hidden[:, 0], 0), ctx)
    return commit(model, cache, done, counts), StepOutput(logits, _either_failure(checked, planned), done.load, kernels)


def _either_failure(checked: jax.Array, planned: jax.Array) -> jax.Array:
    return jnp.where(checked == Status.OK, planned, checked)
