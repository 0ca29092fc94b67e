"""Describes each weight once: its shape, its source in a checkpoint and how it is split over a mesh.

The loader and its checks, the random weights, the shardings and the placement report all read this description.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from jaxinfer.core.errors import CheckpointError
from jaxinfer.parallel.rules import Split, partition
from kernels_pallas.quantized.weight import BITS, Scheme, Weight, is_quantized, map_arrays

Shape = tuple[int, ...]
Schemes = tuple[tuple[str, Scheme], ...]  # of the matrices that are quantised, by role, such as "3.attention.query"


class TensorSlice(NamedTuple):
    """A box of a weight that is copied from a box of a tensor. A tensor may lack the weight's first axis."""

    tensor: str
    tensor_shape: Shape
    tensor_start: Shape
    start: Shape
    shape: Shape
    axes: Shape = ()  # the weight's axis that each of the tensor's is, if they differ. `tensor_start` has the weight's
    role: str = ""  # of a matrix that can be quantised; unlike the tensor's name, it is the same in every checkpoint

    @property
    def source(self) -> tuple[slice, ...]:
        box = _box(self.tensor_start, self.shape)
        return tuple(box[axis] for axis in self.axes) or box[-len(self.tensor_shape) :]

    @property
    def target(self) -> tuple[slice, ...]:
        return _box(self.start, self.shape)

    def transposed(self, values: Any) -> Any:
        """From the order of the tensor's axes to that of the weight's, or back: they are only ever exchanged."""
        return values.transpose(self.axes) if self.axes else values


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """A leaf of the model. A quantised weight has several."""

    shape: Shape
    dtype: jnp.dtype
    splits: tuple[Split | None, ...]

    @property
    def partition(self) -> PartitionSpec:
        return partition(self.splits)

    @property
    def device_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize // math.prod(split.ways for split in self.splits if split)


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """Stands in for a weight until the model is loaded, which is why what makes one is typed as Any."""

    shape: Shape
    pieces: tuple[TensorSlice, ...]
    splits: tuple[Split | None, ...]
    float32: bool = False  # whatever the model's dtype
    random_mean: float = 0.0
    scheme: Scheme | None = None

    @property
    def partition(self) -> PartitionSpec:
        return partition(self.splits)

    def dtype(self, model_dtype: jnp.dtype) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if self.float32 else model_dtype

    def arrays(self, model_dtype: jnp.dtype) -> Weight:
        """The weight, with an ArraySpec in the place of each array."""
        shapes: Any = jax.ShapeDtypeStruct(self.shape, self.dtype(model_dtype))
        if self.scheme:
            shapes = self.placed_scheme().shapes(self.shape, model_dtype)
        return map_arrays(lambda axes, x: ArraySpec(x.shape, x.dtype, tuple(self.splits[at] for at in axes)), shapes)

    def placed_scheme(self) -> Scheme:
        """Its scheme, where each device has its own copy of a scale that spans several."""
        assert self.scheme
        scheme, inputs, split = self.scheme, self.shape[-1], self.splits[-1]
        local = inputs // (split.ways if split else 1)
        may_span = scheme.group == inputs or scheme.kind == "fp8"  # these are few, so that copies cost little
        if local * BITS[scheme.kind] % 8 or (local % scheme.group and not may_span):
            advice = (
                f"Split its {split.count} {split.name} over fewer devices, or pass"
                if local < inputs and split
                else "Pass"
            )
            group = 2 if may_span else max(2, scheme.group)  # two codes may share a byte
            others = ", ".join(repr(kind) for kind in ("int8", "fp8") if kind != scheme.kind)  # its own would stay
            raise CheckpointError(
                f"{self.pieces[0].tensor} is {scheme.kind} in groups of {group} inputs, "
                f"which do not divide a device's {local}. {advice} quantization={others} or 'none'."
            )
        return scheme.within(local)

    def as_matrix(self, role: str, scheme: Scheme | None) -> Any:
        pieces = tuple(piece._replace(role=role) for piece in self.pieces)
        return dataclasses.replace(self, pieces=pieces, scheme=scheme)

    def split(self, axis: int, split: Split) -> Any:
        return dataclasses.replace(self, splits=_with(self.splits, axis, split))

    def run(self, axis: int, start: int, size: int) -> Any:
        """The slice `start : start + size` along an axis."""
        pieces = []
        for piece in self.pieces:
            low, high = max(start, piece.start[axis]), min(start + size, piece.start[axis] + piece.shape[axis])
            if low < high:
                tensor_start = _with(piece.tensor_start, axis, piece.tensor_start[axis] + low - piece.start[axis])
                box = _with(piece.start, axis, low - start), _with(piece.shape, axis, high - low)
                pieces.append(TensorSlice(piece.tensor, piece.tensor_shape, tensor_start, *box, piece.axes, piece.role))
        return dataclasses.replace(self, shape=_with(self.shape, axis, size), pieces=tuple(pieces))

    def cut(self, axis: int, sizes: Sequence[int]) -> list[Any]:
        return [self.run(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def in_sections(self, axis: int, sections: Sequence[tuple[int, Split]]) -> "FusedWeights":
        """Cut into runs of these sizes, each with its own split."""
        runs = self.cut(axis, [size for size, _ in sections])
        return FusedWeights.of([run.split(axis, by) for run, (_, by) in zip(runs, sections, strict=True)], axis)


def tensor(name: str, *shape: int, float32: bool = False, random_mean: float = 0.0) -> Any:
    origin = (0,) * len(shape)
    return WeightSpec(
        shape, (TensorSlice(name, shape, origin, origin, shape),), (None,) * len(shape), float32, random_mean
    )


def transposed(name: str, *shape: int, axis: int = 0, **options: Any) -> Any:
    """A tensor of that shape, with its last axis exchanged for another."""
    axes = _with(_with(tuple(range(len(shape))), axis, len(shape) - 1), len(shape) - 1, axis)
    spec = tensor(name, *(shape[each] for each in axes), **options)
    return dataclasses.replace(spec, pieces=(spec.pieces[0]._replace(tensor_shape=shape, axes=axes),))


def concatenate(specs: Sequence[WeightSpec], axis: int = 0) -> Any:
    pieces, size = [], 0
    for spec in specs:
        pieces += [piece._replace(start=_with(piece.start, axis, piece.start[axis] + size)) for piece in spec.pieces]
        size += spec.shape[axis]
    return dataclasses.replace(specs[0], shape=_with(specs[0].shape, axis, size), pieces=tuple(pieces))


def stacked(names: Sequence[str], *shape: int) -> Any:
    """Tensors of one shape, along a new first axis."""
    origin = (0,) * len(shape)
    pieces = tuple(
        TensorSlice(name, shape, (0, *origin), (index, *origin), (1, *shape)) for index, name in enumerate(names)
    )
    return WeightSpec((len(names), *shape), pieces, (None,) * (1 + len(shape)))


@struct.dataclass
class FusedWeights:
    """Weights that lie side by side, such as those of q, k and v.

    Where the axis is whole they are one array, because one large product streams faster than several small ones.
    Where it is split each section is an array of its own, so that each is split as far as its heads allow. So are
    sections that are quantised in different ways.
    """

    arrays: tuple[Weight, ...]
    axis: int = struct.field(pytree_node=False)

    @staticmethod
    def of(specs: Sequence[Any], axis: int = 0) -> "FusedWeights":
        is_split = any(spec.splits[axis] and spec.splits[axis].axes for spec in specs)
        if is_split or any(spec.scheme and spec.scheme.reordered for spec in specs):
            return FusedWeights(tuple(specs), axis)
        alike = itertools.groupby(specs, lambda spec: spec.scheme)
        return FusedWeights(tuple(concatenate(list(run), axis) for _, run in alike), axis)

    def joined(self) -> jax.Array:
        return jnp.concatenate(self.arrays, self.axis)


def weights_of(tree: Any) -> list[Weight]:
    """One for each WeightSpec."""
    return jax.tree.leaves(tree, is_leaf=is_quantized)


def count_parameters(tree: Any) -> int:
    return sum(math.prod(weight.shape) for weight in weights_of(tree))


def array_specs(specs: Any, model_dtype: jnp.dtype) -> Any:
    """A tree with the very structure of the model's."""
    return jax.tree.map(lambda spec: spec.arrays(model_dtype), specs)


def device_bytes(specs: Any, model_dtype: jnp.dtype) -> int:
    return sum(array.device_bytes for array in jax.tree.leaves(array_specs(specs, model_dtype)))


def _box(start: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def _with(values: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])
