"""Widens FP4 codes in registers. Hopper has no instruction for that."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

# Two codes go to the halves of a word. A multiplication copies each to where bfloat16 has its sign, and to where its
# exponent ends. That gives the value times 2 ** -126, also for FP4's subnormal 0.5.
PAIR = """{{
    .reg .b32 pair, scale;
    prmt.b32 pair, $1, $2, {selector};
    mul.lo.u32 pair, pair, 0x1040;
    and.b32 pair, pair, 0x81C081C0;
    mov.b32 scale, 0x7E807E80;
    mul.bf16x2 $0, pair, scale;
}}"""


def widen_fp4(codes: jax.Array, layout: Any) -> jax.Array:
    """To bfloat16, from codes that are viewed as int4. A thread holds them in runs of 2, 4 or 8."""
    result = plgpu.ShapeDtypeStruct(codes.shape, jnp.bfloat16, layout=layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(_widen)(codes)


def _widen(_: Any, codes: Any) -> Any:
    i32, registers = ir.IntegerType.get_signless(32), np.empty_like(codes.registers)
    for index, run in np.ndenumerate(codes.registers):
        size = run.type.shape[0]
        word = mgpu.utils.bitcast(run, ir.IntegerType.get_signless(4 * size))
        word = word if size == 8 else arith.extui(i32, word)
        planes = [arith.andi(each, mgpu.c(0x0F0F0F0F, i32)) for each in (word, arith.shrui(word, mgpu.c(4, i32)))]
        # From each plane its nth byte. An 8 selects the sign of a byte, which here is 0.
        programs = (PAIR.format(selector=0x8480 + 0x0101 * nth) for nth in range(size // 2))
        pairs: Any = [llvm.inline_asm(i32, planes, program, "=r,r,r") for program in programs]
        words = vector.from_elements(ir.VectorType.get((size // 2,), i32), pairs)
        registers[index] = vector.bitcast(ir.VectorType.get((size,), ir.BF16Type.get()), words)
    return mgpu.FragmentedArray(_registers=registers, _layout=codes.layout, _is_signed=None)
