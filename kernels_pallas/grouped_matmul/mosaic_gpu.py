"""Grouped matmul of small groups for Hopper GPUs, in Mosaic GPU.

The rows are first spread out so that each group starts on a tile of its own. A thread block then multiplies one tile by
a strip of its group's matrix, and the blocks of unused tiles return at once.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.grouped_matmul.tiling import gather_back, spread_out

ROWS = hopper.WGMMA_ROWS


@dataclasses.dataclass(frozen=True)
class Launch:
    strip: int  # outputs per thread block
    depth: int  # inputs per step of its loop
    stages: int  # steps in flight


def _launch(tiles: int, outputs: int, inputs: int) -> Launch:
    if tiles * outputs <= 64 * 512:  # too few for wide strips to fill the card
        return Launch(64, 128 if inputs % 128 == 0 else 64, stages=6)
    return Launch(128 if outputs % 128 == 0 else 64, 64, stages=4)


def multiply(rows: jax.Array, matrices: jax.Array, group_sizes: jax.Array, *, interpret: bool = False) -> jax.Array:
    """See `api.grouped_matmul`."""
    groups, outputs, inputs = matrices.shape
    tiles, spread = spread_out(rows, group_sizes, ROWS)
    height, launch = spread.shape[1], _launch(len(spread), outputs, inputs)
    steps = inputs // launch.depth
    stages = min(launch.stages, steps)

    def kernel(spread: Any, matrices: Any, tile_groups: Any, result: Any, *scratch: Any) -> None:
        row_smem, matrix_smem, result_smem, ready = scratch
        tile, strip = lax.axis_index("tile"), pl.ds(lax.axis_index("strip") * launch.strip, launch.strip)
        moved = pl.ds(0, height)  # the other rows hold junk, and are never stored
        group = tile_groups[tile]

        @pl.when(group < groups)
        def _() -> None:
            def fetch(step: Any, stage: Any) -> None:
                columns = pl.ds(step * launch.depth, launch.depth)
                plgpu.copy_gmem_to_smem(matrices.at[group, strip, columns], matrix_smem.at[stage], ready.at[stage])
                plgpu.copy_gmem_to_smem(spread.at[tile, :, columns], row_smem.at[stage, moved], ready.at[stage])

            def accumulate(total: Any) -> jax.Array:
                @pl.loop(0, steps)
                def _(step: jax.Array) -> None:
                    stage = lax.rem(step, stages)
                    plgpu.barrier_wait(ready.at[stage])
                    plgpu.wgmma(total, row_smem.at[stage], matrix_smem.at[stage].transpose((1, 0)))
                    plgpu.wgmma_wait(0)
                    pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))

                return total[...]

            for stage in range(stages):
                fetch(stage, stage)
            product = pl.run_scoped(accumulate, plgpu.ACC((ROWS, launch.strip), jnp.float32))
            result_smem[...] = product.astype(rows.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(result_smem.at[moved], result.at[tile, :, strip])
            plgpu.wait_smem_to_gmem(0)

    result = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(spread), height, outputs), rows.dtype),
        scratch_types=[
            hopper.swizzled((stages, ROWS, launch.depth), rows.dtype),
            hopper.swizzled((stages, launch.strip, launch.depth), rows.dtype),
            hopper.swizzled((ROWS, launch.strip), rows.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ],
        grid=(len(spread), outputs // launch.strip),
        grid_names=("tile", "strip"),
        kernel_name="grouped_matmul",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(spread, matrices, tiles.group)
    return gather_back(result, tiles)
