"""Products with a quantised matrix in plain JAX. They compute with the activations as they are, on every device.

Widening a matrix and then multiplying moves more bytes than the wide matrix has, so few rows go other ways.
"""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas import cpu_sums
from kernels_pallas.numerics import largest_divisor, on_accelerator, project, project_rows
from kernels_pallas.quantized.weight import (
    BITS,
    INPUTS,
    OUTPUTS,
    Quantized,
    Weight,
    along,
    cut,
    decode,
    is_quantized,
    planes,
    regroup,
    widen,
)
from kernels_pallas.stand_in import stand_in

DIGITS, BASE = 3, 254  # of an activation: 24 bits, as many as an f32 has
MIN_DIGIT_ROWS, MAX_DIGIT_ROWS = 3, 8
MAX_SLICES = 9  # with more, a CPU runs out of registers
AVX2_SLICES = 18  # for 8 bits there, where more is a quarter faster
STRIP_ENTRIES = 2**17  # widened at a time for a few rows, to stay in a core's cache


def multiply(x: Float[Array, "rows inputs"], weight: Weight) -> Float[Array, "rows outputs"]:
    """x @ weight.T in f32, for any weight with no `order`."""
    return _multiply(x.astype(weight.dtype), weight) if is_quantized(weight) else project(x, weight)


def multiply_expert(x: Float[Array, "rows inputs"], weight: Weight) -> Float[Array, "rows outputs"]:
    """`multiply` with no gradient, for a matrix that a loop slices from a stack. Tying it to `x` would copy it."""
    return _by_one_loop(x.astype(weight.dtype), weight) if _suits_one_loop(x, weight) else multiply(x, weight)


def tied_together(x: jax.Array, weight: Weight) -> tuple[jax.Array, Weight]:
    """Or XLA would widen every matrix once, before the loop of decoding, and keep them all."""
    return lax.optimization_barrier((x, weight)) if is_quantized(weight) else (x, weight)


@jax.custom_jvp
def _multiply(x: jax.Array, weight: Quantized) -> jax.Array:
    x, weight = tied_together(x, weight)
    by_output = weight.has_only_output_scales
    if (
        by_output
        and weight.kind == "int8"
        and MIN_DIGIT_ROWS <= len(x) <= MAX_DIGIT_ROWS
        and not on_accelerator()
        and not has_only_avx2()
    ):
        return _by_digits(x, weight)
    if _suits_one_loop(x, weight):
        return stand_in(_by_one_loop, _by_strips)(x, weight)
    way = _by_summing if len(x) == 1 else _by_widening if on_accelerator() else _by_strips
    if by_output:  # which spares a multiplication for each weight
        return way(x, dataclasses.replace(weight, scales=())) * _output_scales(weight)
    return way(x, weight)


@_multiply.defjvp
def _tangent(inputs: tuple[jax.Array, Quantized], tangents: tuple[jax.Array, Quantized]) -> tuple[jax.Array, jax.Array]:
    """The weight is frozen. The backward pass widens it anew, or every wide matrix would be kept until then."""
    linear = jax.checkpoint(lambda x, weight: project_rows(x, widen(weight)))  # `project` may have no transpose
    return _multiply(*inputs), linear(tangents[0], lax.stop_gradient(inputs[1]))


@functools.cache
def has_only_avx2() -> bool:
    """On an x86 without AVX-512, int8 by int8 takes half as long again as widening the codes does."""
    lacking = np.show_config(mode="dicts")["SIMD Extensions"].get("not found", ())
    return bool({"X86_V4", "AVX512F"} & {*lacking})


def _by_widening(x: jax.Array, weight: Quantized) -> jax.Array:
    return project(x, widen(weight))


def _suits_one_loop(x: jax.Array, weight: Weight) -> bool:
    """With groups of scales or half bytes, that loop is slower than `_by_summing`."""
    is_simple = not is_quantized(weight) or (weight.has_only_output_scales and BITS[weight.kind] == 8)
    return is_simple and len(x) <= cpu_sums.MAX_ROWS and not on_accelerator()


def _by_one_loop(x: jax.Array, weight: Weight) -> jax.Array:
    if not is_quantized(weight):
        return cpu_sums.multiply(x, weight)
    return cpu_sums.multiply(x, *decode(weight.codes, weight.kind)) * _output_scales(weight)


def _by_digits(x: jax.Array, weight: Quantized) -> jax.Array:
    """The library's one fast narrow product is int8 by int8. So a row becomes three of digits, and loses nothing."""
    x = x.astype(jnp.float32)
    unit = jnp.abs(x).max(axis=1, keepdims=True) / 127
    rest, digits = x / jnp.where(unit == 0, 1, unit), []
    for _ in range(DIGITS):
        digits.append(jnp.round(rest))
        rest = (rest - digits[-1]) * BASE
    rows = jnp.concatenate(digits).astype(jnp.int8)
    sums = lax.optimization_barrier(jnp.einsum("oi,ri->or", weight.codes, rows, preferred_element_type=jnp.int32))
    places = jnp.split(sums.T.astype(jnp.float32), DIGITS)
    return functools.reduce(lambda low, high: low / BASE + high, reversed(places)) * unit * _output_scales(weight)


def _by_summing(x: jax.Array, weight: Quantized) -> jax.Array:
    """A multiplication and a sum, which XLA fuses with the widening."""

    def terms(x: jax.Array, weight: Quantized) -> jax.Array:  # [rows, outputs, groups, inputs]
        parts = planes(weight)
        rows = x.astype(jnp.float32).reshape(len(x), 1, *parts[0].shape[1:], len(parts))
        return functools.reduce(operator.add, (rows[..., index] * part for index, part in enumerate(parts)))

    if on_accelerator():
        return terms(x, weight).sum(axis=(2, 3))
    # A CPU does not fuse into a sum, but it does into additions. So slices of the inputs are added up first.
    inputs, scheme = weight.shape[INPUTS], weight.scheme
    pieces = inputs // (scheme.group if scheme.scales and scheme.group < inputs else math.gcd(inputs, 16))
    size = inputs // largest_divisor(pieces, AVX2_SLICES if has_only_avx2() and BITS[weight.kind] == 8 else MAX_SLICES)
    weight = regroup(weight, scheme.within(size))
    slices = (terms(x[:, at : at + size], cut(weight, INPUTS, at, at + size)) for at in range(0, inputs, size))
    # This rounds off one bit, and is here to keep the additions out of the library call that takes the sum.
    partial = lax.reduce_precision(functools.reduce(operator.add, slices), exponent_bits=8, mantissa_bits=22)
    return partial.reshape(*partial.shape[:2], -1).sum(axis=2)


def _by_strips(x: jax.Array, weight: Quantized) -> jax.Array:
    outputs, inputs = weight.shape
    height = min(outputs, max(64, len(x), STRIP_ENTRIES // inputs))
    count = -(-outputs // height)
    height = -(-outputs // count)

    def run_strip(strip: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(strip * height, outputs - height)  # the last may overlap the one before
        rows = along(OUTPUTS, functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=height), weight)
        return lax.dynamic_update_slice_in_dim(result, _widened_product(x, rows), start, axis=1)

    if count == 1:
        return _widened_product(x, weight)
    return lax.fori_loop(0, count, run_strip, jnp.zeros((len(x), outputs), jnp.float32))


def _widened_product(x: jax.Array, weight: Quantized) -> jax.Array:
    """It is cheaper to part the even and the odd inputs than to interleave their weights."""
    parts = [lax.optimization_barrier(part.reshape(len(weight), -1)) for part in planes(weight)]
    products = (project(x[:, index :: len(parts)], part) for index, part in enumerate(parts))
    return functools.reduce(operator.add, products)


def _output_scales(weight: Quantized) -> Float[Array, "1 outputs"]:
    return weight.scales[0].astype(jnp.float32)
