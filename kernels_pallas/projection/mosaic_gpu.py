"""The projection for Hopper GPUs, in Mosaic GPU.

A thread block streams 64 rows of the weight as wgmma's left operand, so the tokens are the narrow side and need padding
only to 8. Where that leaves too few blocks, a cluster of them shares out the inputs and its first block sums up.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection import mosaic_gpu_norm as fused

STRIP = 64  # outputs in a thread block: wgmma's fixed height
MAX_SPLITS = 8  # the largest cluster
IN_FLIGHT_BYTES = 12 * 2**20  # over the card
BLOCK_BYTES = (48 * 2**10, 104 * 2**10)  # the least and the most in flight for a block
STAGE_BYTES = 36 * 2**10


@dataclasses.dataclass(frozen=True)
class Launch:
    splits: int  # blocks in a cluster
    depth: int  # inputs in a step of a block's loop
    stages: int  # steps in flight


def _launch(strips: int, inputs: int, halves: int, width: int, clusters: bool) -> Launch:
    enough_blocks = 120 if strips * halves * STRIP * inputs > 2**23 else 60  # a small weight would not repay the sum
    max_splits = min(MAX_SPLITS, 256 // (halves * width)) if clusters else 1  # the parts must fit in shared memory
    splits = 1
    while 2 * splits <= max_splits and strips * splits < enough_blocks and inputs % (2 * splits * 128) == 0:
        splits *= 2
    share, column_bytes = inputs // splits, 2 * (halves * STRIP + width)
    depth = max((size for size in (128, 256) if share % size == 0 and size * column_bytes <= STAGE_BYTES), default=64)
    room = min(max(IN_FLIGHT_BYTES // (strips * splits), BLOCK_BYTES[0]), BLOCK_BYTES[1])
    return Launch(splits, depth, min(share // depth, max(2, room // (depth * column_bytes))))


def multiply(
    x: jax.Array,
    weights: jax.Array,
    chosen: jax.Array | None,
    dtype: Any,
    gated: bool,
    *,
    norm: tuple[jax.Array, jax.Array, fused.NormSettings] | None = None,
    interpret: bool = False,
) -> list[jax.Array]:
    """Multiplies each `chosen` weight, or the only one, by its share of `x`, which is [shares, rows, inputs].

    `norm` is an update of `x` and the weight of a norm, to apply first. The updated `x` is then a second result.
    """
    groups, halves = 1 if chosen is None else len(chosen), 1 + gated
    (rows, inputs), outputs = x.shape[1:], weights.shape[1] // halves
    width = pl.cdiv(rows, 8) * 8
    x = hopper.pad_rows(x, interpret)
    strips = pl.cdiv(outputs, STRIP)
    launch = _launch(groups * strips, inputs, halves, width, clusters=not interpret)  # it cannot store to a peer
    splits, depth, stages = dataclasses.astuple(launch)
    steps = inputs // splits // depth

    sums_each = halves + bool(norm)  # the last is that of the squares

    def kernel(x_ref: Any, weights: Any, chosen: Any, norm_inputs: Any, result: Any, *others: Any) -> None:
        *norm_others, weight_smem, x_smem, part_smem, result_smem, x_ready, ready, parts_ready = others
        norm_refs = fused.NormRefs(*norm_inputs, *norm_others) if norm else None
        group, strip = lax.axis_index("group"), lax.axis_index("strip")
        split = lax.axis_index("split") if splits > 1 else 0
        first_output = pl.multiple_of(jnp.minimum(strip * STRIP, outputs - STRIP), 32)  # the last strip may overlap
        tokens = hopper.padded_rows(width, strip)
        index, x_index = chosen[0][group] if chosen else 0, lax.div(group, groups // len(x))

        def columns_of(step: Any) -> Any:
            return pl.ds((split * steps + step) * depth, depth)

        def fetch(step: Any, stage: Any) -> None:
            columns = columns_of(step)
            plgpu.copy_gmem_to_smem(x_ref.at[x_index, tokens, columns], x_smem.at[stage], x_ready.at[stage])
            if norm_refs:
                fused.fetch(norm_refs, tokens, columns, stage, x_ready.at[stage])
            for half in range(halves):
                source = weights.at[index, pl.ds(half * outputs + first_output, STRIP), columns]
                plgpu.copy_gmem_to_smem(source, weight_smem.at[stage, half], ready.at[stage])

        pl.loop(0, stages)(lambda stage: fetch(stage, stage))

        def accumulate(*totals: Any) -> list[jax.Array]:
            def take_step(step: jax.Array, squares: Any) -> Any:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(x_ready.at[stage])
                if norm and norm_refs:
                    place, stores = (tokens, columns_of(step)), lax.rem(step, strips) == strip
                    squares += fused.add_and_scale(norm_refs, norm[2], x_smem.at[stage], stage, place, stores)
                plgpu.barrier_wait(ready.at[stage])
                for half, total in enumerate(totals):
                    plgpu.wgmma(total, weight_smem.at[stage, half], x_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
                return squares

            none = plgpu.layout_cast(jnp.zeros((depth, width), jnp.float32), plgpu.Layout.WGMMA) if norm else None
            squares = lax.fori_loop(0, steps, take_step, none)
            parts = [total[...] for total in totals]
            if norm:
                parts.append(
                    plgpu.layout_cast(
                        lax.broadcast_in_dim(squares.sum(axis=0), (STRIP, width), [1]), plgpu.Layout.WGMMA
                    )
                )
            return parts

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
            if norm:
                sums = [total * lax.rsqrt(sums[-1] / inputs + norm[2].eps) for total in sums[:-1]]
            value = sums[0] / (1 + jnp.exp(-sums[0])) * sums[1] if gated else sums[0]
            result_smem.transpose((1, 0))[...] = plgpu.layout_cast(value.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(result_smem, result.at[group, tokens, pl.ds(first_output, STRIP)])

        if splits > 1:
            lax.cond(split == 0, finish, send)
        else:
            finish()
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    result_type = jax.ShapeDtypeStruct((groups, x.shape[1], outputs), dtype)
    results = plgpu.kernel(
        kernel,
        out_type=[result_type, jax.ShapeDtypeStruct(x.shape, x.dtype)] if norm else [result_type],
        scratch_types=[
            *(fused.scratch_types(stages, width, depth, x.dtype, norm[1].dtype) if norm else []),
            hopper.swizzled((stages, halves, STRIP, depth), weights.dtype),
            hopper.swizzled((stages, width, depth), weights.dtype),
            hopper.swizzled((splits - 1, sums_each, STRIP, width) if splits > 1 else (8, 8), jnp.float32, 32),
            hopper.swizzled((width, STRIP), dtype, 32 * jnp.dtype(dtype).itemsize),
            plgpu.Barrier(num_arrivals=1 + fused.COPIES * bool(norm), num_barriers=stages),
            plgpu.Barrier(num_arrivals=halves, num_barriers=stages),
            plgpu.Barrier(num_arrivals=max(1, (splits - 1) * sums_each)),
        ],
        grid=(groups, strips),
        grid_names=("group", "strip"),
        **({"cluster": (splits,), "cluster_names": ("split",)} if splits > 1 else {}),
        kernel_name="projection",
        **hopper.options(interpret, reduction_scratch_bytes=2048 if norm else 0),
    )(x, weights, [] if chosen is None else [chosen], [hopper.pad_rows(norm[0], interpret), norm[1]] if norm else [])
    return [result[:, :rows] for result in results]
