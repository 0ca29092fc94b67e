"""Plain JAX for an accelerator, where each turn of a loop of unknown length costs a round trip to the host.

So it takes a few large products in place of one for each tile.
"""

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.grouped_matmul.tiling import tile_height
from kernels_pallas.numerics import product
from kernels_pallas.quantized.weight import Weight, widen
from kernels_pallas.ragged import count_pieces, locate_pieces

MIN_HEIGHT = 64  # a product of so many rows still takes no longer than reading its matrix
MAX_HEIGHT = 1024
TILES_AT_ONCE = 16


def multiply(
    rows: jax.Array, matrices: Weight, group_sizes: jax.Array, largest_group: int, transposed: bool
) -> jax.Array:
    """See `api.grouped_matmul`. If `transposed`, by each matrix and not by its transpose."""
    row, ends = jnp.arange(len(rows)), jnp.cumsum(group_sizes)
    group = jnp.minimum((row[:, None] >= ends).sum(axis=1), len(matrices) - 1)
    if len(rows) <= len(matrices) // 2:
        return jnp.where((row < ends[-1])[:, None], _row_by_row(rows, matrices, group, transposed), 0)
    return _all_groups(rows, matrices, group, ends - group_sizes, group_sizes, largest_group, transposed)


def _row_by_row(rows: jax.Array, matrices: Weight, group: jax.Array, transposed: bool) -> jax.Array:
    """A multiplication and a sum, which XLA fuses with the gather. For a product it would copy each matrix."""
    chosen = jax.tree.map(lambda array: array.at[group].get(mode="promise_in_bounds"), matrices)
    chosen, wide = widen(chosen, jnp.float32).astype(jnp.float32), rows.astype(jnp.float32)
    sums = (chosen * wide[:, :, None]).sum(axis=1) if transposed else (chosen * wide[:, None, :]).sum(axis=2)
    return sums.astype(rows.dtype)


def _all_groups(
    rows: jax.Array,
    matrices: Weight,
    group: jax.Array,
    starts: jax.Array,
    group_sizes: jax.Array,
    largest_group: int,
    transposed: bool,
) -> jax.Array:
    """One product takes every group's first tile, and reads the matrices in place. A loop takes the other tiles."""
    # Twice the average group, so that few have a second tile.
    height = min(tile_height(2 * len(rows), len(matrices), MIN_HEIGHT, MAX_HEIGHT), largest_group)

    def multiply_tiles(first_rows: jax.Array, matrices: Weight) -> jax.Array:  # [tiles * height, outputs]
        blocks = rows.at[first_rows[:, None] + jnp.arange(height)].get(mode="clip")
        products = product("tri,tio->tro" if transposed else "tri,toi->tro", blocks, widen(matrices), rows.dtype)
        return products.reshape(-1, products.shape[2])

    # Without the barrier, XLA would work out a row's place again for each of its entries.
    places = lax.optimization_barrier(group * height + jnp.arange(len(rows)) - starts[group])
    result = multiply_tiles(starts, matrices).at[places].get(mode="clip")
    result = jnp.where(jnp.arange(len(rows))[:, None] < group_sizes.sum(), result, 0)  # here it joins the gather
    if largest_group <= height:
        return result

    at_once, further = min(TILES_AT_ONCE, len(matrices)), jnp.maximum(group_sizes - height, 0)

    def run_tiles(turn: jax.Array, result: jax.Array) -> jax.Array:
        owner, start = locate_pieces(further, height, turn * at_once + jnp.arange(at_once))
        chosen = jax.tree.map(lambda array: array.at[owner].get(mode="clip"), matrices)
        first_rows, offsets = starts[owner] + height + start, jnp.arange(height)
        is_real = start[:, None] + offsets < further[owner, None]
        spare = len(rows) + jnp.arange(is_real.size)  # if no two targets are alike, a GPU needs no atomics
        targets = lax.optimization_barrier(jnp.where(is_real.ravel(), (first_rows[:, None] + offsets).ravel(), spare))
        return result.at[targets].set(multiply_tiles(first_rows, chosen), mode="drop", unique_indices=True)

    return lax.fori_loop(0, -(-count_pieces(further, height).sum() // at_once), run_tiles, result)
