"""Describes each weight once: its shape, its source in a checkpoint and how it is split over a mesh.

The loader and its checks, the random weights, the shardings and the placement report all read this description.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from jaxinfer.parallel.rules import Split, partition

Shape = tuple[int, ...]


class TensorSlice(NamedTuple):
    """A box of a weight that is copied from a box of a tensor. A tensor may lack the weight's first axis."""

    tensor: str
    tensor_shape: Shape
    tensor_start: Shape
    start: Shape
    shape: Shape
    transposed: bool = False  # if so, `tensor_start` too is in the order of the weight's axes

    @property
    def source(self) -> tuple[slice, ...]:
        return _box(self.tensor_start, self.shape)[:: -1 if self.transposed else 1][-len(self.tensor_shape) :]

    @property
    def target(self) -> tuple[slice, ...]:
        return _box(self.start, self.shape)


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """Stands in for an array until the model is loaded, which is why what makes one is typed as Any."""

    shape: Shape
    pieces: tuple[TensorSlice, ...]
    splits: tuple[Split | None, ...]
    float32: bool = False  # whatever the model's dtype
    random_mean: float = 0.0

    @property
    def partition(self) -> PartitionSpec:
        return partition(self.splits)

    @property
    def ways(self) -> int:
        return math.prod(split.ways for split in self.splits if split)

    def dtype(self, model_dtype: jnp.dtype) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if self.float32 else model_dtype

    def device_bytes(self, model_dtype: jnp.dtype) -> int:
        return math.prod(self.shape) * self.dtype(model_dtype).itemsize // self.ways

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
                pieces.append(TensorSlice(piece.tensor, piece.tensor_shape, tensor_start, *box, piece.transposed))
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


def transposed(name: str, *shape: int, **options: Any) -> Any:
    """A tensor of that shape, with its axes reversed."""
    spec = tensor(name, *shape[::-1], **options)
    return dataclasses.replace(spec, pieces=(spec.pieces[0]._replace(tensor_shape=shape, transposed=True),))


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
    Where it is split each section is an array of its own, so that each is split as far as its heads allow.
    """

    arrays: tuple[jax.Array, ...]
    axis: int = struct.field(pytree_node=False)

    @staticmethod
    def of(specs: Sequence[Any], axis: int = 0) -> "FusedWeights":
        is_split = any(spec.splits[axis] and spec.splits[axis].axes for spec in specs)
        return FusedWeights(tuple(specs) if is_split else (concatenate(specs, axis),), axis)

    def joined(self) -> jax.Array:
        return jnp.concatenate(self.arrays, self.axis)


def count_parameters(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def device_bytes(specs: Any, model_dtype: jnp.dtype) -> int:
    return sum(spec.device_bytes(model_dtype) for spec in jax.tree.leaves(specs))


def _box(start: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def _with(values: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])
