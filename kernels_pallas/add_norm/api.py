"""The entry point of the residual addition with its norm, and the choice of its back end."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.add_norm.plain import rms_norm
from kernels_pallas.backend import Backend, Choice, Portable, choose_if_suited, half_precision_obstacle

MAX_SIZE = 8192  # a row stays in registers
MAX_LOGITS = 1024  # of all rows together, since each takes a thread block


def select(request: str, device: Any, *, dtype: DTypeLike, hidden_size: int, rms: bool = True) -> Choice:
    obstacle = half_precision_obstacle(dtype)
    if hidden_size % 64 or not 128 <= hidden_size <= MAX_SIZE:
        obstacle = f"the kernel takes a hidden size that is a multiple of 64, from 128 to {MAX_SIZE}, not {hidden_size}"
    if not rms:
        obstacle = "the kernel is an RMS norm, and the model has LayerNorm"
    return choose_if_suited("add_norm", request, device, obstacle, Portable())


@functools.partial(jax.jit, static_argnames=("factor", "eps", "offset", "backend"))
def add_norm(
    stream: Float[Array, "... hidden"],
    update: Float[Array, "... hidden"],
    weight: Float[Array, " hidden"],
    *,
    factor: float,
    eps: float,
    offset: float,
    backend: Backend = "plain",
) -> tuple[Float[Array, "... hidden"], Float[Array, "... hidden"]]:
    """`stream + factor * update`, and its `rms_norm`."""
    if backend == "plain":
        stream += update * factor
        return stream, rms_norm(stream, weight, eps, offset)
    from kernels_pallas.add_norm import mosaic_gpu  # slow to import, and needs a recent JAX

    rows = stream.reshape(-1, len(weight)), update.reshape(-1, len(weight))
    normed, total = mosaic_gpu.add_norm(*rows, weight, factor, eps, offset, interpret=backend == "interpret")
    return total.reshape(stream.shape), normed.reshape(stream.shape)


@functools.partial(jax.jit, static_argnames=("eps", "offset", "backend"))
def norm(
    x: Float[Array, "... hidden"], weight: Float[Array, " hidden"], *, eps: float, offset: float, backend: Backend
) -> Float[Array, "... hidden"]:
    """`rms_norm` as one kernel, where XLA takes two."""
    from kernels_pallas.add_norm import mosaic_gpu

    rows = x.reshape(-1, len(weight))
    return mosaic_gpu.add_norm(rows, None, weight, 0, eps, offset, interpret=backend == "interpret")[0].reshape(x.shape)


@functools.partial(jax.jit, static_argnames=("factor", "eps", "offset", "backend"))
def add_norm_logits(
    stream: Float[Array, "... hidden"],
    update: Float[Array, "... hidden"],
    weight: Float[Array, " hidden"],
    matrix: Float[Array, "logits hidden"],
    bias: Float[Array, " logits"] | None,
    *,
    factor: float,
    eps: float,
    offset: float,
    backend: Backend,
) -> tuple[Float[Array, "... hidden"], Float[Array, "... hidden"], Float[Array, "rows logits"]]:
    """`add_norm`, and in f32 the product of that norm with a small matrix, such as a router's, as one kernel."""
    from kernels_pallas.add_norm import mosaic_gpu

    rows = stream.reshape(-1, len(weight)), update.reshape(-1, len(weight))
    normed, total, logits = mosaic_gpu.add_norm_logits(
        *rows, weight, matrix, bias, factor, eps, offset, interpret=backend == "interpret"
    )
    return total.reshape(stream.shape), normed.reshape(stream.shape), logits
