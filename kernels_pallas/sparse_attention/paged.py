"""Sparse attention over pools of pages. Its work follows the tokens that are cached, and not the table's width."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from kernels_pallas.numerics import largest_divisor, product
from kernels_pallas.paged_attention.layout import TokenSplit, as_values, find_slots
from kernels_pallas.sparse_attention.scores import NONE, best_of, block_scores

SPAN_BLOCKS = 1024  # scored in one turn of the loop
TURN_BYTES = 2**27  # of the keys and values that are gathered at once


def read_tokens(
    pages: Shaped[Array, "pages halves kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles count"],
    dtype: DTypeLike,
    *,
    split: TokenSplit,
    rank: ArrayLike,
) -> tuple[Float[Array, "tiles count halves*kv_heads dim"], Bool[Array, "tiles count"]]:
    """The entries at these positions, and which of them `rank` holds. The others, and negative ones, are zeros."""
    num_pages, halves, kv_heads, page_size, dim = pages.shape
    page, offset = find_slots(pages, table, positions, split, rank)
    rows = (page[..., None] * halves * kv_heads + jnp.arange(halves * kv_heads)) * page_size + offset[..., None]
    entries, is_held = pages.reshape(-1, dim).at[rows].get(mode="clip"), page < num_pages
    return jnp.where(is_held[..., None, None], as_values(entries, dtype), 0), is_held


def best_blocks_in_pages(
    queries: Float[Array, "tiles width heads dim"],
    pages: Shaped[Array, "pages 1 1 page_size dim"],
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles width"],
    *,
    block_size: int,
    count: int,
    split: TokenSplit,
    rank: ArrayLike,
) -> tuple[Float[Array, "tiles width count"], Int[Array, "tiles width count"]]:
    """The scores and the numbers of each query's best blocks, of the whole ones whose keys `rank` holds.

    A block's key lies in the slot of its last token, and each page holds a run of consecutive tokens.
    """
    page_size = pages.shape[3]
    assert split.interleave == page_size
    per_page = -(-page_size // block_size)
    span_pages = min(table.shape[1], max(1, SPAN_BLOCKS // per_page))

    def fold_span(span: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        columns = span * span_pages + jnp.arange(span_pages, dtype=jnp.int32)
        starts = (columns[:, None] * split.size + jnp.asarray(rank, jnp.int32)) * page_size
        blocks = starts // block_size + jnp.arange(per_page, dtype=jnp.int32)  # [span_pages, per_page]
        ends = (blocks + 1) * block_size - 1
        ends = jnp.broadcast_to(jnp.where(ends < starts + page_size, ends, NONE).ravel(), (len(table), blocks.size))
        keys, is_held = read_tokens(pages, table, ends, queries.dtype, split=split, rank=rank)
        is_whole = is_held[:, None] & (ends[:, None] <= positions[..., None])
        scores = jnp.where(is_whole, block_scores(queries, keys[:, :, 0]), -jnp.inf)
        new = scores, jnp.broadcast_to(blocks.ravel(), scores.shape)
        scores, ids = (jnp.concatenate(pair, axis=-1) for pair in zip(best, new, strict=True))
        return best_of(scores, ids, count)

    shape, num_spans = (*positions.shape, count), positions.max() // (span_pages * page_size * split.size) + 1
    none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, NONE, jnp.int32)
    return lax.fori_loop(jnp.int32(0), num_spans, fold_span, none)


def attend_in_pages(
    queries: Float[Array, "tiles width heads dim"],
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    tokens: Int[Array, "tiles width count"],
    *,
    scale: float,
    split: TokenSplit,
    rank: ArrayLike,
) -> tuple[Float[Array, "tiles width heads dim"], Float[Array, "tiles width heads"]]:
    """Each query attends to those of its `tokens` that `rank` holds. The results are like `paged_attention`'s."""
    tiles, width, _, dim = queries.shape
    kv_heads, count = pages.shape[2], tokens.shape[2]
    fitting = TURN_BYTES // math.prod((count, 2, kv_heads, dim, queries.dtype.itemsize))
    batch = largest_divisor(tiles * width, max(1, fitting))

    def attend(rows: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        own, tile, chosen = rows
        entries, is_held = read_tokens(pages, table[tile], chosen, own.dtype, split=split, rank=rank)
        keys, values = jnp.split(entries, 2, axis=2)
        scores = jnp.where(is_held[:, None, None], product("bhgd,bthd->bhgt", own, keys) * scale, -jnp.inf)
        top = jnp.maximum(scores.max(axis=-1), jnp.finfo(jnp.float32).min)
        weights = jnp.exp(scores - top[..., None])
        total = weights.sum(axis=-1)  # 0 with no token, and else at least 1
        mixed = product("bhgt,bthd->bhgd", weights.astype(values.dtype), values) / jnp.maximum(total, 1)[..., None]
        return mixed.astype(own.dtype), top + jnp.log(total)

    turns = (tiles * width // batch, batch)
    rows = queries.reshape(*turns, kv_heads, -1, dim), jnp.arange(tiles).repeat(width).reshape(turns)
    mixed, lse = lax.map(attend, (*rows, tokens.reshape(*turns, count)))
    return mixed.reshape(queries.shape), lse.reshape(queries.shape[:3])
