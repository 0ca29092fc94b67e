"""The entry points of the projection, and the choice of its back end."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend, Choice, choose_if_suited, half_precision_obstacle
from kernels_pallas.numerics import product, project, swiglu
from kernels_pallas.projection.inputs import AddNorm

# Where XLA's products are as fast or faster: with more rows, and with fewer if the outputs do not fill the card.
MAX_ROWS = 64
NARROW_OUTPUTS, MAX_NARROW_ROWS = 8192, 16
MAX_NORM_ROWS = 8  # every thread block repeats the norm


def select(request: str, device: Any, *, dtype: DTypeLike, hidden_size: int) -> Choice:
    obstacle = half_precision_obstacle(dtype)
    if hidden_size % 64:
        obstacle = f"the kernel takes a hidden size that is a multiple of 64, not {hidden_size}"
    return choose_if_suited("projection", request, device, obstacle)


@functools.partial(jax.jit, static_argnames=("dtype", "gated", "backend"))
def linear(
    x: Float[Array, "... inputs"],
    weight: Float[Array, "outputs inputs"],
    *,
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
    upcoming: jax.Array | None = None,
    backend: Backend = "plain",
) -> Float[Array, "... outputs"]:
    """x @ weight.T, summed in f32. If `gated`, the result is silu(its first half) * its second half.

    `upcoming` is the weight of the next product. The kernel starts to fetch it as it ends, so the memory never rests.
    """
    rows = math.prod(x.shape[:-1])
    most = MAX_NARROW_ROWS if len(weight) < NARROW_OUTPUTS else MAX_ROWS
    if backend == "plain" or not 0 < rows <= most or not _fits(weight, gated):
        return swiglu(project(x, weight, dtype)).astype(dtype) if gated else project(x, weight, dtype)
    (result,) = _kernel(x.reshape(1, rows, -1), weight[None], dtype, gated, backend, upcoming=upcoming)
    return result.reshape(*x.shape[:-1], -1)


def takes_norm(stream: jax.Array, weight: jax.Array, gated: bool) -> bool:
    """Whether `add_norm_linear` suits. It scales before it divides, which could overflow float16."""
    rows = math.prod(stream.shape[:-1])
    return 0 < rows <= MAX_NORM_ROWS and stream.dtype == weight.dtype == jnp.bfloat16 and _fits(weight, gated)


@functools.partial(jax.jit, static_argnames=("gated", "backend"))
def add_norm_linear(
    stream: Float[Array, "... inputs"],
    norm: AddNorm,
    weight: Float[Array, "outputs inputs"],
    *,
    gated: bool,
    upcoming: jax.Array | None = None,
    backend: Backend,
) -> tuple[Float[Array, "... inputs"], Float[Array, "... outputs"]]:
    """`add_norm` and then `linear` as one kernel. Returns the sum and the product. Those two are its plain version."""
    rows = stream.reshape(1, -1, stream.shape[-1])
    result, total = _kernel(rows, weight[None], stream.dtype, gated, backend, norm=norm, upcoming=upcoming)
    return total.reshape(stream.shape), result.reshape(*stream.shape[:-1], -1)


@functools.partial(jax.jit, static_argnames=("gated", "backend"))
def linear_by_expert(
    x: Float[Array, "tokens 1|choices inputs"],
    weights: Float[Array, "experts outputs inputs"],
    experts: Int[Array, "tokens choices"],
    *,
    gated: bool = False,
    backend: Backend = "plain",
) -> Float[Array, "tokens choices outputs"]:
    """`linear` with a weight for each choice. It reads a weight once for every choice of it, so it suits few tokens."""
    if backend == "plain" or not _fits(weights, gated):
        x = jnp.broadcast_to(x, (*experts.shape, x.shape[-1])).astype(weights.dtype)
        result = product("tci,tcoi->tco", x, weights[experts])
        return (swiglu(result) if gated else result).astype(weights.dtype)
    (result,) = _kernel(x.reshape(-1, 1, x.shape[-1]), weights, weights.dtype, gated, backend, chosen=experts.ravel())
    return result.reshape(*experts.shape, -1)


def _fits(weight: jax.Array, gated: bool) -> bool:
    outputs = weight.shape[-2] // (1 + gated)
    return outputs >= 64 and outputs % 32 == 0 and weight.shape[-1] % 64 == 0


def _kernel(
    x: jax.Array, weights: jax.Array, dtype: DTypeLike, gated: bool, backend: Backend, **others: Any
) -> list[jax.Array]:
    from kernels_pallas.projection import mosaic_gpu  # slow to import, and needs a recent JAX

    return mosaic_gpu.multiply(
        x.astype(weights.dtype), weights, dtype, gated, interpret=backend == "interpret", **others
    )
