"""The entry points of products with quantised weights, and the choice of their back ends."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.backend import Backend, Choice, choose_if_suited
from kernels_pallas.quantized import plain
from kernels_pallas.quantized.rounding import Rounded, round_tokens
from kernels_pallas.quantized.weight import Quantized, Weight, is_quantized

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
    result = _fp8_by_fp8(_rounded(rows, fp8_products), weight) if is_narrow else plain.multiply(rows, weight)
    return result.reshape(*x.shape[:-1], len(weight)).astype(dtype)


def takes_fp8_mlp(rows: int, gate_up: Weight, down: Weight) -> bool:
    is_fp8 = all(is_quantized(each) and takes_fp8_products(each) for each in (gate_up, down))
    return is_fp8 and rows > MAX_EXACT_ROWS and _fits_a_block(down.shape[1])


@functools.partial(jax.jit, static_argnames="backend")
def fp8_mlp(
    x: Float[Array, "... hidden"], gate_up: Quantized, down: Quantized, *, backend: Backend
) -> Float[Array, "... hidden"]:
    """Two FP8 products with SwiGLU between them, whose units are written only in FP8."""
    from kernels_pallas.quantized import mosaic_gpu

    codes, scale = _rounded(x.reshape(-1, x.shape[-1]), backend)
    units = mosaic_gpu.round_swiglu(_sums(codes, gate_up), scale, gate_up.scales[0], interpret=backend == "interpret")
    return _fp8_by_fp8(units, down).reshape(*x.shape[:-1], -1).astype(x.dtype)


def _rounded(x: jax.Array, backend: Backend) -> Rounded:
    from kernels_pallas.quantized import mosaic_gpu  # slow to import, and needs a recent JAX

    return (
        mosaic_gpu.round_tokens(x, interpret=backend == "interpret") if _fits_a_block(x.shape[1]) else round_tokens(x)
    )


def _fits_a_block(inputs: int) -> bool:
    return inputs % 256 == 0 and inputs <= MAX_ROUNDED_INPUTS


def _fp8_by_fp8(tokens: Rounded, weight: Quantized) -> jax.Array:
    """The tensor cores multiply FP8 twice as fast."""
    codes, scale = tokens
    return _sums(codes, weight) * scale * weight.scales[0].astype(jnp.float32)


def _sums(codes: jax.Array, weight: Quantized) -> jax.Array:
    return jnp.einsum("ri,oi->ro", codes, weight.codes.view(codes.dtype), preferred_element_type=jnp.bfloat16)
