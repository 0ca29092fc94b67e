"""Rounds each token to FP8 on Hopper GPUs, in Mosaic GPU. A thread block takes a row.

XLA reads a row twice for that, and computes it twice if it comes from an activation.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import hopper
from kernels_pallas.quantized.rounding import LARGEST, Rounded


def round_tokens(x: Float[Array, "rows inputs"], *, interpret: bool) -> Rounded:
    """See `rounding.round_tokens`."""
    return _round_rows(lambda row, x: hopper.load_vector(x.at[row], 8), x.shape, [x], interpret)


def round_swiglu(
    sums: Float[Array, "rows 2*units"],
    token_scales: Float[Array, "rows 1"],
    output_scales: Float[Array, "1 2*units"],
    *,
    interpret: bool,
) -> Rounded:
    """Of silu(the first half) * the second half of an FP8 product, whose scales are yet to be applied."""
    units = sums.shape[1] // 2

    def swiglu(row: jax.Array, sums: Any, token_scales: Any, output_scales: Any) -> jax.Array:
        gate, up = (
            hopper.load_vector(sums.at[row, half], 8)
            * hopper.load_vector(output_scales.at[0, half], 8)
            * token_scales[row, 0]
            for half in (pl.ds(0, units), pl.ds(units, units))
        )
        return gate * up * (0.5 + 0.5 * jnp.tanh(gate * 0.5))  # which needs no division

    return _round_rows(swiglu, (len(sums), units), [sums, token_scales, output_scales], interpret)


def _round_rows(row_of: Callable[..., jax.Array], shape: Any, inputs: list[jax.Array], interpret: bool) -> Rounded:
    def kernel(inputs: list[Any], codes: Any, scales: Any) -> None:
        wide = row_of(row := lax.axis_index("row"), *inputs)
        scale = jnp.abs(wide).max() / LARGEST["fp8"]
        # Rounding may leave the largest a hair above FP8's, and it still goes to that.
        codes[row] = (wide * (1 / jnp.where(scale == 0, 1, scale))).astype(codes.dtype)
        scales[row, 0] = scale

    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn), jax.ShapeDtypeStruct((shape[0], 1), jnp.float32)),
        grid=shape[:1],
        grid_names=("row",),
        kernel_name="round_tokens",
        **hopper.options(interpret, approx_math=True),
    )(inputs)
