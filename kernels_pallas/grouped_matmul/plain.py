"""Grouped matmul in plain JAX: a loop over the tiles that hold rows, so it reads only the matrices in use.

`lax.ragged_dot` expands to a masked product with every matrix. A loop of dynamic length has no gradient of its own,
so it is written out here, as two more such loops. An accelerator takes its products from `batched` instead.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.grouped_matmul import batched
from kernels_pallas.grouped_matmul.tiling import RowTiles, cut_groups, tile_height
from kernels_pallas.numerics import gather_rows, on_accelerator, project, project_rows
from kernels_pallas.quantized import plain as quantized
from kernels_pallas.quantized.weight import Weight, is_quantized, widen

MAX_TILE_ROWS = 256


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def multiply(rows: jax.Array, matrices: Weight, group_sizes: jax.Array, largest_group: int) -> jax.Array:
    """See `api.grouped_matmul`."""
    return _multiply(rows, matrices, group_sizes, largest_group, transposed=False)


def _multiply(
    rows: jax.Array, matrices: Weight, group_sizes: jax.Array, largest_group: int, transposed: bool
) -> jax.Array:
    rows, matrices = quantized.tied_together(rows, matrices)
    if on_accelerator():
        return batched.multiply(rows, matrices, group_sizes, largest_group, transposed)
    tiles, height = _tiles(len(rows), group_sizes)
    padded = _pad(rows, height)

    def run_tile(tile: jax.Array, result: jax.Array) -> jax.Array:
        matrix = jax.tree.map(lambda array: gather_rows(array, tiles.group[tile]), matrices)
        block = _read_tile(padded, tiles, tile, height)
        product = project_rows(block, widen(matrix).T) if transposed else quantized.multiply_expert(block, matrix)
        # A short tile runs over into the next group's rows, which a later tile then writes.
        return lax.dynamic_update_slice_in_dim(result, product, tiles.start[tile], axis=0)

    zeros = jnp.zeros((len(padded), matrices.shape[2 if transposed else 1]), jnp.float32)
    result = lax.fori_loop(jnp.int32(0), tiles.num_used, run_tile, zeros)[: len(rows)]
    return jnp.where(tiles.in_group[:, None], result, 0).astype(rows.dtype)


def _backward(largest_group: int, inputs: tuple[jax.Array, Weight, jax.Array], cotangent: jax.Array) -> tuple[Any, ...]:
    rows, matrices, group_sizes = inputs
    of_rows = _multiply(cotangent, matrices, group_sizes, largest_group, transposed=True)
    if is_quantized(matrices):  # they are frozen
        return of_rows, None, None
    tiles, height = _tiles(len(rows), group_sizes)
    padded = _pad(cotangent, height), _pad(rows, height)

    def add_tile(tile: jax.Array, gradient: jax.Array) -> jax.Array:
        left, right = (_read_tile(x, tiles, tile, height) for x in padded)
        return gradient.at[tiles.group[tile]].add(project(left.T, right.T))

    gradient = lax.fori_loop(jnp.int32(0), tiles.num_used, add_tile, jnp.zeros(matrices.shape, jnp.float32))
    return of_rows, gradient.astype(matrices.dtype), None


multiply.defvjp(lambda *inputs: (multiply(*inputs), inputs[:3]), _backward)


def _tiles(num_rows: int, group_sizes: jax.Array) -> tuple[RowTiles, int]:
    height = tile_height(num_rows, len(group_sizes), 1, MAX_TILE_ROWS)
    return cut_groups(group_sizes, num_rows, height), height


def _pad(rows: jax.Array, height: int) -> jax.Array:
    return jnp.pad(rows, ((0, height - 1), (0, 0)))  # or a slice near the end would be moved back to fit


def _read_tile(padded: jax.Array, tiles: RowTiles, tile: jax.Array, height: int) -> jax.Array:
    block = lax.dynamic_slice_in_dim(padded, tiles.start[tile], height)
    return block if height == 1 else jnp.where(jnp.arange(height)[:, None] < tiles.size[tile], block, 0)
