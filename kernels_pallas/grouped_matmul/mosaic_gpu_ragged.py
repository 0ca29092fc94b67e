"""Grouped matmul of large groups for Hopper GPUs, in Mosaic GPU. It reads and writes the rows where they lie.

One thread block stays on each multiprocessor, and takes tiles of rows with a strip of their group's matrix. A copy must
start at a multiple of eight rows, so a tile may begin and end with rows of other groups, whose products are dropped.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from kernels_pallas import hopper
from kernels_pallas.numerics import largest_divisor
from kernels_pallas.pipeline import CONSUMERS, DEPTH, HEIGHT, STAGES, Pipeline
from kernels_pallas.ragged import count_pieces, locate_pieces

ROWS = hopper.WGMMA_ROWS  # of a consumer's share of a tile
MAX_STRIP, STORED = 256, 64  # outputs: of a tile, and on their way out at a time


class Tile(NamedTuple):
    group: Any  # one past the last, for the rows that belong to none
    first: Any  # row
    start: Any  # of the group's rows
    end: Any


def multiply(rows: jax.Array, matrices: jax.Array, group_sizes: jax.Array, *, interpret: bool = False) -> jax.Array:
    """See `api.grouped_matmul`."""
    count, outputs, blocks = len(rows), matrices.shape[1], 2 if interpret else hopper.multiprocessors()
    strip = STORED * largest_divisor(outputs // STORED, MAX_STRIP // STORED)
    tiles, num_tiles = _cut_tiles(group_sizes, count)
    # On the card, a copy that runs past the last row is filled up with zeros.
    padded = jnp.pad(rows, ((0, -count % 8 + HEIGHT * interpret), (0, 0)))
    return plgpu.kernel(
        functools.partial(_kernel, blocks=blocks, interpret=interpret),
        out_type=jax.ShapeDtypeStruct((count, outputs), rows.dtype),
        scratch_types=[
            hopper.swizzled((STAGES, HEIGHT, DEPTH), rows.dtype),
            hopper.swizzled((STAGES, strip, DEPTH), rows.dtype),
            hopper.swizzled((CONSUMERS, ROWS, STORED), rows.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="grouped_matmul_ragged",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(padded, matrices, tiles, num_tiles[None])


def _cut_tiles(group_sizes: jax.Array, rows: int) -> tuple[Tile, jax.Array]:
    """Enough for any sizes, and the number in use."""
    ends = jnp.append(jnp.cumsum(group_sizes), rows)
    starts = jnp.pad(ends[:-1], (1, 0))
    spans = jnp.where(ends > starts, ends - starts // 8 * 8, 0)
    group, offset = locate_pieces(spans, HEIGHT, jnp.arange(len(ends) + (rows + 7 * len(ends)) // HEIGHT))
    first = starts[group] // 8 * 8 + offset
    return Tile(group, first, starts[group], ends[group]), count_pieces(spans, HEIGHT).sum()


def _kernel(
    rows: Any, matrices: Any, tiles: Tile, num_tiles: Any, result: Any, *scratch: Any, blocks: int, interpret: bool
) -> None:
    row_smem, matrix_smem, result_smem, ready, free = scratch
    pipeline = Pipeline(row_smem, matrix_smem, ready, free)
    block, warpgroup, strip = lax.axis_index("block"), lax.axis_index("warpgroup"), matrix_smem.shape[1]
    strips = result.shape[1] // strip

    def tile_of(job: jax.Array) -> Tile:
        return Tile(*(each[jnp.minimum(lax.div(job, strips), len(each) - 1)] for each in tiles))

    def over_jobs(body: Callable[[jax.Array, jax.Array, Tile, jax.Array], None]) -> jax.Array:
        """`body` takes the steps so far, its own steps, its tile and its first output. Returns all the steps."""

        def take(nth: jax.Array, carry: tuple[jax.Array, Tile]) -> tuple[jax.Array, Tile]:
            (done, tile), job = carry, nth * blocks + block
            following = tile_of(job + blocks)  # early, so that nothing waits for it
            steps = jnp.where(tile.group < len(matrices), rows.shape[1] // DEPTH, 0)
            body(done, steps, tile, lax.rem(job, strips) * strip)
            return done + steps, following

        count = lax.div(num_tiles[0] * strips - block + blocks - 1, blocks)
        return lax.fori_loop(0, count, take, (jnp.int32(0), tile_of(block)))[0]

    def produce(done: jax.Array, steps: jax.Array, tile: Tile, output: jax.Array) -> None:
        own = pl.ds(pl.multiple_of(tile.first, 8), HEIGHT)

        def fetch(stage: jax.Array, inputs: Any) -> None:
            weights = matrices.at[tile.group, pl.ds(output, strip), inputs]
            plgpu.copy_gmem_to_smem(weights, matrix_smem.at[stage], ready.at[stage])
            plgpu.copy_gmem_to_smem(rows.at[own, inputs], row_smem.at[stage], ready.at[stage])

        pipeline.fill(done, steps, fetch)

    def consume(done: jax.Array, steps: jax.Array, tile: Tile, output: jax.Array) -> None:
        first = tile.first + warpgroup * ROWS

        def work() -> None:
            sums = pipeline.multiply(done, steps, warpgroup)
            for column in range(0, strip, STORED):
                result_smem[warpgroup] = sums[:, column : column + STORED].astype(result.dtype)
                _store_rows(result_smem.at[warpgroup], result, first, output + column, tile, interpret)

        lax.cond(first < tile.end, work, lambda: pipeline.skip(done, steps))

    pipeline.run(warpgroup, lambda: over_jobs(produce), lambda: over_jobs(consume))


def _store_rows(smem: Any, result: Any, first: jax.Array, column: jax.Array, tile: Tile, interpret: bool) -> None:
    """Those of the tile's group. Pallas has no masked store, and a bulk copy would take all the rows."""
    if interpret:
        start, end = jnp.maximum(tile.start, first), jnp.minimum(tile.end, first + ROWS)
        for size in (ROWS >> shift for shift in range(ROWS.bit_length())):

            @pl.when((end - start) & size != 0)
            def _(start: jax.Array = start, size: int = size) -> None:
                result[pl.ds(start, size), pl.ds(column, STORED)] = smem[pl.ds(start - first, size)]

            start += (end - start) & size
        return
    layout, scalar = plgpu.Layout.SMEM_GMEM_COPY(smem.shape, smem.dtype, swizzle=128), plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=(layout, plgpu.RefType(), *[scalar] * 4))
    def store(_: Any, values: Any, result: Any, *scalars: Any) -> None:
        first, column, start, end = (arith.index_cast(ir.IndexType.get(), each.registers.item()) for each in scalars)
        for (row, offset), run in zip(values.layout.thread_idxs(values.shape), values.registers.flat, strict=True):
            row = arith.addi(first, row)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, arith.subi(row, start), arith.subi(end, start))):
                vector.store(run, result, [row, arith.addi(column, offset)], alignment=16)

    store(plgpu.load(smem, layout=layout), result, first, column, tile.start, tile.end)
