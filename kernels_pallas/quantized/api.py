"""The entry points of products with quantised weights, and the choice of their back ends."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.backend import Backend, Choice, choose_if_suited
from kernels_pallas.quantized import plain
from kernels_pallas.quantized.rounding import round_tokens
from kernels_pallas.quantized.weight import Quantized

MAX_EXACT_ROWS = 64  # with more, the arithmetic takes longer than reading the codes
MAX_ROUNDED_INPUTS = 2**15  # which a thread block holds in its registers


def select(request: str, device: Any, *, dtype: DTypeLike) -> Choice:
    name = jnp.dtype(dtype).name
    obstacle = None if name == "bfloat16" else f"the kernel takes bfloat16, not {name}"
    return choose_if_suited("quantized_matmul", request, device, obstacle)


def select_fp8_products(request: str, device: Any, *, dtype: DTypeLike) -> Choice:
    """An op of its own, since it is the one that rounds activations."""
    return dataclasses.replace(select(request, device, dtype=dtype), op="fp8_products")


def takes_fp8_products(weight: Quantized) -> bool:
    return weight.kind == "fp8" and weight.has_only_output_scales


def quantized_matmul(
    x: Float[Array, "... inputs"], weight: Quantized, *, dtype: DTypeLike = jnp.float32, fp8_products: Backend = "plain"
) -> Float[Array, "... outputs"]:
    """x @ weight.T by XLA, summed in f32. The weight has no `order`. The plain version has a gradient for `x`."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(weight.dtype)
    is_narrow = fp8_products != "plain" and len(rows) > MAX_EXACT_ROWS and takes_fp8_products(weight)
    result = _fp8_by_fp8(rows, weight, fp8_products) if is_narrow else plain.multiply(rows, weight)
    return result.reshape(*x.shape[:-1], len(weight)).astype(dtype)


def _fp8_by_fp8(x: jax.Array, weight: Quantized, backend: Backend) -> jax.Array:
    """Each token is rounded to FP8 with a scale of its own. The tensor cores multiply that twice as fast."""
    from kernels_pallas.quantized import mosaic_gpu  # slow to import, and needs a recent JAX

    fits = x.shape[1] % 256 == 0 and x.shape[1] <= MAX_ROUNDED_INPUTS
    codes, scale = mosaic_gpu.round_tokens(x, interpret=backend == "interpret") if fits else round_tokens(x)
    sums = jnp.einsum("ri,oi->ro", codes, weight.codes.view(codes.dtype), preferred_element_type=jnp.bfloat16)
    return sums * scale * weight.scales[0].astype(jnp.float32)
