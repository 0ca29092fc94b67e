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
        result = _row_by_row(rows, matrices, group, transposed)
    else:
        result = _all_groups(rows, matrices, group, ends - group_sizes, group_sizes, largest_group, transposed)
    return jnp.where((row < ends[-1])[:, None], result, 0)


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

    def multiply_tiles(first_rows: jax.Array, matrices: Weight) -> jax.Array:  # [tiles, height, outputs]
        blocks = rows.at[first_rows[:, None] + jnp.arange(height)].get(mode="clip")
        return product("tri,tio->tro" if transposed else "tri,toi->tro", blocks, widen(matrices), rows.dtype)

    nth, offset = jnp.divmod(jnp.arange(len(rows)) - starts[group], height)  # of each row, within its group
    result = multiply_tiles(starts, matrices).at[group, offset].get(mode="clip")
    if largest_group <= height:
        return result

    # Each further tile follows a full one, which bounds their number.
    at_once, further = min(TILES_AT_ONCE, len(matrices)), jnp.maximum(group_sizes - height, 0)
    counts, most_turns = count_pieces(further, height), -(-len(rows) // (height * at_once))

    def run_tiles(turn: jax.Array, products: jax.Array) -> jax.Array:
        owner, start = locate_pieces(further, height, turn * at_once + jnp.arange(at_once))
        chosen = jax.tree.map(lambda array: array.at[owner].get(mode="clip"), matrices)
        new = multiply_tiles(starts[owner] + height + start, chosen)
        return lax.dynamic_update_slice_in_dim(products, new, turn * at_once, axis=0)

    products = jnp.zeros((most_turns * at_once, height, result.shape[1]), result.dtype)
    products = lax.fori_loop(0, -(-counts.sum() // at_once), run_tiles, products)
    tile = (jnp.cumsum(counts) - counts)[group] + nth - 1
    result = jnp.where((nth == 0)[:, None], result, products.at[tile, offset].get(mode="clip"))
    return lax.optimization_barrier(result)  # fused into the sum over a token's experts, the gathers are far slower
