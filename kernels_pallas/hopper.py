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


def start_next_kernel(interpret: bool) -> None:
    """Lets the next kernel begin beside this one, so that the memory bus has work while this one starts and ends."""
    if not interpret:
        plgpu.griddepcontrol_launch_dependents()


def await_earlier_kernels(interpret: bool) -> None:
    """Before this, a kernel may read weights and nothing else, and may write nothing. Every block must call it."""
    if not interpret:
        plgpu.griddepcontrol_wait()
