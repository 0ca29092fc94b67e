"""The projection for Hopper GPUs, in Mosaic GPU.

A thread block streams a strip of the weight's rows as wgmma's left operand, so the tokens are the narrow side and need
padding only to 8. Where that leaves too few blocks, a cluster shares out the inputs and its first block sums up.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection import mosaic_gpu_norm
from kernels_pallas.projection.inputs import AddNorm
from kernels_pallas.projection.launch import STRIP, plan_launch, stagger

AHEAD_BYTES = 5 * 2**20  # what the memory delivers between one kernel's last load and the next one's first
PIECE = (16, 256)  # of the upcoming weight, in one prefetch


def multiply(
    x: jax.Array,
    weights: jax.Array,
    dtype: Any,
    gated: bool,
    *,
    chosen: jax.Array | None = None,
    norm: AddNorm | None = None,
    upcoming: jax.Array | None = None,
    interpret: bool = False,
) -> list[jax.Array]:
    """Multiplies each `chosen` weight, or the only one, by its share of `x`, which is [shares, rows, inputs].

    With a `norm`, the updated `x` is a second result.
    """
    groups, halves = 1 if chosen is None else len(chosen), 1 + gated
    (rows, inputs), outputs = x.shape[1:], weights.shape[1] // halves
    width = pl.cdiv(rows, 8) * 8
    # The interpreter cannot store to a peer.
    launch = plan_launch(groups, outputs, inputs, halves, width, clusters=not interpret)
    height, splits, depth, stages = launch.height, launch.splits, launch.depth, launch.stages
    strips, padded = pl.cdiv(outputs, height), pl.cdiv(height, STRIP) * STRIP
    alignment = math.gcd(height, outputs, STRIP)  # of every strip's first output; the last strip may overlap
    # wgmma's spare rows run on into the next tile. Their sums are dropped, but the interpreter would see a race.
    pitch = padded if interpret else height
    steps, num_sums = inputs // splits // depth, halves + bool(norm)

    def kernel(x_ref: Any, weights: Any, chosen: Any, upcoming: Any, of_norm: Any, result: Any, *others: Any) -> None:
        *norm_refs, weight_smem, x_smem, part_smem, result_smem, weight_ready, x_ready, parts_ready = others
        fused = norm and mosaic_gpu_norm.Norm(norm.factor, norm.eps, norm.offset, *of_norm, *norm_refs)
        group, strip = lax.axis_index("group"), lax.axis_index("strip")
        split = lax.axis_index("split") if splits > 1 else 0
        first_output = pl.multiple_of(jnp.minimum(strip * height, outputs - height), alignment)
        tokens = hopper.padded_rows(width, strip)
        index, x_index = 0 if chosen is None else chosen[group], lax.div(group, groups // len(x))

        def place(step: jax.Array) -> jax.Array:
            return stagger(step, steps, strip, strips) if launch.staggered else step

        def columns(step: jax.Array) -> Any:
            return pl.ds((split * steps + place(step)) * depth, depth)

        def tile(stage: Any, half: int, size: int) -> Any:
            return weight_smem.at[pl.ds(pl.multiple_of((stage * halves + half) * pitch, 8), size)]

        def fetch(step: Any, stage: Any) -> None:
            for half in range(halves):  # first, since they come from further away
                source = weights.at[index, pl.ds(half * outputs + first_output, height), columns(step)]
                plgpu.copy_gmem_to_smem(source, tile(stage, half, height), weight_ready.at[stage])
            plgpu.copy_gmem_to_smem(x_ref.at[x_index, tokens, columns(step)], x_smem.at[stage], x_ready.at[stage])
            if fused:
                fused.fetch(tokens, columns(step), stage, x_ready.at[stage])

        def accumulate(*totals: Any) -> list[jax.Array]:
            def take_step(step: jax.Array, squares: Any) -> Any:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(x_ready.at[stage])
                if fused:
                    stores = lax.rem(place(step), strips) == strip
                    squares += fused.add_and_scale(x_smem.at[stage], tokens, columns(step), stage, stores)
                plgpu.barrier_wait(weight_ready.at[stage])
                for half, total in enumerate(totals):
                    plgpu.wgmma(total, tile(stage, half, padded), x_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
                return squares

            squares = lax.fori_loop(0, steps, take_step, fused and fused.no_squares())
            return [total[...] for total in totals] + ([fused.sum_squares(squares, (padded, width))] if fused else [])

        def finish(sums: list[jax.Array]) -> None:
            sums = fused.divide(sums) if fused else sums
            value = sums[0] / (1 + jnp.exp(-sums[0])) * sums[1] if gated else sums[0]
            hopper.store_transposed(result_smem, value)
            plgpu.commit_smem()
            run = width if height == padded else 8  # of tokens: a copy's tiles must be adjacent
            for first in range(0, width, run):
                target = result.at[group, hopper.padded_rows(run, strip, first), pl.ds(first_output, height)]
                plgpu.copy_smem_to_gmem(result_smem.at[first : first + run, :height], target)

        pl.loop(0, stages)(lambda stage: fetch(stage, stage))
        parts = pl.run_scoped(accumulate, *[plgpu.ACC((padded, width), jnp.float32)] * halves)
        if splits > 1:
            lax.cond(
                split == 0,
                lambda: finish(_collect(parts, part_smem, parts_ready)),
                lambda: _send(parts, part_smem, parts_ready, split),
            )
        else:
            finish(parts)
        if upcoming is not None:
            _prefetch(upcoming, strip * splits + split, strips * splits)
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    x = hopper.pad_rows(x, interpret)
    result_type = jax.ShapeDtypeStruct((groups, x.shape[1], outputs), dtype)
    results = plgpu.kernel(
        kernel,
        out_type=[result_type, jax.ShapeDtypeStruct(x.shape, x.dtype)] if norm else [result_type],
        scratch_types=[
            *(mosaic_gpu_norm.scratch_types(stages, width, depth, x.dtype, norm.weight.dtype) if norm else []),
            hopper.swizzled(((stages * halves - 1) * pitch + padded, depth), weights.dtype),
            hopper.swizzled((stages, width, depth), weights.dtype),
            hopper.swizzled((splits - 1, num_sums, padded, width) if splits > 1 else (8, 8), jnp.float32, 32),
            hopper.tiled_by(alignment, (width, padded), dtype),
            plgpu.Barrier(num_arrivals=halves, num_barriers=stages),
            plgpu.Barrier(num_arrivals=1 + mosaic_gpu_norm.COPIES * bool(norm), num_barriers=stages),
            plgpu.Barrier(num_arrivals=max(1, (splits - 1) * num_sums)),
        ],
        grid=(groups, strips),
        grid_names=("group", "strip"),
        **({"cluster": (splits,), "cluster_names": ("split",)} if splits > 1 else {}),
        kernel_name="projection",
        # A result tile with no swizzle can be stored only under inferred layouts.
        **hopper.options(interpret, infer_layouts=True, approx_math=True, reduction_scratch_bytes=2048 if norm else 0),
    )(
        x,
        weights,
        chosen,
        _in_pieces(upcoming),
        norm and (hopper.pad_rows(norm.update.reshape(1, rows, inputs), interpret), norm.weight),
    )
    return [result[:, :rows] for result in results]


def _in_pieces(weight: jax.Array | None) -> jax.Array | None:
    """None for one too small or too odd to prefetch."""
    return None if weight is None or weight.size % math.prod(PIECE) else weight.reshape(-1, *PIECE)


def _prefetch(upcoming: Any, block: jax.Array, blocks: int) -> None:
    """Starts a block's share of the weight's first rows on their way to the L2 cache."""
    pieces = min(AHEAD_BYTES // (math.prod(PIECE) * upcoming.dtype.itemsize), upcoming.shape[0])

    @pl.loop(block, pieces, step=blocks)
    def _(piece: jax.Array) -> None:
        plgpu.async_prefetch(upcoming.at[piece])


def _send(parts: list[jax.Array], part_smem: Any, ready: Any, split: Any) -> None:
    """To the first block of the cluster."""
    for nth, part in enumerate(parts):
        target = part_smem.at[split - 1, nth]
        plgpu.async_store_smem(part, target, ready, cluster_idx=0 * split, cluster_dim="split", optimized=False)


def _collect(sums: list[jax.Array], part_smem: Any, ready: Any) -> list[jax.Array]:
    plgpu.barrier_wait(ready)
    for other in range(part_smem.shape[0]):
        sums = [
            total + plgpu.load(part_smem.at[other, nth], layout=plgpu.Layout.WGMMA, optimized=False)
            for nth, total in enumerate(sums)
        ]
    return sums
