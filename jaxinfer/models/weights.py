"""Describes each weight once. The loader, its checks and the random weights all read this description."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One leaf of a model: the named checkpoint tensors, joined along their first axis."""

    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    float32: bool = False  # whatever the model's dtype
    random_mean: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(shape[0] for _, shape in self.tensors), *self.tensors[0][1][1:])

    def dtype(self, model_dtype: jnp.dtype) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if self.float32 else model_dtype


def tensor(name: str, *shape: int, float32: bool = False, random_mean: float = 0.0) -> Any:
    """Typed as Any because it stands in a field that holds an array once the model is loaded."""
    return WeightSpec(((name, shape),), float32, random_mean)


def joined(shapes: dict[str, tuple[int, ...]]) -> Any:
    return WeightSpec(tuple(shapes.items()))


def count_parameters(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def count_bytes(specs: Any, model_dtype: jnp.dtype) -> int:
    return sum(math.prod(spec.shape) * spec.dtype(model_dtype).itemsize for spec in jax.tree.leaves(specs))
