"""Rounds each token to FP8 on Hopper GPUs, in Mosaic GPU. A thread block takes a row.

XLA reads a row twice for that, and computes it twice if it comes from an activation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import hopper
from kernels_pallas.quantized.rounding import LARGEST


def round_tokens(
    x: Float[Array, "rows inputs"], *, interpret: bool
) -> tuple[Float[Array, "rows inputs"], Float[Array, "rows 1"]]:
    """See `rounding.round_tokens`."""

    def kernel(x: Any, codes: Any, scales: Any) -> None:
        row = lax.axis_index("row")
        wide = hopper.load_vector(x.at[row], 8)
        scale = jnp.abs(wide).max() / LARGEST["fp8"]
        # Rounding may leave the largest a hair above FP8's, and it still goes to that.
        codes[row] = (wide * (1 / jnp.where(scale == 0, 1, scale))).astype(codes.dtype)
        scales[row, 0] = scale

    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct(x.shape, jnp.float8_e4m3fn), jax.ShapeDtypeStruct((len(x), 1), jnp.float32)),
        grid=(len(x),),
        grid_names=("row",),
        kernel_name="round_tokens",
        **hopper.options(interpret),
    )(x)
