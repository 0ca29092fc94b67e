"""The projection for Hopper GPUs, in Mosaic GPU.

A thread block streams 64 rows of the weight as wgmma's left operand, so the tokens are the narrow side and need padding
only to 8. Where that leaves too few blocks, a cluster of them shares out the inputs and its first block sums up.

A block fills its pipeline with weights before the kernel ahead of it has finished.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper

STRIP = 64  # outputs in a thread block: wgmma's fixed height
ENOUGH_BLOCKS = 120
MAX_SPLITS = 8  # the largest cluster
IN_FLIGHT_BYTES = 12 * 2**20  # over the card: under half of its shared memory, so that the next kernel fits beside
BLOCK_BYTES = (48 * 2**10, 104 * 2**10)
STAGE_BYTES = 24 * 2**10
L2_BYTES = 0


@dataclasses.dataclass(frozen=True)
class Launch:
    splits: int  # blocks in a cluster
    depth: int  # inputs in a step of a block's loop
    stages: int  # steps in flight


def _launch(strips: int, inputs: int, stage_rows: int, max_splits: int) -> Launch:
    splits = 1
    while 2 * splits <= max_splits and strips * splits < ENOUGH_BLOCKS and inputs % (2 * splits * 128) == 0:
        splits *= 2
    share = inputs // splits
    depth = max(
        size
        for size in (64, 128, 256)
        if share % size == 0 and (size == 64 or 2 * size * stage_rows <= STAGE_BYTES * 1.5)
    )
    room = min(max(IN_FLIGHT_BYTES // (strips * splits), BLOCK_BYTES[0]), BLOCK_BYTES[1])
    return Launch(splits, depth, min(share // depth, max(2, room // (2 * depth * stage_rows))))


def multiply(
    x: jax.Array, weights: jax.Array, chosen: jax.Array | None, dtype: Any, gated: bool, *, interpret: bool = False
) -> jax.Array:
    """For each of the `chosen` weights, or for the only one, the product with its share of `x`, [groups, rows, inputs]."""
    groups, halves = 1 if chosen is None else len(chosen), 1 + gated
    (rows, inputs), outputs = x.shape[1:], weights.shape[1] // halves
    width = pl.cdiv(rows, 8) * 8
    if rows > 8 or interpret:  # on the card, a copy fills up a single tile with zeros, and cuts it short again
        x = jnp.pad(x, ((0, 0), (0, width - rows), (0, 0)))
    strips = pl.cdiv(outputs, STRIP)
    launch = _launch(
        groups * strips, inputs, halves * STRIP + width, 1 if interpret else min(MAX_SPLITS, 256 // (halves * width))
    )
    splits, depth, stages = dataclasses.astuple(launch)
    steps = inputs // splits // depth
    ahead = min(steps - stages, L2_BYTES // (groups * strips * splits * halves * STRIP * depth * 2))

    def kernel(x_ref: Any, weights: Any, chosen: Any, result: Any, *scratch: Any) -> None:
        weight_smem, x_smem, part_smem, result_smem, ready, parts_ready = scratch
        group, strip = lax.axis_index("group"), lax.axis_index("strip")
        split = lax.axis_index("split") if splits > 1 else 0
        first_output = pl.multiple_of(jnp.minimum(strip * STRIP, outputs - STRIP), 32)  # the last strip may overlap
        tokens = pl.ds(pl.multiple_of(0 * strip, 8), width)

        def columns(step: Any) -> Any:
            return pl.ds((split * steps + step) * depth, depth)

        def fetch_weights(step: Any, stage: Any) -> None:
            for half in range(halves):
                source = weights.at[index, pl.ds(half * outputs + first_output, STRIP), columns(step)]
                plgpu.copy_gmem_to_smem(source, weight_smem.at[stage, half], ready.at[stage])

        def fetch_x(step: Any, stage: Any) -> None:
            source = x_ref.at[lax.div(group, groups // len(x)), tokens, columns(step)]
            plgpu.copy_gmem_to_smem(source, x_smem.at[stage], ready.at[stage])

        hopper.start_next_kernel(interpret)
        index = 0
        if chosen:
            hopper.await_earlier_kernels(interpret)
            index = chosen[0][group]
        pl.loop(0, stages)(lambda stage: fetch_weights(stage, stage))
        if ahead and not chosen:

            @pl.loop(stages, stages + ahead)
            def _(step):
                for half in range(halves):
                    plgpu.async_prefetch(weights.at[index, pl.ds(half * outputs + first_output, STRIP), columns(step)])

        hopper.await_earlier_kernels(interpret)
        pl.loop(0, stages)(lambda stage: fetch_x(stage, stage))

        def accumulate(*totals: Any) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(ready.at[stage])
                for half, total in enumerate(totals):
                    plgpu.wgmma(total, weight_smem.at[stage, half], x_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < steps)
                def _() -> None:
                    fetch_weights(step + stages, stage)
                    fetch_x(step + stages, stage)

            return [total[...] for total in totals]

        parts = pl.run_scoped(accumulate, *[plgpu.ACC((STRIP, width), jnp.float32)] * halves)

        def send() -> None:
            for half, part in enumerate(parts):
                target = part_smem.at[split - 1, half]
                plgpu.async_store_smem(
                    part, target, parts_ready, cluster_idx=0 * split, cluster_dim="split", optimized=False
                )

        def finish() -> None:
            sums = parts
            if splits > 1:
                plgpu.barrier_wait(parts_ready)
            for other in range(splits - 1):
                sums = [
                    total + plgpu.load(part_smem.at[other, half], layout=plgpu.Layout.WGMMA, optimized=False)
                    for half, total in enumerate(sums)
                ]
            value = sums[0] / (1 + jnp.exp(-sums[0])) * sums[1] if gated else sums[0]
            result_smem.transpose((1, 0))[...] = plgpu.layout_cast(value.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(result_smem, result.at[group, tokens, pl.ds(first_output, STRIP)])
            plgpu.wait_smem_to_gmem(0)

        if splits > 1:
            lax.cond(split == 0, finish, send)
        else:
            finish()

    result = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((groups, x.shape[1], outputs), dtype),
        scratch_types=[
            hopper.swizzled((stages, halves, STRIP, depth), weights.dtype),
            hopper.swizzled((stages, width, depth), weights.dtype),
            hopper.swizzled((splits - 1, halves, STRIP, width) if splits > 1 else (8, 8), jnp.float32, 32),
            hopper.swizzled((width, STRIP), dtype, 32 * jnp.dtype(dtype).itemsize),
            plgpu.Barrier(num_arrivals=halves + 1, num_barriers=stages),
            plgpu.Barrier(num_arrivals=max(1, (splits - 1) * halves)),
        ],
        grid=(groups, strips),
        grid_names=("group", "strip"),
        **({"cluster": (splits,), "cluster_names": ("split",)} if splits > 1 else {}),
        kernel_name="projection",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(x, weights, [] if chosen is None else [chosen])
    return result[:, :rows]
