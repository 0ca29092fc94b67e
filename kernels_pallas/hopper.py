"""What the Mosaic GPU kernels share. Importing it is slow, and needs a recent JAX."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

MULTIPROCESSORS = 132
WARPGROUP = 128  # threads


def swizzled(shape: tuple[int, ...], dtype: Any, row_bytes: int = 128) -> Any:
    tiling = plgpu.TilingTransform((8, row_bytes // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(row_bytes)))


def options(interpret: bool, **compiler_params: Any) -> dict[str, Any]:
    return {
        "compiler_params": plgpu.CompilerParams(**compiler_params),
        "interpret": plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    }
