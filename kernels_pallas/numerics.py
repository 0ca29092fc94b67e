"""Products that keep f32 meaning f32 on every device, and ways round XLA's handling of 16-bit floats on a CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas import cpu_sums
from kernels_pallas.stand_in import Function, stand_in

FEW_ROWS = 64
GATES: dict[str, Any] = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


def on_accelerator() -> bool:
    """There the plain ops do more at once, since each turn of a loop of unknown length waits for the host."""
    return jax.default_backend() != "cpu"


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0)


def product(spec: str, a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """An einsum, summed in f32."""
    if _is_half_on_cpu(a):  # it lacks most batched 16-bit products
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return _einsum(spec, a, b, _stored(dtype, b)).astype(dtype)


def project(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike = jnp.float32
) -> Float[Array, "... outputs"]:
    """x @ weight.T, summed in f32."""
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    multiply: Function = functools.partial(project_rows, dtype=dtype)
    most = cpu_sums.MAX_ROWS if _is_half_on_cpu(weight) else cpu_sums.MAX_FLOAT32_ROWS
    if len(rows) <= most and not on_accelerator():
        multiply = stand_in(_project_few_rows, multiply)
    return multiply(rows, weight).reshape(*x.shape[:-1], len(weight)).astype(dtype)


def _project_few_rows(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """Without the barrier, XLA would widen every matrix before the loop of decoding, and keep them all."""
    return cpu_sums.multiply(*lax.optimization_barrier((rows, weight)))


def project_rows(rows: jax.Array, weight: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`project` by XLA's own product, which also suits a transposed weight. The result is in f32 or in `dtype`."""
    count = len(rows)
    if count == 1 and _is_half_on_cpu(weight):
        rows = jnp.pad(rows, ((0, 1), (0, 0)))  # for a single row, XLA would widen the whole weight to f32
    if count <= FEW_ROWS and weight.dtype == jnp.float32 and jax.default_backend() == "cpu":
        # Up to 4 times as fast with the weight on the left, where XLA does not repack it. The barrier keeps it there.
        return lax.optimization_barrier(lax.dot_general(weight, rows, (((1,), (1,)), ((), ())))).T
    stored = _stored(dtype, weight)
    if on_accelerator() and weight.dtype == jnp.bfloat16 != stored:
        return _project_to_f32(rows, weight)
    return _einsum("ri,oi->ro", rows, weight, stored)[:count]


@jax.custom_jvp
def _project_to_f32(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return _einsum("ri,oi->ro", rows, weight)


@functools.partial(_project_to_f32.defjvp, symbolic_zeros=True)
def _(operands: tuple[jax.Array, jax.Array], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    """Tangents are rounded to bfloat16. An f32 cotangent would make the backward pass widen the weight to match."""
    pairs = (tangents[0], operands[1]), (operands[0], tangents[1])
    terms = (_einsum("ri,oi->ro", a, b, jnp.bfloat16) for a, b in pairs if SymbolicZero not in (type(a), type(b)))
    return _project_to_f32(*operands), functools.reduce(jnp.add, terms).astype(jnp.float32)


def swiglu(gate_and_up: jax.Array, activation: str = "silu") -> jax.Array:
    """The gradient of a split would be a concatenation, which XLA repeats for each product that reads it."""
    halves = gate_and_up.reshape(*gate_and_up.shape[:-1], 2, gate_and_up.shape[-1] // 2).astype(jnp.float32)
    return GATES[activation](halves[..., 0, :]) * halves[..., 1, :]


def gather_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """table[indices], clipped to its ends."""
    return _gather_bits(table, indices) if _is_half_on_cpu(table) else _gather(table, indices)


def _gather(table: jax.Array, indices: jax.Array) -> jax.Array:
    if indices.ndim == 0:
        return lax.dynamic_index_in_dim(table, indices, keepdims=False, allow_negative_indices=False)
    return table.at[indices].get(mode="clip")


@jax.custom_jvp
def _gather_bits(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Given floats, XLA would widen the whole table to f32 first."""
    table, indices = lax.optimization_barrier((table, indices))  # keeps the cast out of loops' preambles, as a copy
    return _gather(table.view(jnp.uint16), indices).view(table.dtype)


_gather_bits.defjvps(lambda tangent, _, table, indices: _gather(tangent, indices), None)


def _einsum(spec: str, a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    # GPUs and TPUs round f32 operands to 10 or 7 bits unless told otherwise.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)


def _stored(dtype: DTypeLike, weight: jax.Array) -> DTypeLike:
    """A GPU rounds as it stores, which spares it a pass over an f32 result."""
    return dtype if jax.default_backend() == "gpu" and weight.dtype == jnp.bfloat16 else jnp.float32


def _is_half_on_cpu(x: jax.Array) -> bool:
    return x.dtype.itemsize == 2 and jax.default_backend() == "cpu"
