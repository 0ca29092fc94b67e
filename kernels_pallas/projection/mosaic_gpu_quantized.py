"""How the projection's kernel reads a quantised matrix.

It widens the codes in registers and gives them to wgmma as its left operand. It scales each group's sum and not each
weight, which would take longer than reading the codes:

    x @ weight = sum over groups of  scale * (x @ codes) - (scale * zero + minimum) * (sum of x)
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection.launch import Launch
from kernels_pallas.projection.mosaic_gpu_fp4 import widen_fp4
from kernels_pallas.projection.mosaic_gpu_tokens import TokenTiles
from kernels_pallas.quantized.weight import BITS, INPUTS, Quantized, decode, lowest_code

SUM_COLUMNS = 64  # of the accumulators in use at once, which bounds their registers
VIEWS = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8, "int4": jnp.int4, "fp4": jnp.int4}


class QuantizedReader:
    """It has the methods of `WideReader`."""

    tokens: Any = TokenTiles

    def __init__(self, weight: Quantized, launch: Launch, halves: int, width: int, interpret: bool) -> None:
        self.kind, self.launch, self.halves, self.width, self.interpret = weight.kind, launch, halves, width, interpret
        self.run = math.gcd(launch.depth, weight.scheme.group)  # inputs that have one sum
        self.step_bytes = launch.depth * BITS[weight.kind] // 8
        self.is_swizzled = launch.depth % 128 == 0
        self.has_offsets = weight.zeros is not None or bool(weight.minima)
        factors, self.structure = jax.tree.flatten((weight.scales, weight.zeros, weight.minima))
        self.groups = [weight.shape[INPUTS] // factor.shape[1] for factor in factors]
        # A copy moves at least 128 bytes, which one row of a strip's 8-bit factors does not fill.
        factors = [
            factor.astype(jnp.bfloat16) if factor.dtype.itemsize == 1 and group >= launch.depth else factor
            for factor, group in zip(factors, self.groups, strict=True)
        ]
        self.operand, self.copies = (weight.codes, factors), 1 + len(factors)

    def scratch_types(self) -> Any:
        (codes, factors), (height, _, depth, stages, _) = self.operand, self.launch
        tiles, row_bytes = stages * self.halves, min(128, self.step_bytes)
        # Rows of other lengths have no swizzle. Mostly they start in different banks all the same.
        smem: Any = functools.partial(hopper.swizzled, row_bytes=row_bytes) if self.is_swizzled else plgpu.SMEM
        return [
            plgpu.RefUnion(  # the same bytes, which XLA could not show as codes of 4 bits without a copy
                smem((tiles, height, self.step_bytes), codes.dtype),
                smem((tiles, height, depth), VIEWS[self.kind]),
            ),
            [
                plgpu.SMEM((tiles, pl.cdiv(depth, group), height), factor.dtype)
                for factor, group in zip(factors, self.groups, strict=True)
            ],
            hopper.tiled_by(self.run, (height, self.run), jnp.bfloat16) if self.has_offsets else None,
        ]

    def fetch(self, operand: Any, source: tuple[Any, Any, Any], smems: Any, stage: Any, half: int, ready: Any) -> None:
        (codes, factors), (expert, rows, block), ((byte_smem, _), factor_smems, _) = operand, source, smems
        tile, depth = stage * self.halves + half, self.launch.depth
        columns = pl.ds(block * self.step_bytes, self.step_bytes)
        plgpu.copy_gmem_to_smem(codes.at[expert, rows, columns], byte_smem.at[tile], ready)
        for factor, smem, group in zip(factors, factor_smems, self.groups, strict=True):
            groups = pl.ds(lax.div(block * depth, group), pl.cdiv(depth, group))
            plgpu.copy_gmem_to_smem(factor.at[expert, groups, rows], smem.at[tile], ready)

    def products(self, smems: Any, over_steps: Callable[..., Any]) -> tuple[list[jax.Array], Any]:
        def add_products(sums: list[jax.Array], stage: Any, x_smem: Any) -> list[jax.Array]:
            sums = [self._add(total, smems, stage * self.halves + half, x_smem) for half, total in enumerate(sums)]
            plgpu.commit_smem()  # orders the reads above before the copy that refills the stage
            return sums

        if (ones := smems[2]) is not None:
            ones[...] = plgpu.layout_cast(jnp.ones(ones.shape, ones.dtype), plgpu.Layout.WGMMA)
            plgpu.commit_smem()
        zeros = plgpu.layout_cast(jnp.zeros((self.launch.height, self.width), jnp.float32), plgpu.Layout.WGMMA)
        return over_steps(add_products, [zeros] * self.halves)

    def _add(self, total: jax.Array, smems: Any, tile: Any, x_smem: Any) -> jax.Array:
        ((byte_smem, code_smem), factor_smems, ones), depth, run = smems, self.launch.depth, self.run
        values = self._interpreted(byte_smem.at[tile]) if self.interpret else self._widened(code_smem.at[tile])
        at_once = max(1, SUM_COLUMNS // (self.width * (1 + self.has_offsets)))
        for first in range(0, depth, at_once * run):
            starts = range(first, min(depth, first + at_once * run), run)
            lefts = [[values[:, start : start + run], *[ones] * self.has_offsets] for start in starts]
            sums = _products(lefts, [x_smem.at[:, pl.ds(start, run)] for start in starts], self.interpret)
            for start, of_group in zip(starts, sums, strict=True):
                total += self._scaled(self._factors(factor_smems, tile, start), *of_group)
        return total

    def _factors(self, smems: list[Any], tile: Any, start: int) -> list[jax.Array]:
        return [_load_vector(smem.at[tile, start // group]) for smem, group in zip(smems, self.groups, strict=True)]

    def _scaled(self, factors: list[jax.Array], of_codes: jax.Array, of_ones: jax.Array | None = None) -> jax.Array:
        scales, zero, minima = jax.tree.unflatten(self.structure, factors)
        scale = functools.reduce(operator.mul, scales)
        total = of_codes * lax.broadcast_in_dim(scale, of_codes.shape, [0])
        if of_ones is None:
            return total
        offset = scale * lowest_code(self.kind) + functools.reduce(operator.mul, minima) if minima else scale * zero
        return total - of_ones * lax.broadcast_in_dim(offset, of_ones.shape, [0])

    def _widened(self, smem: Any, layout: Any = plgpu.Layout.WGMMA) -> jax.Array:
        """The codes' values, which bfloat16 holds exactly. `layout` is that of `_load`."""
        codes = self._load(smem)
        return widen_fp4(codes, layout) if self.kind == "fp4" else hopper.widened(codes, jnp.bfloat16)

    def _load(self, smem: Any) -> jax.Array:
        return hopper.load_narrow(smem, optimized=self.is_swizzled)

    def _interpreted(self, byte_smem: Any) -> jax.Array:
        """The interpreter does not show one view's bytes in another."""
        return jnp.stack(decode(byte_smem[...], self.kind), axis=-1).reshape(self.launch.height, -1)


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

    accumulator = plgpu.ACC((len(lefts[0][0]), rows[0].shape[0]), jnp.float32)
    return pl.run_scoped(run, [[accumulator] * len(each) for each in lefts])


def _load_vector(smem: Any) -> jax.Array:
    vector = plgpu.load(smem, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    if vector.dtype == jnp.float8_e4m3fn:
        return decode(lax.bitcast_convert_type(vector, jnp.int8), "fp8")[0]
    return vector.astype(jnp.float32)
