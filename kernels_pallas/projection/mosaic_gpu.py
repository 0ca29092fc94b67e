"""The projection for Hopper GPUs, in Mosaic GPU.

A thread block streams a strip of a matrix's rows as wgmma's left operand, so the tokens are the narrow side and need
padding only to 8. Where that leaves too few blocks, a cluster shares out the inputs and its first block sums up.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection.inputs import AddNorm
from kernels_pallas.projection.launch import STRIP, Launch, is_vector, plan_launches, stagger
from kernels_pallas.projection.mosaic_gpu_prefetch import in_pieces, prefetch
from kernels_pallas.projection.mosaic_gpu_quantized import QuantizedReader
from kernels_pallas.projection.mosaic_gpu_tokens import Source
from kernels_pallas.projection.mosaic_gpu_vector import VectorReader
from kernels_pallas.projection.mosaic_gpu_wide import WideReader
from kernels_pallas.quantized.weight import Weight, is_quantized


class Refs(NamedTuple):
    """What the blocks of all the matrices share."""

    x: Any  # [shares, rows, inputs]
    chosen: Any  # [groups]
    shared: Any
    bias: Any  # [1, outputs]
    upcoming: Any
    of_norm: Any  # its update and its weight
    result: Any  # [groups, rows, outputs]
    total: Any = None  # the updated `x`


@dataclasses.dataclass(frozen=True)
class Matrix:
    """One of those whose outputs lie side by side."""

    reader: WideReader | QuantizedReader
    launch: Launch
    experts: int
    inputs: int
    outputs: int  # of the result, so half of a gated matrix's own
    first_output: int
    all_outputs: int

    @property
    def alignment(self) -> int:
        """Of every strip's first output, and of the result's rows. The last strip may overlap the one before."""
        return math.gcd(self.launch.height, self.outputs, self.first_output, self.all_outputs, hopper.WGMMA_ROWS)

    @property
    def strips(self) -> int:
        return pl.cdiv(self.outputs, self.launch.height)


def multiply(
    x: jax.Array,
    weights: Sequence[Weight],
    dtype: Any,
    gate: str | None,
    *,
    bias: jax.Array | None = None,
    chosen: jax.Array | None = None,
    shared: Weight | None = None,
    norm: AddNorm | None = None,
    upcoming: jax.Array | None = None,
    interpret: bool = False,
) -> list[jax.Array]:
    """Multiplies each `chosen` expert, or the only one, by its share of `x`, which is [shares, rows, inputs].

    An expert past the last is skipped, and its result is junk. With a `norm`, the updated `x` is a second result.
    `gate` names the activation of a gated matrix. A `shared` wide matrix, `[1, outputs, inputs]`, is one more group.
    A wide matrix with fewer inputs than `x` has takes the first ones.
    """
    upcoming = in_pieces(upcoming)
    groups, halves, rows = len(x if chosen is None else chosen) + (shared is not None), 1 + bool(gate), x.shape[1]
    width, sizes = pl.cdiv(rows, 8) * 8, [weight.shape[1] // halves for weight in weights]
    # The interpreter cannot store to a peer.
    launches = plan_launches(groups, weights, halves, rows, bool(norm), clusters=not interpret)
    matrices = [
        Matrix(
            _reader(weight, rows)(weight, launch, halves, width, interpret),
            launch,
            len(weight),
            weight.shape[2],
            size,
            first,
            sum(sizes),
        )
        for weight, launch, size, first in zip(
            weights, launches, sizes, itertools.accumulate(sizes, initial=0), strict=False
        )
    ]
    splits, strips = launches[0].splits, sum(matrix.strips for matrix in matrices)

    def kernel(operands: Sequence[Any], *others: Any) -> None:
        refs, strip, first = Refs(*others), lax.axis_index("strip"), 0
        # The last start first: they are the small wide ones, whose blocks have the most to read.
        for matrix, operand in reversed(list(zip(matrices, operands, strict=True))):
            options = {"norm": norm, "gate": gate, "width": width, "interpret": interpret}
            run = functools.partial(_run_strip, matrix, operand, strip - first, refs, **options)
            is_own = len(matrices) == 1 or (first <= strip) & (strip < first + matrix.strips)
            if chosen is not None:
                is_own &= _expert(refs) < matrix.experts
            scratch = _scratch_types(matrix, x, dtype, norm, bias, halves, width)
            pl.when(is_own)(functools.partial(pl.run_scoped, run, **scratch))
            first += matrix.strips
        if upcoming is not None:
            block = strip if groups == 1 else lax.axis_index("group") * strips + strip
            prefetch(refs.upcoming, block * splits + _split(splits), groups * strips * splits)
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    x = hopper.pad_rows(x, interpret)
    result_type = jax.ShapeDtypeStruct((groups, x.shape[1], sum(sizes)), dtype)
    # A result tile with no swizzle can be stored only under inferred layouts.
    infer_layouts = not any(map(is_quantized, weights))
    results = plgpu.kernel(
        kernel,
        out_type=[result_type, jax.ShapeDtypeStruct(x.shape, x.dtype)] if norm else [result_type],
        grid=(groups, strips),
        grid_names=("group", "strip"),
        **({"cluster": (splits,), "cluster_names": ("split",)} if splits > 1 else {}),
        kernel_name="projection",
        **hopper.options(
            interpret, infer_layouts=infer_layouts, approx_math=True, reduction_scratch_bytes=2048 if norm else 0
        ),
    )(
        [matrix.reader.operand for matrix in matrices],
        x,
        chosen,
        shared,
        None if bias is None else jnp.pad(bias, (0, 3 * STRIP * interpret))[None],
        upcoming,
        norm and (hopper.pad_rows(norm.update.reshape(1, rows, -1), interpret), norm.weight),
    )
    return [result[:, :rows] for result in results]


def _reader(weight: Weight, rows: int) -> type[WideReader] | type[QuantizedReader]:
    if not is_quantized(weight):
        return WideReader
    return VectorReader if is_vector(rows, weight.shape[2]) else QuantizedReader


def _expert(refs: Refs) -> Any:
    """The shared matrix's group repeats the one before, and does not use it."""
    return 0 if refs.chosen is None else refs.chosen[jnp.minimum(lax.axis_index("group"), len(refs.chosen) - 1)]


def _split(splits: int) -> Any:
    return lax.axis_index("split") if splits > 1 else 0


def _scratch_types(
    matrix: Matrix, x: jax.Array, dtype: Any, norm: AddNorm | None, bias: jax.Array | None, halves: int, width: int
) -> dict[str, Any]:
    (_, splits, _, stages, _), padded, sums = matrix.launch, matrix.launch.padded, halves + bool(norm)
    return {
        "weight_smems": matrix.reader.scratch_types(),
        "token_scratch": matrix.reader.tokens.scratch_types(x, norm, matrix.launch, width, matrix.reader.run),
        "part_smem": hopper.swizzled((splits - 1, sums, padded, width) if splits > 1 else (8, 8), jnp.float32, 32),
        "result_smem": hopper.tiled_by(matrix.alignment, (width, padded), dtype),
        "bias_scratch": None if bias is None else (plgpu.SMEM((padded,), bias.dtype), plgpu.Barrier()),
        "weight_ready": plgpu.Barrier(num_arrivals=halves * matrix.reader.copies, num_barriers=stages),
        "parts_ready": plgpu.Barrier(num_arrivals=max(1, (splits - 1) * sums)),
    }


def _run_strip(
    matrix: Matrix,
    operand: Any,
    strip: jax.Array,
    refs: Refs,
    *,
    norm: AddNorm | None,
    gate: str | None,
    width: int,
    interpret: bool,
    weight_smems: Any,
    token_scratch: Any,
    part_smem: Any,
    result_smem: Any,
    bias_scratch: Any,
    weight_ready: Any,
    parts_ready: Any,
) -> None:
    (height, splits, depth, stages, staggered), padded = matrix.launch, matrix.launch.padded
    group, split, steps = lax.axis_index("group"), _split(splits), matrix.inputs // splits // depth
    first_row = pl.multiple_of(jnp.minimum(strip * height, matrix.outputs - height), matrix.alignment)
    expert = _expert(refs)
    share, inputs = lax.div(group, len(refs.result) // len(refs.x)), pl.ds(split * steps * depth, steps * depth)
    source = Source(refs.x, share, hopper.padded_rows(width, strip), inputs, norm, norm and (*refs.of_norm, refs.total))
    tokens = matrix.reader.tokens(source, *token_scratch)

    def place(step: jax.Array) -> jax.Array:
        return stagger(step, steps, strip, matrix.strips) if staggered else step

    def columns(step: jax.Array) -> Any:
        return pl.ds((split * steps + place(step)) * depth, depth)

    def fetch(step: Any, stage: Any) -> None:
        for half in range(1 + bool(gate)):  # first, since they come from further away
            rows, block = pl.ds(half * matrix.outputs + first_row, height), split * steps + place(step)
            target = weight_smems, stage, half, weight_ready.at[stage]
            own = functools.partial(matrix.reader.fetch, operand, (expert, rows, block), *target)
            shared = functools.partial(matrix.reader.fetch, refs.shared, (0, rows, block), *target)
            own() if refs.shared is None else lax.cond(group < len(refs.chosen), own, shared)
        tokens.fetch(columns(step), stage)

    def over_steps(add_products: Any, sums: Any) -> tuple[Any, Any]:
        def take_step(step: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            (sums, squares), stage = carry, lax.rem(step, stages)
            stores = matrix.first_output == 0 and lax.rem(place(step), matrix.strips) == strip
            x, squares = tokens.take(columns(step), stage, squares, stores)
            plgpu.barrier_wait(weight_ready.at[stage])
            sums = add_products(sums, stage, x)
            pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
            return sums, squares

        return lax.fori_loop(0, steps, take_step, (sums, tokens.start(matrix.first_output == 0 and strip == 0)))

    def finish(sums: list[jax.Array]) -> None:
        if norm:  # the last sum is that of the squares
            sums = [each * lax.rsqrt(sums[-1] / matrix.inputs + norm.eps) for each in sums[:-1]]
        value = hopper.activate(sums[0], gate) * sums[1] if gate else sums[0]
        if bias_scratch:
            plgpu.barrier_wait(bias_scratch[1])
            bias = plgpu.load(bias_scratch[0], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            value += lax.broadcast_in_dim(bias.astype(jnp.float32), value.shape, [0])
        hopper.store_transposed(result_smem, value)
        plgpu.commit_smem()
        outputs = pl.ds(pl.multiple_of(matrix.first_output + first_row, matrix.alignment), height)
        run = width if height == padded else 8  # of tokens: a copy's tiles must be adjacent
        for first in range(0, width, run):
            target = refs.result.at[group, hopper.padded_rows(run, strip, first), outputs]
            plgpu.copy_smem_to_gmem(result_smem.at[first : first + run, :height], target)

    pl.loop(0, stages)(lambda stage: fetch(stage, stage))
    if bias_scratch:  # the copy fills what lies past the last output with zeros
        own = refs.bias.at[0, pl.ds(matrix.first_output + first_row, padded)]
        pl.when(split == 0)(lambda: plgpu.copy_gmem_to_smem(own, *bias_scratch))
    parts, squares = matrix.reader.products(weight_smems, over_steps)
    parts += [tokens.sum_squares(squares, (padded, width))] if norm else []
    if splits > 1:
        lax.cond(
            split == 0,
            lambda: finish(_collect(parts, part_smem, parts_ready)),
            lambda: _send(parts, part_smem, parts_ready, split),
        )
    else:
        finish(parts)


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
