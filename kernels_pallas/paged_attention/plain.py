"""Paged attention in plain JAX, for any device.

The cached tokens of all tiles are cut into spans, and a loop takes a fixed number of spans at a time into an online
softmax. Its trip count follows the tokens really cached, however ragged the batch and however wide the table.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas import cpu_sums
from kernels_pallas.numerics import on_accelerator, product
from kernels_pallas.paged_attention.layout import as_values
from kernels_pallas.ragged import count_pieces, locate_pieces

SPAN_TOKENS = 128
MAX_DECODE_ROWS = 64  # queries for a KV head in a tile
MAX_SUMMED_ROWS = 8  # up to which a CPU reads the keys in their pages, once for each row, and does not copy them
# On an accelerator each turn of the loop waits for the host, so a turn is large and a short loop is left out.
TURN_BYTES = 2**27  # of keys and values
TURN_TOKENS_PER_TILE, MIN_TURN_TOKENS, PREFILL_TURN_TOKENS = 2048, 8192, 2**14
MAX_TURNS_AT_ONCE = 4

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, largest score, sum of weights


def attend(
    queries: Float[Array, "tiles kv_heads rows dim"],
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles rows"],
    scale: float,
    window: int | None = None,
) -> tuple[Float[Array, "tiles kv_heads rows dim"], Float[Array, "tiles kv_heads rows"]]:
    """Each row attends to the first `visible` tokens in its tile's pages, or to the last `window` of those."""
    tiles, kv_heads, rows, dim = queries.shape
    page_size = pages.shape[3]
    is_prefill = on_accelerator() and rows > MAX_DECODE_ROWS
    span_pages = max(1, SPAN_TOKENS * (1 + is_prefill) // page_size)
    span_tokens = span_pages * page_size
    batch, most = tiles, tiles * -(-table.shape[1] // span_pages)  # spans: in a turn, and in all the tables
    if on_accelerator():
        tokens = PREFILL_TURN_TOKENS if is_prefill else max(tiles * TURN_TOKENS_PER_TILE, MIN_TURN_TOKENS)
        batch = max(tiles, min(tokens, TURN_BYTES // (2 * kv_heads * dim * queries.dtype.itemsize)) // span_tokens)
        if not is_prefill and most <= batch * MAX_TURNS_AT_ONCE:
            return _attend_at_once(queries, pages, table, visible, scale, window, span_pages)
        batch = min(batch, most)

    tile_tokens = visible.max(axis=1)
    num_spans = count_pieces(tile_tokens, span_tokens).sum()

    def fold_spans(iteration: jax.Array | int, softmax: _Softmax) -> _Softmax:
        weighted, top, total = softmax
        # Spans past the last one lie beyond the last tile's tokens, and are masked.
        tile, offset = locate_pieces(tile_tokens, span_tokens, iteration * batch + jnp.arange(batch))
        columns = jnp.minimum(offset[:, None] // page_size + jnp.arange(span_pages), table.shape[1] - 1)
        page = jnp.maximum(table[tile[:, None], columns], 0)
        token = offset[:, None] + jnp.arange(span_tokens)  # [batch, span_tokens]

        gather = functools.partial(_gather, pages, page, queries.dtype)
        if on_accelerator() or rows > MAX_SUMMED_ROWS:
            scores = product("bhrd,bhtd->bhrt", queries[tile], gather(0)) * scale
        else:
            scores = _scores_in_place(queries[tile], pages, page) * scale
        scores = _mask_scores(scores, token, visible[tile], window)
        values = _mask_values(gather(pages.shape[1] - 1), token, tile_tokens[tile])

        def by_tile(x: jax.Array, neutral: float) -> jax.Array:  # [tiles, batch, kv_heads, rows]
            return jnp.where((tile == jnp.arange(tiles)[:, None])[..., None, None], x, neutral)

        # For prefill's many rows, a GPU is slower to scatter these two than to reduce them under a mask.
        best = scores.max(axis=-1)
        new_top = jnp.maximum(top, by_tile(best, -jnp.inf).max(axis=1)) if is_prefill else top.at[tile].max(best)
        weights = jnp.exp(scores - new_top[tile][..., None])
        decay = jnp.exp(top - new_top)
        span_weighted = product("bhrt,bhtd->bhrd", weights.astype(values.dtype), values)
        total, sums = total * decay, weights.sum(axis=-1)
        total = total + by_tile(sums, 0).sum(axis=1) if is_prefill else total.at[tile].add(sums)
        return (weighted * decay[..., None]).at[tile].add(span_weighted), new_top, total

    empty = (
        jnp.zeros((tiles, kv_heads, rows, dim), jnp.float32),
        jnp.full((tiles, kv_heads, rows), jnp.finfo(jnp.float32).min, jnp.float32),
        jnp.zeros((tiles, kv_heads, rows), jnp.float32),
    )
    if on_accelerator() and batch == most:
        return _finish(fold_spans(0, empty), queries.dtype)
    return _finish(lax.fori_loop(0, -(-num_spans // batch), fold_spans, empty), queries.dtype)


def _attend_at_once(
    queries: jax.Array,
    pages: jax.Array,
    table: jax.Array,
    visible: jax.Array,
    scale: float,
    window: int | None,
    span_pages: int,
) -> tuple[jax.Array, jax.Array]:
    """Over whole rows of the table, so nothing has to be scattered back to its tile."""
    page = jnp.maximum(jnp.pad(table, ((0, 0), (0, -table.shape[1] % span_pages))), 0)
    keys, values = (_gather(pages, page, queries.dtype, half) for half in (0, pages.shape[1] - 1))
    token, spans = jnp.arange(keys.shape[2])[None], page.shape[1] // span_pages
    scores = _mask_scores(product("bhrd,bhtd->bhrt", queries, keys) * scale, token, visible, window)
    top = scores.max(axis=-1, initial=jnp.finfo(jnp.float32).min)
    weights, values = jnp.exp(scores - top[..., None]), _mask_values(values, token, visible.max(axis=1))
    # A product for each span, so that even one long sequence is shared out over the card.
    by_span = weights.astype(values.dtype).reshape(*top.shape, spans, -1)
    weighted = product("bhrst,bhstd->bhsrd", by_span, values.reshape(*keys.shape[:2], spans, -1, keys.shape[3]))
    return _finish((weighted.sum(axis=2), top, weights.sum(axis=-1)), queries.dtype)


def _gather(
    pages: jax.Array, page: Int[Array, "runs run_pages"], dtype: DTypeLike, half: int
) -> Float[Array, "runs kv_heads tokens dim"]:
    entries = pages[page[:, None, :], half, jnp.arange(pages.shape[2])[:, None]]
    return as_values(entries, dtype).reshape(*entries.shape[:2], -1, pages.shape[4])


def _mask_scores(
    scores: jax.Array, token: Int[Array, "#runs tokens"], visible: Int[Array, "runs rows"], window: int | None
) -> Float[Array, "runs kv_heads rows tokens"]:
    token, end = token[:, None, None, :], visible[:, None, :, None]
    return jnp.where((token < end) & (token >= end - window) if window else token < end, scores, -jnp.inf)


def _mask_values(values: jax.Array, token: Int[Array, "#runs tokens"], cached: Int[Array, " runs"]) -> jax.Array:
    """Unused slots may hold NaN, which a weight of 0 would not hide."""
    return jnp.where((token < cached[:, None])[:, None, :, None], values, 0)


def _finish(softmax: _Softmax, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    weighted, top, total = softmax
    return (weighted / jnp.maximum(total, 1)[..., None]).astype(dtype), top + jnp.log(total)


def _scores_in_place(
    queries: Float[Array, "spans kv_heads rows dim"], pages: jax.Array, page: Int[Array, "spans span_pages"]
) -> Float[Array, "spans kv_heads rows span_tokens"]:
    """Each row gathers the keys for itself, since XLA fuses a gather only if its entries are used once."""
    spans, kv_heads, rows, _ = queries.shape
    page = jnp.broadcast_to(page[:, None, :, None], (spans, kv_heads, page.shape[1], rows))
    keys = as_values(pages[page, 0, jnp.arange(kv_heads)[:, None, None]], queries.dtype)
    scores = cpu_sums.dot(queries[:, :, None, :, None], keys)  # [spans, kv_heads, span_pages, rows, page_size]
    return scores.swapaxes(2, 3).reshape(spans, kv_heads, rows, -1)
