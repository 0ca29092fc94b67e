"""Cuts groups of rows into tiles, none of which crosses from one group to the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from kernels_pallas.ragged import count_pieces, locate_pieces


class RowTiles(NamedTuple):
    """The arrays are long enough for any group sizes. Only the first `num_used` tiles hold rows."""

    group: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    size: Int[Array, " tiles"]
    num_used: Int[Array, ""]


def tile_height(rows: int, groups: int, smallest: int, largest: int) -> int:
    """A power of two near the size of an average group."""
    return min(max(1 << (-(-rows // groups) - 1).bit_length(), smallest), largest)


def cut_groups(group_sizes: Int[Array, " groups"], rows: int, height: int) -> RowTiles:
    occupied = min(len(group_sizes), rows)
    index = jnp.arange(occupied + (rows - occupied) // height, dtype=jnp.int32)
    group, offset = locate_pieces(group_sizes, height, index)
    start = (jnp.cumsum(group_sizes) - group_sizes)[group] + offset
    return RowTiles(
        group, start, jnp.clip(group_sizes[group] - offset, 0, height), count_pieces(group_sizes, height).sum()
    )
