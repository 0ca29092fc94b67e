"""Cuts groups of rows into tiles, none of which crosses from one group to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int


class RowTiles(NamedTuple):
    """The arrays are long enough for any group sizes. Only the first `num_used` tiles hold rows."""

    group: Int[Array, " tiles"]  # one past the last, for an unused tile
    start: Int[Array, " tiles"]
    size: Int[Array, " tiles"]
    num_used: Int[Array, ""]
    place: Int[Array, " rows"]  # among the rows of all tiles
    in_group: Bool[Array, " rows"]


def tile_height(rows: int, groups: int, smallest: int, largest: int) -> int:
    """A power of two near the size of an average group."""
    return min(max(1 << (-(-rows // groups) - 1).bit_length(), smallest), largest)


def cut_groups(group_sizes: Int[Array, " groups"], rows: int, height: int) -> RowTiles:
    spare = -group_sizes % height  # in each group's last tile
    # A GPU spends more on launching these than on their work. Without the barrier, each user finishes the sums anew.
    ends, padded_ends = lax.optimization_barrier(jnp.cumsum(jnp.stack([group_sizes, group_sizes + spare]), axis=1))
    occupied = min(len(group_sizes), rows)
    first = height * jnp.arange(occupied + (rows - occupied) // height, dtype=jnp.int32)  # the place of each tile
    row = jnp.arange(rows, dtype=jnp.int32)

    def sum_before(values: ArrayLike, places: jax.Array, ends: jax.Array) -> jax.Array:
        """For each place, over the groups that have ended by then."""
        return jnp.where(places[:, None] >= ends, values, 0).sum(axis=1, dtype=jnp.int32)

    group, start = sum_before(1, first, padded_ends), first - sum_before(spare, first, padded_ends)
    size = jnp.clip(ends.at[group].get(mode="clip") - start, 0, height)
    return RowTiles(group, start, size, padded_ends[-1] // height, row + sum_before(spare, row, ends), row < ends[-1])


def spread_out(rows: Float[Array, "rows inputs"], group_sizes: jax.Array, tallest: int) -> tuple[RowTiles, jax.Array]:
    """For a kernel: the rows as `[tiles, height, inputs]`, where each group starts on a tile of its own."""
    height = tile_height(2 * len(rows), len(group_sizes), 8, tallest)  # twice, so that most groups need a single tile
    tiles = cut_groups(group_sizes, len(rows), height)
    return tiles, rows.at[tiles.start[:, None] + jnp.arange(height)].get(mode="clip")


def gather_back(products: Float[Array, "tiles height outputs"], tiles: RowTiles) -> Float[Array, "rows outputs"]:
    return jnp.where(
        tiles.in_group[:, None], products.reshape(-1, products.shape[2]).at[tiles.place].get(mode="clip"), 0
    )
