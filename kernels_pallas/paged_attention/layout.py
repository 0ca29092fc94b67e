"""Where a token lives: which DCP rank holds it, and in which slot of which page.

A pool is `[pages, 2, kv_heads, page_size, head_dim]`, keys before values. Each rank packs its own tokens in order,
so its j-th token is at offset `j % page_size` of the page in table column `j // page_size`.

A pool of latents has 1 in the place of the 2: each entry is both a key and a value.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas.numerics import on_accelerator
from kernels_pallas.quantized.rounding import to_fp8
from kernels_pallas.quantized.weight import decode


@dataclasses.dataclass(frozen=True)
class TokenSplit:
    """Tokens are dealt to `size` DCP ranks in runs of `interleave`."""

    size: int = 1
    interleave: int = 1

    def owner(self, position: jax.Array) -> jax.Array:
        return position // self.interleave % self.size

    def count_on_rank(self, length: jax.Array, rank: ArrayLike) -> jax.Array:
        """How many of the first `length` tokens `rank` holds."""
        if self.size == 1:
            return length
        rounds, rest = jnp.divmod(length, self.size * self.interleave)
        return rounds * self.interleave + jnp.clip(rest - rank * self.interleave, 0, self.interleave)


UNSPLIT = TokenSplit()


def storage_dtype(dtype: DTypeLike, platform: str) -> jnp.dtype:
    """XLA widens a whole pool of FP8, and on a CPU one of 16-bit floats, to update a row. So those hold raw bits."""
    dtype = jnp.dtype(dtype)
    if dtype == jnp.float8_e4m3fn:
        return jnp.dtype(jnp.uint8)
    return jnp.dtype(jnp.uint16) if platform == "cpu" and dtype.itemsize == 2 else dtype


def holds_fp8(pages: Any) -> bool:
    return pages.dtype.itemsize == 1


def page_dtype(pages: jax.Array, dtype: DTypeLike) -> jnp.dtype:
    """What the pool's bits mean, in a model of that dtype."""
    return jnp.dtype(jnp.float8_e4m3fn if holds_fp8(pages) else dtype)


def as_entries(values: jax.Array, pages: jax.Array) -> jax.Array:
    """FP8 has no scale here, and saturates at 448."""
    return lax.bitcast_convert_type(to_fp8(values) if holds_fp8(pages) else values, pages.dtype)


def as_values(entries: jax.Array, dtype: DTypeLike) -> jax.Array:
    if not holds_fp8(entries):
        return lax.bitcast_convert_type(entries, dtype)
    return jnp.where(entries | 0x80 == 0xFF, jnp.nan, decode(entries, "fp8")[0]).astype(dtype)


def find_slots(
    pages: jax.Array, table: jax.Array, positions: Int[Array, "tiles width"], split: TokenSplit, rank: ArrayLike
) -> tuple[Int[Array, "tiles width"], Int[Array, "tiles width"]]:
    """Each token's page and offset. One that is not stored here gets a page past the end, since -1 would wrap round."""
    column, offset = jnp.divmod(split.count_on_rank(jnp.maximum(positions, 0), rank), pages.shape[3])
    page = jnp.take_along_axis(table, column, axis=1, mode="fill", fill_value=-1)
    stored = (positions >= 0) & (split.owner(positions) == rank) & (page >= 0)
    return jnp.where(stored, page, len(pages)), offset


def skip_to_window(
    table: Int[Array, "tiles columns"], visible: Int[Array, "tiles width"], window: int, page_size: int
) -> tuple[Int[Array, "tiles window_columns"], Int[Array, "tiles width"]]:
    """Drops the columns behind each tile's window, whose pages may be freed, and counts the tokens from there."""
    fewest = jnp.where(visible > 0, visible, visible.max(axis=1, keepdims=True)).min(axis=1, keepdims=True)
    skipped = jnp.maximum(fewest - window, 0) // page_size
    span = window + visible.shape[1] - 1  # a tile's positions are consecutive
    columns = skipped + jnp.arange(min(table.shape[1], -(-(span - 1) // page_size) + 1))
    return jnp.take_along_axis(table, columns, axis=1, mode="clip"), jnp.maximum(visible - skipped * page_size, 0)


def write_pages(
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    keys: Float[Array, "tiles width kv_heads dim"],
    values: Float[Array, "tiles width kv_heads dim"] | None,
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles width"],
    *,
    split: TokenSplit = UNSPLIT,
    rank: ArrayLike = 0,
) -> Shaped[Array, "pages 2 kv_heads page_size dim"]:
    """Stores the tokens that `rank` owns. Position -1 is padding, and is not stored."""
    _, halves, kv_heads, page_size, dim = pages.shape
    page, offset = find_slots(pages, table, positions, split, rank)
    entries = as_entries(keys if values is None else jnp.concatenate([keys, values], axis=2), pages)
    if kv_heads == 1 and not on_accelerator():  # a CPU would copy the pool, to put that axis back into a flat view
        return pages.at[page[..., None], jnp.arange(halves), 0, offset[..., None]].set(entries, mode="drop")
    # Scattering rows of a flat view leaves XLA no reason to transpose the pool.
    rows = (page[..., None] * halves * kv_heads + jnp.arange(halves * kv_heads)) * page_size + offset[..., None]
    return pages.reshape(-1, dim).at[rows].set(entries, mode="drop").reshape(pages.shape)
