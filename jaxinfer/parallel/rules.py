"""The one table from logical axes to mesh axes, for weights and cache alike. Nothing here needs a device."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxinfer.core.limits import MAX_MESH_AXIS
from jaxinfer.core.validation import check_count

AXES = ("ep", "tp", "dcp")

# Each mesh axis has one special job, and elsewhere acts as tensor parallelism.
RULES: dict[str, tuple[str, ...]] = {
    "vocabulary entries": AXES,
    "MLP units": AXES,
    "draft inputs": AXES,
    "attention heads": AXES,
    "recurrent heads": AXES,  # a state has no token axis, so to it dcp is one more tensor axis
    "cached heads": ("ep", "tp"),
    "page tokens": ("dcp",),
    "experts": ("ep",),
    "expert units": ("tp", "dcp"),
}


@dataclasses.dataclass(frozen=True)
class Split:
    """`count` things dealt out in `ways` equal runs over some mesh axes, the first of which varies slowest.

    Its methods are for code under `shard_map`. With no axes they do nothing, so one device runs the same code.
    """

    name: str
    count: int
    axes: tuple[str, ...] = ()
    ways: int = 1
    of_keys: bool = False  # whether these are the key heads among `name`

    @property
    def local(self) -> int:
        return self.count // self.ways

    def index(self) -> jax.Array:
        return lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.axes) if self.axes else x

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.all_gather(x, self.axes, axis=axis % x.ndim, tiled=True) if self.axes else x

    def own(self, x: jax.Array, axis: int) -> jax.Array:
        """This device's run of a whole array."""
        size = x.shape[axis] // self.ways
        return lax.dynamic_slice_in_dim(x, self.index() * size, size, axis % x.ndim) if self.axes else x

    def within(self, coarser: "Split") -> "Split":
        """What this split does to one run of a split whose axes are its first ones."""
        return Split(self.name, coarser.local, self.axes[len(coarser.axes) :], self.ways // coarser.ways)


def partition(splits: Iterable[Split | None]) -> PartitionSpec:
    return PartitionSpec(*(split.axes if split and split.axes else None for split in splits))


@dataclasses.dataclass(frozen=True)
class HeadSplit:
    """Heads in groups that share a key head. With more devices than key heads, several devices use the same one."""

    heads: Split
    keys: Split  # over the first of the heads' axes

    @property
    def local_keys(self) -> int:
        return max(1, self.keys.count // self.heads.ways)

    @property
    def local_group(self) -> int:
        """How many of a device's heads read one key head."""
        return self.heads.local // self.local_keys

    @property
    def uses_all_its_keys(self) -> bool:
        """Whether a device's heads read every key head whose weights it holds."""
        return self.local_keys == self.keys.local

    def keys_in_use(self, keys: jax.Array, axis: int) -> jax.Array:
        """Of the key heads whose weights this device holds, those that its own heads read."""
        if self.uses_all_its_keys:
            return keys
        key = self.heads.index() // (self.heads.ways // self.keys.count)
        return lax.dynamic_slice_in_dim(keys, key % self.keys.local, 1, axis % keys.ndim)


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """A dimension is split over the largest set of its rule's axes that divides it, and replicated over the rest."""

    ep: int = 1
    tp: int = 1
    dcp: int = 1

    def __post_init__(self) -> None:
        for axis in AXES:
            object.__setattr__(self, axis, check_count(axis, getattr(self, axis), maximum=MAX_MESH_AXIS))

    @property
    def size(self) -> int:
        return self.ways(AXES)

    def ways(self, axes: Iterable[str]) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def describe(self, axes: Iterable[str] = AXES) -> str:
        return ", ".join(f"{axis}={getattr(self, axis)}" for axis in axes)

    def split(self, name: str, count: int) -> Split:
        return self._widest(Split(name, count), RULES[name])

    def refine(self, coarse: Split, name: str) -> Split:
        """Splits each run again, over the axes that the rule for `name` adds."""
        added = [axis for axis in RULES[name] if axis not in RULES[coarse.name]]
        return self._widest(dataclasses.replace(coarse, name=name), added)

    def split_heads(self, name: str, heads: int, key_heads: int) -> HeadSplit:
        """No device's heads may straddle part of a group, so the ways and the key heads must divide one another."""

        def suits(ways: int) -> bool:
            return heads % ways == 0 and (key_heads % ways == 0 or ways % key_heads == 0)

        axes = next(axes for axes in self._subsets(RULES[name]) if suits(self.ways(axes)))
        keys = self._widest(Split(name, key_heads, of_keys=True), axes)
        ordered = keys.axes + tuple(axis for axis in axes if axis not in keys.axes)
        return HeadSplit(Split(name, heads, ordered, self.ways(axes)), keys)

    def _widest(self, start: Split, candidates: Iterable[str]) -> Split:
        axes = next(axes for axes in self._subsets(candidates) if start.local % self.ways(axes) == 0)
        return dataclasses.replace(start, axes=start.axes + axes, ways=start.ways * self.ways(axes))

    def _subsets(self, axes: Iterable[str]) -> Iterator[tuple[str, ...]]:
        """From the most devices down to the empty set."""
        real = [axis for axis in axes if getattr(self, axis) > 1]
        subsets = (subset for size in range(len(real) + 1) for subset in itertools.combinations(real, size))
        return iter(sorted(subsets, key=self.ways, reverse=True))


def divisors(number: int) -> str:
    return ", ".join(str(value) for value in range(1, number + 1) if number % value == 0)
