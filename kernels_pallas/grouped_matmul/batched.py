"""Plain JAX for an accelerator, where each turn of a loop of unknown length costs a round trip to the host.

So it takes a few large products in place of one for each tile.
"""

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.grouped_matmul.tiling import cut_groups, tile_height
from kernels_pallas.numerics import product

MIN_HEIGHT = 64  # a product of so many rows still takes no longer than reading its matrix
MAX_HEIGHT = 1024
TILES_AT_ONCE = 32


def multiply(
    rows: jax.Array, matrices: jax.Array, group_sizes: jax.Array, largest_group: int, transposed: bool
) -> jax.Array:
    """See `api.grouped_matmul`. If `transposed`, by each matrix and not by its transpose."""
    row, ends = jnp.arange(len(rows)), jnp.cumsum(group_sizes)
    group = jnp.minimum((row[:, None] >= ends).sum(axis=1), len(matrices) - 1)
    if len(rows) <= len(matrices) // 2:
        result = _row_by_row(rows, matrices, group, transposed)
    else:
        result = _all_groups(rows, matrices, group, ends - group_sizes, group_sizes, largest_group, transposed)
    return jnp.where((row < ends[-1])[:, None], result, 0)


def _row_by_row(rows: jax.Array, matrices: jax.Array, group: jax.Array, transposed: bool) -> jax.Array:
    """A multiplication and a sum, which XLA fuses with the gather. For a product it would copy each matrix."""
    chosen, wide = matrices.at[group].get(mode="promise_in_bounds").astype(jnp.float32), rows.astype(jnp.float32)
    sums = (chosen * wide[:, :, None]).sum(axis=1) if transposed else (chosen * wide[:, None, :]).sum(axis=2)
    return sums.astype(rows.dtype)


def _all_groups(
    rows: jax.Array,
    matrices: jax.Array,
    group: jax.Array,
    starts: jax.Array,
    group_sizes: jax.Array,
    largest_group: int,
    transposed: bool,
) -> jax.Array:
    """One product takes every group's first tile, and reads the matrices in place. A loop takes the other tiles."""
    height = min(tile_height(len(rows), len(matrices), MIN_HEIGHT, MAX_HEIGHT), largest_group)

    def multiply_tiles(first_rows: jax.Array, matrices: jax.Array) -> jax.Array:  # [tiles, height, outputs]
        blocks = rows.at[first_rows[:, None] + jnp.arange(height)].get(mode="clip")
        return product("tri,tio->tro" if transposed else "tri,toi->tro", blocks, matrices, rows.dtype)

    result = multiply_tiles(starts, matrices).at[group, jnp.arange(len(rows)) - starts[group]].get(mode="clip")
    if largest_group <= height:
        return result

    # These tiles are cut from what the first ones leave, so their starts lack the rows that those took.
    tiles = cut_groups(jnp.maximum(group_sizes - height, 0), len(rows), height)
    taken = jnp.cumsum(jnp.minimum(group_sizes, height))
    at_once = min(TILES_AT_ONCE, len(matrices))

    def run_tiles(turn: jax.Array, result: jax.Array) -> jax.Array:
        tile = turn * at_once + jnp.arange(at_once)
        owner, start, size = (each.at[tile].get(mode="clip") for each in (tiles.group, tiles.start, tiles.size))
        first_rows = start + taken.at[owner].get(mode="clip")
        products = multiply_tiles(first_rows, matrices.at[owner].get(mode="clip"))
        real = (tile < tiles.num_used)[:, None] & (jnp.arange(height) < size[:, None])
        return result.at[jnp.where(real, first_rows[:, None] + jnp.arange(height), len(rows))].set(
            products, mode="drop"
        )

    return lax.fori_loop(jnp.int32(0), -(-tiles.num_used // at_once), run_tiles, result)
