"""Reads a weight from a checkpoint straight onto its shards, and turns weights back into tensors."""

import math
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinfer.checkpoint.formats.safetensors import StoredTensor
from jaxinfer.models.weights import WeightSpec


def read_weight(spec: WeightSpec, tensors: dict[str, StoredTensor], dtype: jnp.dtype, mesh: Mesh | None) -> jax.Array:
    def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        shard = spec
        for axis, run in enumerate(index or ()):
            start, stop, _ = run.indices(spec.shape[axis])
            shard = shard.run(axis, start, stop - start)
        array = _aligned_empty(shard.shape, spec.dtype(dtype))
        for piece in shard.pieces:
            values = tensors[piece.tensor].read(piece.source)
            array[piece.target] = values.T if piece.transposed else values
        return array

    if mesh is None:
        weight = jax.device_put(read_shard(None))
    else:
        weight = jax.make_array_from_callback(spec.shape, NamedSharding(mesh, spec.partition), read_shard)
    return weight.block_until_ready()  # or host copies would queue up behind the transfers


def as_tensors(specs: Any, weights: Any, only: Container[str] | None = None) -> dict[str, np.ndarray]:
    """The tensors from which `read_weight` would give these weights, or `only` some of them."""
    tensors: dict[str, np.ndarray] = {}
    for spec, weight in zip(jax.tree.leaves(specs), jax.tree.leaves(weights), strict=True):
        if not (pieces := [piece for piece in spec.pieces if only is None or piece.tensor in only]):
            continue
        array = _on_host(weight)
        for piece in pieces:
            tensor = tensors.setdefault(piece.tensor, np.empty(piece.tensor_shape, array.dtype))
            tensor[piece.source] = array[piece.target].T if piece.transposed else array[piece.target]
    return tensors


def _on_host(weight: Any) -> np.ndarray:
    """An array keeps its host copy for as long as it lives, so this asks a short-lived one on the same buffers."""
    if isinstance(weight, jax.Array):
        buffers = [shard.data for shard in weight.addressable_shards]
        weight = jax.make_array_from_single_device_arrays(weight.shape, weight.sharding, buffers)
    return np.asarray(weight)


def _aligned_empty(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """XLA's CPU device adopts a buffer that is aligned to 64 bytes, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
