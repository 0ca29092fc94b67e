"""The two pure steps. Each plans its blocks, allocates them and only then writes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.cache.groups import Cache, sequence_mask
from jaxinfer.cache.planner import grant, plan_blocks
from jaxinfer.cache.tiles import TILE_WIDTH, Tiles, cut_tiles, one_tile_each
from jaxinfer.cache.view import layer_caches, with_pools_of
from jaxinfer.decoding.setup import check_cache_suits, check_decode_capacity, chunk_budget, select_kernels
from jaxinfer.kernels import KernelReport, KernelRequest
from jaxinfer.models.decoder import ExpertLoad, Model, compute_logits, no_load, run_decoder
from jaxinfer.models.spmd import on_mesh
from jaxinfer.status import Status, first_failure
from jaxinfer.validation import as_token_ids, check_token_ids, integer_array, is_traced, padded_tokens
from kernels_pallas.ragged import count_pieces

_Progress = tuple[Cache, jax.Array, ExpertLoad]


@struct.dataclass
class StepOutput:
    logits: Float[Array, "seqs vocab"]  # f32, after the sequence's last new token; 0 if it took none
    status: Int[Array, " seqs"]  # a sequence that is not OK is left as it was
    tokens_per_expert: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)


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
    report = select_kernels(model, kernels=kernels, page_size=cache.page_size)
    budget = chunk_budget(model.config, cache.options, max_num_batched_tokens, max_dispatch_tokens_per_rank)
    _check_room(cache, lengths)
    return _prefill(model, cache, pad_to_bucket(tokens, lengths), lengths, budget=budget, kernels=report)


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
    report = select_kernels(model, kernels=kernels, page_size=cache.page_size)
    _check_room(cache, active)
    return _decode_step(model, cache, as_token_ids(tokens, model.config.vocab_size), active, kernels=report)


def length_bucket(length: int) -> int:
    """Powers of two from 16 to 1024, then multiples of 1024."""
    return max(16, 1 << (length - 1).bit_length()) if length <= 1024 else -(-length // 1024) * 1024


def pad_to_bucket(tokens: Any, lengths: Any) -> Any:
    """Under the caller's jit a new width compiles anyway, so only concrete tokens are padded."""
    width = tokens.shape[1]
    return tokens if is_traced((tokens, lengths)) else np.pad(tokens, ((0, 0), (0, length_bucket(width) - width)))


def _check_room(cache: Cache, counts: Any) -> None:
    if is_traced((cache.lengths, counts)):
        return
    totals = np.asarray(cache.lengths) + counts
    if totals.max() > cache.max_model_len:
        raise ValueError(
            f"Sequence {totals.argmax()} would reach {totals.max()} tokens, past max_model_len={cache.max_model_len}. "
            "Leave it out of the step, release it, or make a longer cache."
        )


def _check_one_row_each(tokens: Any, cache: Cache) -> None:
    if len(tokens) != len(cache.lengths):
        raise ValueError(f"tokens has {len(tokens)} rows, and the cache has {len(cache.lengths)} sequences.")


@functools.partial(jax.jit, static_argnames=("budget", "kernels"))
@on_mesh
def _prefill(
    model: Model, cache: Cache, tokens: jax.Array, lengths: jax.Array, *, budget: int, kernels: KernelReport
) -> tuple[Cache, StepOutput]:
    cache, last_hidden, status, load = append_runs(model, cache, tokens, lengths, budget, kernels)
    return cache, _step_output(model, last_hidden, lengths > 0, status, load, kernels)


def append_runs(
    model: Model,
    cache: Cache,
    tokens: Int[Array, "seqs length"],
    lengths: Int[Array, " seqs"],
    budget: int,
    kernels: KernelReport,
) -> tuple[Cache, Float[Array, "seqs hidden"], Int[Array, " seqs"], ExpertLoad]:
    """Prefill with no logits: returns the cache, each sequence's last hidden state, the statuses and the load."""
    num_seqs, max_length = tokens.shape
    cached = cache.lengths
    cache, counts, status = _reserve(model, cache, tokens, lengths)
    width = min(TILE_WIDTH, budget, max_length)
    chunk_tiles = min(budget // width, num_seqs * -(-max_length // width))

    def run_chunk(chunk: jax.Array, carry: _Progress) -> _Progress:
        cache, last_hidden, load_so_far = carry
        tiles = cut_tiles(cached, counts, width, chunk * chunk_tiles + jnp.arange(chunk_tiles, dtype=jnp.int32))
        columns = jnp.clip(tiles.positions - cached[tiles.seq, None], 0, max_length - 1)
        hidden, cache, load = _run_tiles(model, cache, tokens[tiles.seq[:, None], columns], tiles, kernels)
        is_last = (tiles.count > 0) & (tiles.start + tiles.count == cache.lengths[tiles.seq])
        tile_last = hidden[jnp.arange(chunk_tiles), jnp.maximum(tiles.count - 1, 0)]
        last_hidden = last_hidden.at[jnp.where(is_last, tiles.seq, num_seqs)].set(tile_last, mode="drop")
        return cache, last_hidden, load_so_far + load

    num_chunks = -(-count_pieces(counts, width).sum(dtype=jnp.int32) // chunk_tiles)
    no_hidden = jnp.zeros((num_seqs, model.config.hidden_size), model.dtype)
    cache, last_hidden, load = lax.fori_loop(jnp.int32(0), num_chunks, run_chunk, (cache, no_hidden, no_load(model)))
    return cache, last_hidden, status, load


def append_token(
    model: Model, cache: Cache, tokens: Int[Array, " seqs"], active: jax.Array, kernels: KernelReport
) -> tuple[Cache, StepOutput]:
    """`decode_step` behind its checks."""
    cached = cache.lengths
    cache, counts, status = _reserve(model, cache, tokens[:, None], active.astype(jnp.int32))
    hidden, cache, load = _run_tiles(model, cache, tokens[:, None], one_tile_each(cached, counts, 1), kernels)
    return cache, _step_output(model, hidden[:, 0], active, status, load, kernels)


_decode_step = jax.jit(on_mesh(append_token), static_argnames="kernels")


def token_status(model: Model, tokens: Int[Array, "seqs length"], lengths: Int[Array, " seqs"]) -> jax.Array:
    used = jnp.arange(tokens.shape[1]) < lengths[:, None]
    return first_failure(
        ((lengths < 0) | (lengths > tokens.shape[1]), Status.INVALID_LENGTH),
        ((used & ((tokens < 0) | (tokens >= model.config.vocab_size))).any(axis=1), Status.INVALID_TOKEN),
    )


def _reserve(model: Model, cache: Cache, tokens: jax.Array, lengths: jax.Array) -> tuple[Cache, jax.Array, jax.Array]:
    """Makes room for the new tokens. Returns the cache, the count that each sequence takes, and the statuses."""
    status = token_status(model, tokens, lengths)
    plan = plan_blocks(cache, jnp.where(status == Status.OK, lengths, 0))
    status = jnp.where(status == Status.OK, plan.status, status)
    counts = jnp.where(status == Status.OK, lengths, 0)
    cache = grant(cache, plan, max_growth=tokens.shape[1])
    return dataclasses.replace(cache, lengths=cache.lengths + counts), counts, status


def _run_tiles(
    model: Model, cache: Cache, tokens: Int[Array, "tiles width"], tiles: Tiles, kernels: KernelReport
) -> tuple[Float[Array, "tiles width hidden"], Cache, ExpertLoad]:
    hidden, views, load = run_decoder(model, tokens, tiles.positions, layer_caches(cache, tiles, kernels))
    return hidden, with_pools_of(cache, views), load


def _step_output(
    model: Model, hidden: jax.Array, active: jax.Array, status: jax.Array, load: ExpertLoad, kernels: KernelReport
) -> StepOutput:
    advanced = active & (status == Status.OK)
    return StepOutput(compute_logits(model, jnp.where(advanced[:, None], hidden, 0)), status, load, kernels)
