"""Rounds a matrix to the nearest one of a scheme. It goes by the weights alone, with no calibration."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.numerics import gather_rows, largest_divisor, on_accelerator
from kernels_pallas.quantized.weight import BITS, Factor, Quantized, Scheme, lowest_code, pack_nibbles

LARGEST = {"fp8": 448.0, "int8": 127.0, "int4": 7.0, "fp4": 6.0}
FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
BATCH_ENTRIES = 2**18  # rounded at once on a CPU, which bounds the temporaries
INT4_REACHES = (7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75, 9.0)

Rounded = tuple[Float[Array, "rows inputs"], Float[Array, "rows 1"]]  # tokens in FP8, and the f32 scale of each


def quantize(weight: Float[Array, "*experts outputs inputs"], scheme: Scheme, dtype: DTypeLike) -> Quantized:
    *leading, inputs = weight.shape
    height = largest_divisor(math.prod(leading), max(1, BATCH_ENTRIES * (64 if on_accelerator() else 1) // inputs))
    batches = lax.stop_gradient(weight).reshape(-1, height, inputs)
    round_rows = jax.vmap(functools.partial(_round_row, scheme=scheme))
    rounded = lax.map(lambda index: round_rows(gather_rows(batches, index)), jnp.arange(len(batches)))
    codes, *factors = jax.tree.map(lambda array: array.reshape(*leading, -1), rounded)
    scales, zeros, minima = jax.tree.map(jnp.matrix_transpose, factors)
    order = jnp.broadcast_to(jnp.arange(inputs, dtype=jnp.int32), (*leading[:-1], inputs)) if scheme.reordered else None
    return Quantized(codes, scales, zeros, minima, order, kind=scheme.kind, dtype=jnp.dtype(dtype))


def to_fp8(x: jax.Array) -> jax.Array:
    """e4m3 has no infinity, so a cast alone would turn a value beyond its range into NaN."""
    return jnp.clip(x, -LARGEST["fp8"], LARGEST["fp8"]).astype(jnp.float8_e4m3fn)


def round_tokens(x: Float[Array, "rows inputs"]) -> Rounded:
    scale = jnp.abs(x).max(axis=1, keepdims=True).astype(jnp.float32) / LARGEST["fp8"]
    return to_fp8(x / jnp.where(scale == 0, 1, scale)), scale


def _round_row(row: Float[Array, " inputs"], scheme: Scheme) -> tuple[object, ...]:
    """The scales are rounded first, so that the codes make up for that."""
    finite, lowest = jnp.isfinite(row), lowest_code(scheme.kind)
    groups = jnp.where(finite, row, 0).astype(jnp.float32).reshape(-1, scheme.group)
    low, high, steps = jnp.minimum(groups.min(axis=1), 0), jnp.maximum(groups.max(axis=1), 0), -2 * lowest - 1
    zeros, minima = None, tuple[jax.Array, ...]()
    if scheme.minima:
        minima, shift = _factorise(-low, scheme.minima)
        scales, scale = _factorise((high + shift) / steps, scheme.scales)
        scaled = _divide(groups + shift[:, None], scale) + lowest
    elif scheme.zeros:
        scales, scale = _factorise((high - low) / steps, scheme.scales)
        zeros = _to_integers(lowest - _divide(low[:, None], scale), scheme.kind)[:, 0]
        scaled = _divide(groups, scale) + zeros[:, None]
    else:
        ideal = _int4_scale(groups) if scheme.kind == "int4" else jnp.maximum(high, -low) / LARGEST[scheme.kind]
        scales, scale = _factorise(ideal, scheme.scales)
        scaled = _divide(groups, scale)
    # Codes have no NaN, so the scale carries it. Weights that have diverged must not come out looking sound.
    last = jnp.where(finite.reshape(len(scales[-1]), -1).all(axis=1), scales[-1], jnp.nan)
    return _encode(scaled.reshape(-1), scheme.kind), (*scales[:-1], last), zeros, minima


def _int4_scale(groups: Float[Array, "groups inputs"]) -> Float[Array, " groups"]:
    """The codes run from -8 to 7, so the largest weight is put near -8, by the scale that leaves the least error.

    An error counts in proportion to its weight. With all alike, the search clips large ones and the model is worse.
    """
    low, high = groups.min(axis=1), groups.max(axis=1)
    scales = jnp.where(high > -low, high, low) / -jnp.float32(INT4_REACHES)[:, None]  # [candidates, groups]
    rounded = _to_integers(_divide(groups, scales), "int4") * scales[..., None]
    errors = (jnp.abs(groups) * jnp.square(rounded - groups)).sum(axis=-1)
    return jnp.take_along_axis(scales, errors.argmin(axis=0)[None], axis=0)[0]


def _factorise(ideal: jax.Array, factors: tuple[Factor, ...]) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Arrays in the factors' dtypes whose product is near `ideal`, and that product."""
    fine, *coarse = factors
    is_integer = jnp.issubdtype(fine.dtype, jnp.integer)
    if not coarse:
        if fine.dtype != "float32":  # XLA may skip a cast that is undone at once
            info = jnp.finfo(fine.dtype)
            ideal = lax.reduce_precision(ideal, 8, info.nmant)
        return (ideal.astype(fine.dtype),), ideal.astype(fine.dtype).astype(jnp.float32)
    runs = ideal.reshape(-1, coarse[0].group // fine.group)
    outer, scale = _factorise(jnp.abs(runs).max(axis=1) / LARGEST["int8" if is_integer else "fp8"], tuple(coarse))
    inner = _to_integers(_divide(runs, scale), "int8") if is_integer else to_fp8(_divide(runs, scale))
    inner = lax.optimization_barrier(inner)
    return (inner.reshape(-1), *outer), (inner.astype(jnp.float32) * scale[:, None]).reshape(-1)


def _divide(groups: jax.Array, scale: jax.Array) -> jax.Array:
    return groups / jnp.where(scale == 0, 1, scale)[..., None]


def _to_integers(x: jax.Array, kind: str) -> jax.Array:
    return jnp.clip(jnp.round(x), lowest_code(kind), -lowest_code(kind) - 1).astype(jnp.int8)


def _encode(scaled: jax.Array, kind: str) -> jax.Array:
    if kind == "fp8":
        return to_fp8(scaled).view(jnp.uint8)
    if kind == "fp4":
        return pack_nibbles(sum((jnp.abs(scaled) > midpoint for midpoint in FP4_MIDPOINTS), start=8 * (scaled < 0)))
    codes = _to_integers(scaled, kind)
    return pack_nibbles(codes) if BITS[kind] == 4 else codes
