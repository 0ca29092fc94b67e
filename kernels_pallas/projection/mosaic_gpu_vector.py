"""How the projection's kernel multiplies a quantised matrix by a single token.

That is bound by the instructions that widen the codes. wgmma would add half as many again, to swap codes between
threads and to wait. A warp's own `mma` takes both operands from registers, so the inputs may stay in the order in which
they load.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from kernels_pallas import hopper
from kernels_pallas.projection.mosaic_gpu_quantized import QuantizedReader
from kernels_pallas.projection.mosaic_gpu_tokens import OneToken
from kernels_pallas.quantized.weight import BITS

BY_OUTPUT = plgpu.Layout.WGMMA.reduce(1)
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"


class VectorReader(QuantizedReader):
    tokens = OneToken

    def scratch_types(self) -> Any:
        return [*super().scratch_types()[:2], None]

    def products(self, smems: Any, over_steps: Callable[..., Any]) -> tuple[list[jax.Array], Any]:
        def add_products(sums: list[jax.Array], stage: Any, x_smem: Any) -> list[jax.Array]:
            x = plgpu.load(x_smem, layout=self._layout.reduce(0), optimized=False)
            sums = [self._add(total, smems, stage * self.halves + half, x) for half, total in enumerate(sums)]
            plgpu.commit_smem()  # orders the reads above before the copy that refills the stage
            return sums

        zeros, shape = jnp.zeros(self.launch.height, jnp.float32), (self.launch.height, self.width)
        sums, gathered = over_steps(add_products, [plgpu.layout_cast(zeros, BY_OUTPUT)] * self.halves)
        return [
            plgpu.layout_cast(lax.broadcast_in_dim(each, shape, [0]), plgpu.Layout.WGMMA) for each in sums
        ], gathered

    @property
    def _layout(self) -> Any:
        """wgmma's rows, where each of a row's four threads has a run of inputs: a word of codes, if a group allows."""
        run = math.gcd(32 // BITS[self.kind], self.run // 4)
        tiling = plgpu.Tiling(((64, 4 * run), (16, 4 * run), (8, 4 * run), (run,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1)

    def _add(self, total: jax.Array, smems: Any, tile: Any, x: Any) -> jax.Array:
        (byte_smem, code_smem), factor_smems, _ = smems
        values = (
            self._interpreted(byte_smem.at[tile]) if self.interpret else self._widened(code_smem.at[tile], self._layout)
        )
        for start in range(0, self.launch.depth, self.run):
            codes, own = values[:, start : start + self.run], x[start : start + self.run]
            lefts = [codes, *[plgpu.layout_cast(jnp.ones_like(codes), self._layout)] * self.has_offsets]
            sums = (self._product(left, own) for left in lefts)
            total += self._scaled(self._factors(factor_smems, tile, start), *sums)
        return total

    def _load(self, smem: Any) -> jax.Array:
        return plgpu.load(smem, layout=self._layout, optimized=self.is_swizzled)

    def _product(self, matrix: jax.Array, x: jax.Array) -> jax.Array:
        if self.interpret:
            return matrix.astype(jnp.float32) @ x.astype(jnp.float32)
        result = plgpu.ShapeDtypeStruct(matrix.shape[:1], jnp.float32, layout=BY_OUTPUT)
        types = self._layout, self._layout.reduce(0)
        return plgpu.inline_mgpu(arg_types=types, return_type=result)(_matrix_times_vector)(matrix, x)


def _matrix_times_vector(_: Any, matrix: Any, x: Any) -> Any:
    """`plgpu.mma` would insist on its own order of inputs. All 8 columns are `x`, so every thread gets the sums."""
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)

    def pairs(runs: Any) -> list[ir.Value]:
        words = (vector.bitcast(ir.VectorType.get((run.type.shape[0] // 2,), i32), run) for run in runs)
        return [vector.extract(each, [], [nth]) for each in words for nth in range(each.type.shape[0])]

    right, results = pairs(x.registers.flat), []
    for strip in matrix.registers.reshape(matrix.shape[0] // hopper.WGMMA_ROWS, -1, 2):  # a thread has two rows of it
        upper, lower, sums = pairs(strip[:, 0]), pairs(strip[:, 1]), [mgpu.c(0, f32)] * 4
        for at in range(0, len(right), 2):
            operands = [upper[at], lower[at], upper[at + 1], lower[at + 1], *right[at : at + 2], *sums]
            constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
            packed: Any = llvm.inline_asm(llvm.StructType.get_literal([f32] * 4), operands, MMA, constraints)
            sums = [llvm.extractvalue(f32, packed, [nth]) for nth in range(4)]
        results += [vector.broadcast(ir.VectorType.get((1,), f32), each) for each in sums[::2]]
    registers = np.asarray(results, dtype=object).reshape(mgpu.WGMMA_ROW_LAYOUT.registers_shape(matrix.shape[:1]))
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_ROW_LAYOUT, _is_signed=None)
