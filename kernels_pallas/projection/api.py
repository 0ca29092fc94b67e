"""The entry points of the projection, and the choice of its back end."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend, Choice, Portable, choose_if_suited, half_precision_obstacle
from kernels_pallas.numerics import product, project, swiglu
from kernels_pallas.projection.inputs import AddNorm, SharedExpert
from kernels_pallas.quantized.api import quantized_matmul, takes_fp8_products
from kernels_pallas.quantized.weight import BITS, INPUTS, OUTPUTS, Weight, is_quantized, widen

# Where XLA's products are as fast or faster: with more rows, and with fewer if the outputs do not fill the card.
MAX_ROWS = 64
NARROW_OUTPUTS, MAX_NARROW_ROWS = 8192, 16
MIN_PAIRED_OUTPUTS, MIN_PAIRED_INPUTS = 2560, 4096  # from which pairs of thread blocks fill it after all
MAX_QUANTIZED_ROWS = 256  # in runs of MAX_ROWS. With more, it is quicker to widen the matrix once
MIN_GATED_SUMS = 2**24  # tokens times outputs, from which the kernel for many tokens fills the card a few times
MAX_NORM_ROWS = 8  # every thread block repeats the norm

GEMV_INPUTS = 256  # that a warp loads at once
MAX_MIXED_CHOICES = 12  # whose rows a thread has the registers to load at once
HOPPER = ("mosaic_gpu", "interpret")

Matrices = Weight | Sequence[Weight]  # each is [outputs, inputs], and their outputs lie side by side


def select(request: str, device: Any, *, dtype: DTypeLike, hidden_size: int) -> Choice:
    obstacle = half_precision_obstacle(dtype)
    if hidden_size % 64:
        obstacle = f"the kernel takes a hidden size that is a multiple of 64, not {hidden_size}"
    return choose_if_suited("projection", request, device, obstacle, Portable("portable"))


@functools.partial(jax.jit, static_argnames=("dtype", "gated", "activation", "backend", "fp8_products"))
def linear(
    x: Float[Array, "... inputs"],
    weight: Matrices,
    bias: Float[Array, " outputs"] | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
    activation: str = "silu",
    upcoming: jax.Array | None = None,
    backend: Backend = "plain",
    fp8_products: Backend = "plain",
) -> Float[Array, "... outputs"]:
    """x @ weight.T + bias, summed in f32. Or if `gated`, activation(the product's first half) * its second half.

    `upcoming` is the weight of the next product. The kernel starts to fetch it as it ends, so the memory never rests.
    """
    rows, matrices = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), jax.tree.leaves(weight, is_leaf=is_quantized)
    if 0 < len(rows) <= _most_rows(matrices, gated, fp8_products) and suits(backend, matrices, len(rows), gated):
        runs = -(-len(rows) // MAX_ROWS)
        shares = jnp.pad(rows, ((0, -len(rows) % runs), (0, 0))).reshape(runs, -1, x.shape[-1])
        (result,) = _kernel(
            shares, _as_experts(matrices), dtype, gated and activation, backend, bias=bias, upcoming=upcoming
        )
        return result.reshape(-1, result.shape[-1])[: len(rows)].reshape(*x.shape[:-1], -1)
    if backend in HOPPER and gated and activation == "silu" and _suits_many_tokens(rows, matrices, dtype):
        from kernels_pallas.projection import mosaic_gpu_gated  # slow to import, and needs a recent JAX

        result = mosaic_gpu_gated.multiply(rows.astype(dtype), *matrices, interpret=backend == "interpret")
        return result.reshape(*x.shape[:-1], -1)

    if bias is not None:
        return (linear(x, weight, backend=backend, fp8_products=fp8_products) + bias).astype(dtype)

    def multiply(matrix: Weight) -> jax.Array:
        if len(matrices) > 1:  # each may suit the kernel by itself
            own = backend if is_quantized(matrix) else "plain"
            return linear(x, matrix, dtype=dtype, backend=own, fp8_products=fp8_products)
        if is_quantized(matrix):
            return quantized_matmul(x, matrix, dtype=dtype, fp8_products=fp8_products)
        return project(x, matrix, dtype)

    result = jnp.concatenate(list(map(multiply, matrices)), axis=-1)
    return swiglu(result, activation).astype(dtype) if gated else result


def takes_norm(stream: jax.Array, matrices: Sequence[Weight], gated: bool, backend: Backend) -> bool:
    """Whether `add_norm_linear` suits. It scales before it divides, which could overflow float16."""
    rows = math.prod(stream.shape[:-1])
    if is_quantized(matrices[0]) and stream.shape[-1] % 128:  # its steps do not hold whole tiles of the norm
        return False
    is_bfloat16 = stream.dtype == matrices[0].dtype == jnp.bfloat16
    return 0 < rows <= MAX_NORM_ROWS and is_bfloat16 and suits(backend, matrices, rows, gated)


@functools.partial(jax.jit, static_argnames=("gated", "activation", "backend"))
def add_norm_linear(
    stream: Float[Array, "... inputs"],
    norm: AddNorm,
    weight: Matrices,
    bias: Float[Array, " outputs"] | None = None,
    *,
    gated: bool,
    activation: str = "silu",
    upcoming: jax.Array | None = None,
    backend: Backend,
) -> tuple[Float[Array, "... inputs"], Float[Array, "... outputs"]]:
    """`add_norm` and then `linear` as one kernel. Returns the sum and the product. Those two are its plain version.

    With a wide weight, both may have further columns, in multiples of 64. They are not read, and their sum is junk.
    """
    rows = stream.reshape(1, -1, stream.shape[-1])
    others = {"norm": norm, "bias": bias, "upcoming": upcoming}
    result, total = _kernel(rows, _as_experts(weight), stream.dtype, gated and activation, backend, **others)
    return total.reshape(stream.shape), result.reshape(*stream.shape[:-1], -1)


@functools.partial(jax.jit, static_argnames=("gated", "activation", "backend"))
def linear_by_expert(
    x: Float[Array, "tokens 1|choices inputs"],
    weights: Weight,
    experts: Int[Array, "tokens choices"],
    shared: Float[Array, "outputs inputs"] | None = None,
    *,
    gated: bool = False,
    activation: str = "silu",
    upcoming: jax.Array | None = None,
    backend: Backend = "plain",
) -> Float[Array, "tokens choices outputs"]:
    """`linear` with a weight for each choice. It reads a weight once for every choice of it, so it suits few tokens.

    In the kernel, a single token with wide weights may have a `shared` one of their shape as a last choice.
    """
    if shared is None and not suits(backend, [weights], 1, gated):
        x = jnp.broadcast_to(x, (*experts.shape, x.shape[-1])).astype(weights.dtype)
        result = product("tci,tcoi->tco", x, widen(jax.tree.map(lambda array: array[experts], weights)))
        return (swiglu(result, activation) if gated else result).astype(weights.dtype)
    others = {"chosen": experts.ravel(), "shared": None if shared is None else shared[None], "upcoming": upcoming}
    (result,) = _kernel(
        x.reshape(-1, 1, x.shape[-1]), [weights], weights.dtype, gated and activation, backend, **others
    )
    return result.reshape(len(experts), -1, result.shape[-1])


def takes_mix(weights: Weight, choices: int, backend: Backend) -> bool:
    """Whether `mix_experts` suits. It spreads a shared expert's gate, as long as the outputs, over 128 threads."""
    is_sized = choices <= MAX_MIXED_CHOICES and weights.shape[OUTPUTS] >= 128
    return is_sized and suits(backend, [weights], 1) and _is_gemv([weights], 1)


@functools.partial(jax.jit, static_argnames="backend")
def mix_experts(
    x: Float[Array, "tokens choices inputs"],
    weights: Float[Array, "experts outputs inputs"],
    experts: Int[Array, "tokens routed"],
    shares: Float[Array, "tokens routed"],
    shared: SharedExpert | None = None,
    *,
    upcoming: jax.Array | None = None,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """`linear_by_expert` and the weighted sum of a token's choices, as one kernel. A `shared` expert comes last."""
    from kernels_pallas.projection import mosaic_gpu_gemv  # slow to import, and needs a recent JAX

    x, upcoming = x.astype(weights.dtype), _for_gemv(upcoming, backend)
    return mosaic_gpu_gemv.mix_experts(x, weights, experts, shares, shared, upcoming, backend.endswith("interpret"))


def linear_by_tile(
    tiles: Float[Array, "tiles rows inputs"], weights: Weight, experts: Int[Array, " tiles"], *, backend: Backend
) -> Float[Array, "tiles rows outputs"]:
    """The kernel itself, for weights that it `fits`. A tile whose expert lies past the last gives junk."""
    return _kernel(tiles, [weights], weights.dtype, False, backend, chosen=experts)[0]


def suits(backend: Backend, matrices: Sequence[Weight], rows: int, gated: bool = False) -> bool:
    """Whether the back end has a kernel for these matrices, with so many tokens for each."""
    return backend != "plain" and fits(matrices, gated) and (backend in HOPPER or _is_gemv(matrices, rows))


def _is_gemv(matrices: Sequence[Weight], rows: int) -> bool:
    return rows == 1 and not any(map(is_quantized, matrices)) and matrices[0].shape[INPUTS] % GEMV_INPUTS == 0


def fits(matrices: Sequence[Weight], gated: bool = False) -> bool:
    """Whether one kernel takes them all. Beside a quantised matrix, a wide one may be as low as 32 outputs."""
    sizes, inputs = [matrix.shape[OUTPUTS] // (1 + gated) for matrix in matrices], matrices[0].shape[INPUTS]
    if not any(map(is_quantized, matrices)):
        return len(sizes) == 1 and sizes[0] >= 64 and sizes[0] % 32 == 0 and inputs % 64 == 0
    if inputs % 128:  # as gpt-oss's 2880
        return len(sizes) == 1 and sizes[0] % 64 == 0 and _fits_odd_steps(matrices[0])
    each = (
        _fits_steps(matrix) and size % 64 == 0 if is_quantized(matrix) else size % 32 == 0
        for matrix, size in zip(matrices, sizes, strict=True)
    )
    return not (gated and len(matrices) > 1) and all(each)


def _fits_steps(weight: Weight) -> bool:
    """A step has 128 or 256 inputs, and a product at least 16."""
    depth, scheme = math.gcd(weight.shape[INPUTS], 256), weight.scheme
    is_coarse = all(factor.group >= 16 for factor in scheme.scales + scheme.minima)
    return not scheme.reordered and is_coarse and scheme.suits_steps_of(depth)


def _suits_many_tokens(rows: jax.Array, matrices: Sequence[Weight], dtype: DTypeLike) -> bool:
    weight, (outputs, inputs) = matrices[0], matrices[0].shape
    is_plain = len(matrices) == 1 and not is_quantized(weight) and weight.dtype == dtype
    return is_plain and outputs % 256 == 0 and inputs % 64 == 0 and len(rows) * outputs >= MIN_GATED_SUMS


def _fits_odd_steps(weight: Weight) -> bool:
    """A step then has a multiple of 32 inputs."""
    scheme, inputs = weight.scheme, weight.shape[INPUTS]
    is_simple = not (scheme.zeros or scheme.minima or scheme.reordered or scheme.scales[1:])
    has_wide_scales = scheme.group == 32 and weight.scales[0].dtype.itemsize > 1
    return BITS[scheme.kind] == 4 and is_simple and has_wide_scales and inputs % 64 == 0 and inputs > 128


def _most_rows(matrices: Sequence[Weight], gated: bool, fp8_products: Backend) -> int:
    if not (quantized := list(filter(is_quantized, matrices))):
        outputs, inputs = matrices[0].shape
        in_pairs = not gated and outputs >= MIN_PAIRED_OUTPUTS and inputs >= MIN_PAIRED_INPUTS and inputs % 256 == 0
        return MAX_ROWS if outputs >= NARROW_OUTPUTS or in_pairs else MAX_NARROW_ROWS
    return MAX_ROWS if fp8_products != "plain" and all(map(takes_fp8_products, quantized)) else MAX_QUANTIZED_ROWS


def _as_experts(matrices: Matrices) -> list[Weight]:
    return jax.tree.leaves(jax.tree.map(lambda array: array[None], matrices), is_leaf=is_quantized)


def _for_gemv(upcoming: jax.Array | None, backend: Backend) -> jax.Array | None:
    """A GEMV gains by its prefetch on an H100. It does not on an H200, whose memory is nearly as quick as its cache."""
    kinds = (device.device_kind for device in jax.local_devices() if device.platform == "gpu")
    return upcoming if backend in HOPPER and all("H100" in kind for kind in kinds) else None


def _kernel(
    x: jax.Array, weights: list[Weight], dtype: DTypeLike, gate: str | Literal[False], backend: Backend, **others: Any
) -> list[jax.Array]:
    from kernels_pallas.projection import mosaic_gpu, mosaic_gpu_gemv  # slow to import, and need a recent JAX

    x, interpret = x.astype(weights[0].dtype), backend.endswith("interpret")
    if _is_gemv(weights, x.shape[1]):
        others["upcoming"] = _for_gemv(others.get("upcoming"), backend)
        return mosaic_gpu_gemv.multiply(x, weights[0], dtype, gate or None, interpret=interpret, **others)
    return mosaic_gpu.multiply(x, weights, dtype, gate or None, interpret=interpret, **others)
