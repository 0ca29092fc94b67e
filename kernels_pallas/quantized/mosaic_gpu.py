"""Products of a few rows with a quantised matrix for Hopper GPUs, in Mosaic GPU.

A thread block streams the codes of a strip of outputs, widens them in registers and gives them to wgmma as its left
operand. It scales each group's sum and not each weight, which would take longer than reading the codes:

    x @ weight = sum over groups of  scale * (x @ codes) - (scale * zero + minimum) * (sum of x)
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.quantized.weight import BITS, Quantized, decode, lowest_code

STRIP = hopper.WGMMA_ROWS
MAX_SPLITS, STAGES = 8, 3
SUM_COLUMNS = 64  # of the accumulators in use at once, which bounds their registers
VIEWS = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8, "int4": jnp.int4, "fp4": jnp.int4}


class Launch(NamedTuple):
    depth: int  # inputs in a step of a block's loop
    splits: int  # blocks that share out the inputs. XLA adds their results up


def plan_launch(strips: int, inputs: int) -> Launch:
    """A multiprocessor needs several blocks, so that some widen while others wait."""
    depth = 256 if inputs % 256 == 0 else 128
    fitting = [splits for splits in range(1, MAX_SPLITS + 1) if inputs // depth % splits == 0]
    return Launch(depth, next((each for each in fitting if strips * each >= 2 * hopper.multiprocessors()), fitting[-1]))


def multiply(
    x: Float[Array, "shares rows inputs"],
    weights: Quantized,
    chosen: Int[Array, " jobs"],
    dtype: Any,
    *,
    interpret: bool,
) -> Float[Array, "jobs rows outputs"]:
    """Multiplies each chosen expert by its share of `x`. One past the last is skipped, and its result is junk."""
    (experts, outputs, inputs), rows, jobs = weights.shape, x.shape[1], len(chosen)
    depth, splits = plan_launch(jobs * outputs // STRIP, inputs)
    steps, width = inputs // splits // depth, pl.cdiv(rows, 8) * 8
    stages, run = min(STAGES, steps), math.gcd(depth, weights.scheme.group)  # inputs that have one sum
    step_bytes, has_offsets = depth * BITS[weights.kind] // 8, weights.zeros is not None or bool(weights.minima)
    at_once = max(1, SUM_COLUMNS // (width * (1 + has_offsets)))
    factors, structure = jax.tree.flatten((weights.scales, weights.zeros, weights.minima))
    groups = [inputs // factor.shape[1] for factor in factors]
    # A copy moves at least 128 bytes, which one row of a strip's 8-bit factors does not fill.
    is_short = [each.dtype.itemsize == 1 and group >= depth for each, group in zip(factors, groups, strict=True)]
    factors = [each.astype(jnp.bfloat16) if short else each for each, short in zip(factors, is_short, strict=True)]

    def kernel(x_ref: Any, codes: Any, factor_refs: Any, chosen: Any, result: Any, *scratch: Any) -> None:
        (byte_smem, code_smem), x_smem, factor_smems, ones_smem, result_smem, ready = scratch
        job, split = lax.axis_index("job"), lax.axis_index("split")
        strip, tokens = pl.ds(lax.axis_index("strip") * STRIP, STRIP), hopper.padded_rows(width, job)
        expert, share = chosen[job], lax.div(job, jobs // len(x))

        def fetch(step: Any, stage: Any) -> None:
            place, copy = split * steps + step, functools.partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            copy(codes.at[expert, strip, pl.ds(place * step_bytes, step_bytes)], byte_smem.at[stage])
            copy(x_ref.at[share, tokens, pl.ds(place * depth, depth)], x_smem.at[stage])
            for ref, smem, group in zip(factor_refs, factor_smems, groups, strict=True):
                count = pl.cdiv(depth, group)
                copy(ref.at[expert, pl.ds(lax.div(place * depth, group), count), strip], smem.at[stage])

        def scaled(stage: Any, start: int, of_codes: jax.Array, of_ones: jax.Array | None = None) -> jax.Array:
            vectors = [
                _load_vector(smem.at[stage, start // group]) for smem, group in zip(factor_smems, groups, strict=True)
            ]
            scales, zero, minima = jax.tree.unflatten(structure, vectors)
            scale = functools.reduce(operator.mul, scales)
            total = of_codes * _across(scale, width)
            if of_ones is None:
                return total
            offset = (
                scale * lowest_code(weights.kind) + functools.reduce(operator.mul, minima) if minima else scale * zero
            )
            return total - of_ones * _across(offset, width)

        def take_step(step: jax.Array, total: jax.Array) -> jax.Array:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            tile = (
                _interpreted_tile(byte_smem.at[stage], weights.kind)
                if interpret
                else _tile(code_smem.at[stage], weights.kind)
            )
            for first in range(0, depth, at_once * run):
                starts = range(first, min(depth, first + at_once * run), run)
                lefts = [[tile[:, start : start + run], *[ones_smem] * has_offsets] for start in starts]
                sums = _products(lefts, [x_smem.at[stage, :, pl.ds(start, run)] for start in starts], interpret)
                total += functools.reduce(
                    operator.add, (scaled(stage, at, *each) for at, each in zip(starts, sums, strict=True))
                )
            plgpu.commit_smem()  # orders the reads above before the copy that refills the stage
            pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
            return total

        @pl.when(expert < experts)
        def _() -> None:
            pl.loop(0, stages)(lambda stage: fetch(stage, stage))
            if has_offsets:
                ones_smem[...] = plgpu.layout_cast(jnp.ones(ones_smem.shape, x.dtype), plgpu.Layout.WGMMA)
                plgpu.commit_smem()
            zeros = plgpu.layout_cast(jnp.zeros((STRIP, width), jnp.float32), plgpu.Layout.WGMMA)
            hopper.store_transposed(result_smem, lax.fori_loop(0, steps, take_step, zeros))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(result_smem, result.at[split, job, tokens, strip])
            plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    x, stored = hopper.pad_rows(x, interpret), dtype if splits == 1 else jnp.float32
    row_bytes = min(128, step_bytes)
    parts = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((splits, jobs, x.shape[1], outputs), stored),
        scratch_types=[
            plgpu.RefUnion(  # the same bytes, which XLA could not show as codes of 4 bits without a copy
                hopper.swizzled((stages, STRIP, step_bytes), weights.codes.dtype, row_bytes),
                hopper.swizzled((stages, STRIP, depth), VIEWS[weights.kind], row_bytes),
            ),
            hopper.tiled_by(run, (stages, width, depth), x.dtype),
            [
                plgpu.SMEM((stages, pl.cdiv(depth, group), STRIP), each.dtype)
                for each, group in zip(factors, groups, strict=True)
            ],
            hopper.tiled_by(run, (STRIP if has_offsets else 8, run), x.dtype),
            hopper.swizzled((width, STRIP), stored),
            plgpu.Barrier(num_arrivals=2 + len(factors), num_barriers=stages),
        ],
        grid=(jobs, outputs // STRIP, splits),
        grid_names=("job", "strip", "split"),
        kernel_name="quantized_matmul",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(x, weights.codes, factors, chosen)
    return parts[:, :, :rows].sum(axis=0).astype(dtype)


def _tile(smem: Any, kind: str) -> jax.Array:
    """The codes' values, which bfloat16 holds exactly."""
    tile = hopper.load_widened(smem, jnp.bfloat16)
    return fp4_from_int4(tile) if kind == "fp4" else tile


def fp4_from_int4(signed: jax.Array) -> jax.Array:
    """Hopper converts only the latter. FP4's magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 lie on three lines."""
    index = jnp.where(signed < 0, signed + 8, signed)
    magnitude = jnp.maximum(jnp.maximum(index * 0.5, index - 2), 2 * index - 8)
    return jnp.where(signed < 0, -magnitude, magnitude)


def _interpreted_tile(bytes_smem: Any, kind: str) -> jax.Array:
    """The interpreter does not show one view's bytes in another."""
    return jnp.stack(decode(bytes_smem[...], kind), axis=-1).reshape(STRIP, -1)


def _products(lefts: list[list[Any]], rows: list[Any], interpret: bool) -> list[list[jax.Array]]:
    """Each of `lefts[i]` times `rows[i]` transposed, all in flight at once."""
    if interpret:  # JAX 0.11's interpreter has no left operand in registers
        pairs = zip(lefts, rows, strict=True)
        return [[left[...].astype(jnp.float32) @ x[...].astype(jnp.float32).T for left in each] for each, x in pairs]

    def run(sums: list[list[Any]]) -> list[list[jax.Array]]:
        for each, x, totals in zip(lefts, rows, sums, strict=True):
            for left, total in zip(each, totals, strict=True):
                plgpu.wgmma(total, left, x.transpose((1, 0)))
        return [[total[...] for total in totals] for totals in sums]

    return pl.run_scoped(run, [[plgpu.ACC((STRIP, rows[0].shape[0]), jnp.float32) for _ in each] for each in lefts])


def _load_vector(smem: Any) -> jax.Array:
    vector = plgpu.load(smem, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    if vector.dtype == jnp.float8_e4m3fn:
        return decode(lax.bitcast_convert_type(vector, jnp.int8), "fp8")[0]
    return vector.astype(jnp.float32)


def _across(vector: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, (STRIP, width), [0])
