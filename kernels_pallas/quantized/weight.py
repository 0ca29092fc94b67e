"""A quantised matrix, in the few forms that every file format converts to without loss.

    weight = (code - zero) * scales - minima

All of this takes NumPy arrays as well as JAX's, so the loader and the device agree on what a weight is.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Kind = Literal["fp8", "int8", "int4", "fp4"]
BITS = {"fp8": 8, "int8": 8, "int4": 4, "fp4": 4}
EXPERTS, OUTPUTS, INPUTS = -3, -2, -1  # a weight's axes


class Factor(NamedTuple):
    """An array with an entry for each output and each group of inputs."""

    dtype: str
    group: int  # inputs


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The form of a quantised matrix. Its fields are those of `Quantized`."""

    kind: Kind
    scales: tuple[Factor, ...]
    zeros: bool = False
    minima: tuple[Factor, ...] = ()
    reordered: bool = False

    @property
    def group(self) -> int:
        return self.scales[0].group

    def suits_steps_of(self, inputs: int) -> bool:
        """Whether each run of so many inputs holds whole groups, or lies inside one."""
        return all(inputs % group == 0 or group % inputs == 0 for _, group in self.scales + self.minima)

    def within(self, inputs: int) -> "Scheme":
        """With groups so small that none reaches from one run of so many inputs into the next."""
        scales, minima = (
            tuple(Factor(dtype, math.gcd(group, inputs)) for dtype, group in factors)
            for factors in (self.scales, self.minima)
        )
        return dataclasses.replace(self, scales=scales, minima=minima)

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> "Quantized":
        """A weight of that shape and dtype, with a ShapeDtypeStruct for each array."""
        *experts, outputs, inputs = shape

        def array(dtype: str, group: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*experts, inputs // group, outputs), jnp.dtype(dtype))

        return Quantized(
            codes=jax.ShapeDtypeStruct((*experts, outputs, inputs * BITS[self.kind] // 8), code_dtype(self.kind)),
            scales=tuple(array(*factor) for factor in self.scales),
            zeros=array("int8", self.group) if self.zeros else None,
            minima=tuple(array(*factor) for factor in self.minima),
            order=jax.ShapeDtypeStruct((*experts, inputs), jnp.int32) if self.reordered else None,
            kind=self.kind,
            dtype=jnp.dtype(dtype),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Quantized:
    """Stands for a matrix `[outputs, inputs]` in `dtype`, or for one for each expert.

    `scales` and `minima` are each a product of arrays `[groups, outputs]`, with the finest groups first. That is how
    GGUF and NVFP4 keep their scales small. The outputs come last because a kernel reads one group of many outputs.
    """

    codes: Any  # [outputs, bytes]. Integers are signed; of two codes in a byte, the first is the low one
    scales: tuple[Any, ...]
    zeros: Any = None  # [groups, outputs] of int8. Where there are minima instead, the zero is the lowest code
    minima: tuple[Any, ...] = ()
    order: Any = None  # [inputs]: the input that each column takes, where GPTQ has sorted them into groups
    kind: Kind = dataclasses.field(kw_only=True, metadata={"static": True})
    dtype: Any = dataclasses.field(kw_only=True, default=np.dtype(np.float32), metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // BITS[self.kind]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def scheme(self) -> Scheme:
        scales, minima = (
            tuple(Factor(array.dtype.name, self.shape[INPUTS] // array.shape[-2]) for array in arrays)
            for arrays in (self.scales, self.minima)
        )
        return Scheme(self.kind, scales, self.zeros is not None, minima, self.order is not None)

    @property
    def has_only_output_scales(self) -> bool:
        """Then they can wait until after a product."""
        return self.zeros is None and [array.shape[-2] for array in self.scales + self.minima] == [1]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        shape = f", {list(self.shape)}" if hasattr(self.codes, "shape") else ""
        return f"Quantized({self.kind}{shape}, {self.dtype})"


Weight = Any  # an array or a Quantized


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def code_dtype(kind: str) -> np.dtype:
    """Floats are held as their bits, since XLA's CPU back end converts a whole FP8 array to take any part of it."""
    return np.dtype(np.int8 if kind == "int8" else np.uint8)


def lowest_code(kind: str) -> int:
    return -(2 ** (BITS[kind] - 1))


def map_arrays(function: Callable[..., Any], weight: Weight, *others: Weight) -> Weight:
    """`function(axes, *arrays)` for each array of the weights. `axes` lists which of a weight's axes it has."""
    if not is_quantized(weight):
        return function(tuple(range(-len(weight.shape), 0)), weight, *others)
    experts, fields = (EXPERTS,) * (weight.ndim - 2), {}
    for name in ("codes", "scales", "zeros", "minima", "order"):
        axes = {"codes": (OUTPUTS, INPUTS), "order": (INPUTS,)}.get(name, (INPUTS, OUTPUTS))
        arrays = (getattr(each, name) for each in (weight, *others))
        fields[name] = jax.tree.map(functools.partial(function, experts + axes), *arrays)
    return dataclasses.replace(weight, **fields)


def along(axis: int, function: Callable[..., Any], weight: Weight, *others: Weight) -> Weight:
    """`function(*arrays, axis=)` for each array that has this axis of the weights, which counts from the end."""

    def apply(axes: tuple[int, ...], *arrays: Any) -> Any:
        return function(*arrays, axis=axes.index(axis)) if axis in axes else arrays[0]

    return map_arrays(apply, weight, *others)


def cut(weight: Weight, axis: int, start: int, stop: int) -> Weight:
    """A slice. One of the inputs must hold whole groups."""
    size = weight.shape[axis]

    def run(array: Any, axis: int) -> Any:
        return array[(slice(None),) * axis + (slice(*(end * array.shape[axis] // size for end in (start, stop))),)]

    return weight if (start, stop) == (0, size) else along(axis, run, weight)


def regroup(weight: Quantized, scheme: Scheme) -> Quantized:
    """With the groups of `scheme`. They may be larger than the weight's own only where its entries repeat."""

    def resample(array: Any, factor: Factor) -> Any:
        own = weight.shape[INPUTS] // array.shape[-2]
        common = math.gcd(own, factor.group)
        return (array if own == common else array.repeat(own // common, axis=-2))[..., :: factor.group // common, :]

    return dataclasses.replace(
        weight,
        scales=tuple(map(resample, weight.scales, scheme.scales)),
        zeros=None if weight.zeros is None else resample(weight.zeros, scheme.scales[0]),
        minima=tuple(map(resample, weight.minima, scheme.minima)),
    )


def pack_nibbles(codes: Any) -> Any:
    """Pairs of integers along the last axis, as bytes."""
    nibbles = codes.astype(np.uint8) & 15
    return nibbles[..., ::2] | (nibbles[..., 1::2] << 4)


def decode(codes: Any, kind: str) -> list[Any]:
    """Their values in f32, as one array or, for 4 bits, as those of the even and of the odd inputs."""
    signed = codes.view(np.int8)
    if kind == "int8":
        return [signed.astype(np.float32)]
    if kind == "int4":
        return [(high >> 4).astype(np.float32) for high in (signed << 4, signed)]
    if kind == "fp8":
        return [_small_float(signed, exponent_bits=4, mask=0xBF80)]
    return [_small_float(high, exponent_bits=2, mask=0x8E00) for high in (signed << 4, signed)]


def _small_float(high_bits: Any, exponent_bits: int, mask: int) -> Any:
    """Put in the places of a float16, the bits give the value but for the exponent's bias. CPUs convert those fast."""
    half = (high_bits.astype(np.int16) << (3 + exponent_bits)) & np.uint16(mask).view(np.int16)
    return half.view(np.float16).astype(np.float32) * 2.0 ** (16 - 2 ** (exponent_bits - 1))


def planes(weight: Quantized) -> list[Any]:
    """The weight's values in f32, laid out as `decode` gives them, each as `[outputs, groups, inputs]`."""
    if not weight.scales:
        return decode(weight.codes[..., None, :], weight.kind)
    fine = regroup(weight, weight.scheme.within(weight.scheme.group))

    def product(arrays: Any) -> Any:
        return functools.reduce(operator.mul, (array.astype(np.float32) for array in arrays)).mT[..., None]

    def values(codes: Any) -> Any:
        if fine.zeros is not None:
            codes = codes - product([fine.zeros])
        if fine.minima:
            return (codes - lowest_code(fine.kind)) * product(fine.scales) - product(fine.minima)
        return codes * product(fine.scales)

    grouped = fine.codes.reshape(*fine.shape[:-1], fine.scales[0].shape[-2], -1)
    return list(map(values, decode(grouped, fine.kind)))


def widen(weight: Weight, dtype: DTypeLike | None = None) -> Any:
    """The array that a quantised weight stands for. An array stays as it is."""
    if not is_quantized(weight):
        return weight
    xp = np if isinstance(weight.codes, np.ndarray) else jnp
    first, *odd = planes(weight)
    # A choice, since XLA writes a stack on a GPU one entry at a time.
    values = (xp.where(np.array([True, False]), first[..., None], odd[0][..., None]) if odd else first).reshape(
        weight.shape
    )
    if weight.order is not None:
        values = xp.take_along_axis(values, xp.argsort(weight.order)[..., None, :], axis=-1)
    return values.astype(dtype or weight.dtype)
