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
from kernels_pallas.ragged import count_pieces, locate_pieces

ROWS, DEPTH = hopper.WGMMA_ROWS, 64  # of a consumer's share of a tile, and of one stage
CONSUMERS, STAGES = 2, 4
HEIGHT = CONSUMERS * ROWS  # of a tile
MAX_STRIP, STORED = 256, 64  # outputs: of a tile, and on their way out at a time
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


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

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage, inputs = lax.rem(done + step, STAGES), pl.ds(step * DEPTH, DEPTH)
            pl.when(done + step >= STAGES)(lambda: plgpu.barrier_wait(free.at[stage]))
            weights = matrices.at[tile.group, pl.ds(output, strip), inputs]
            plgpu.copy_gmem_to_smem(weights, matrix_smem.at[stage], ready.at[stage])
            plgpu.copy_gmem_to_smem(rows.at[own, inputs], row_smem.at[stage], ready.at[stage])

    def consume(done: jax.Array, steps: jax.Array, tile: Tile, output: jax.Array) -> None:
        first = tile.first + warpgroup * ROWS

        def release(step: Any) -> None:
            plgpu.barrier_arrive(free.at[lax.rem(done + step, STAGES)])

        def add_up(total: Any) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(done + step, STAGES)
                plgpu.barrier_wait(ready.at[stage])
                own = row_smem.at[stage, pl.ds(warpgroup * ROWS, ROWS)]
                plgpu.wgmma(total, own, matrix_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # so that one product is always under way
                pl.when(step > 0)(lambda: release(step - 1))

            return total[...]

        def work() -> None:
            sums = pl.run_scoped(add_up, plgpu.ACC((ROWS, strip), jnp.float32))
            pl.when(steps > 0)(lambda: release(steps - 1))
            for column in range(0, strip, STORED):
                result_smem[warpgroup] = sums[:, column : column + STORED].astype(result.dtype)
                _store_rows(result_smem.at[warpgroup], result, first, output + column, tile, interpret)

        def idle() -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(ready.at[lax.rem(done + step, STAGES)])
                release(step)

        lax.cond(first < tile.end, work, idle)

    def producer() -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        steps = over_jobs(produce)
        pl.loop(0, jnp.minimum(steps, STAGES))(lambda stage: plgpu.barrier_wait(free.at[stage]))

    def consumer() -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        over_jobs(consume)

    lax.cond(warpgroup == CONSUMERS, producer, consumer)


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
