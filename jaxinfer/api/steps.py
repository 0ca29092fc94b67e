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
    """Appends a run of tokens to each sequence of a cache, and gives the logits that follow it.

    It is pure, and works under `jit`. Outside your own `jit`, widths share compilations as in `ji.generate`.

    Args:
        model: A `Model`.
        cache: A `Cache` for that model, which may already hold tokens. It is not changed.
        tokens: A row for each sequence of the cache: an integer array that is padded on the right, or a list of rows of
            any lengths.
        lengths: The number of real tokens in each row. A length of 0 leaves that sequence alone. With None, every row
            is taken whole.
        max_num_batched_tokens: The most prompt tokens that pass through the model at once. The default is 256 on a CPU
            and 4096 elsewhere.
        max_dispatch_tokens_per_rank: For a model with experts, the most tokens that one rank sends to them in a step.
            It bounds the buffers of that exchange. By default it follows from the size of each step.
        kernels: Where to use the Pallas kernels in place of plain JAX. `ji.select_kernels` lists the values.

    Returns:
        The new `Cache` and a `StepOutput`.

    Raises:
        RequestError: A token is outside the vocabulary, or a sequence would pass the cache's `max_model_len`. Under
            `jit`, that sequence gets a `Status` instead.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128)
        >>> cache, out = ji.prefill(model, cache, [[5, 6, 7], [8, 9]])
        >>> cache.lengths.tolist()
        [3, 2]
        >>> out.logits.shape == (2, model.config.vocab_size)
        True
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
    """Appends one token to each sequence of a cache, and gives the logits that follow it.

    It is pure, and works under `jit` and `scan`.

    Args:
        model: A `Model`.
        cache: A `Cache` for that model. It is not changed.
        tokens: `[sequences]`, a token id for each.
        active: `[sequences]` of booleans. A sequence where it is false is left alone. By default all are active.
        max_dispatch_tokens_per_rank: For a model with experts, the most tokens that one rank sends to them in a step.
            It bounds the buffers of that exchange. By default it follows from the size of each step.
        kernels: Where to use the Pallas kernels in place of plain JAX. `ji.select_kernels` lists the values.

    Returns:
        The new `Cache` and a `StepOutput`.

    Raises:
        RequestError: A token is outside the vocabulary, or a sequence would pass the cache's `max_model_len`. Under
            `jit`, that sequence gets a `Status` instead.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128)
        >>> cache, out = ji.prefill(model, cache, [[5, 6, 7], [8, 9]])
        >>> for _ in range(4):  # greedy decoding
        ...     cache, out = ji.decode_step(model, cache, out.logits.argmax(axis=-1))
        >>> cache.lengths.tolist()
        [7, 6]
    """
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
