"""Reads a weight from a checkpoint straight onto its shards, and turns weights back into tensors."""

import collections
import dataclasses
import math
from collections.abc import Container, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxinfer.checkpoint.tensors import Box, Tensors
from jaxinfer.models.conversion import recode
from jaxinfer.models.weights import ArraySpec, TensorSlice, WeightSpec, weights_of
from kernels_pallas.quantized.weight import INPUTS, Scheme, Weight, cut, regroup, widen

CHUNK_ENTRIES = 2**21  # read at a time, which bounds what a format holds while it converts them


def read_weight(spec: WeightSpec, tensors: Tensors, dtype: jnp.dtype, mesh: Mesh | None) -> Weight:
    """Tensors that are stored in the spec's scheme stay in it. Others pass through `dtype`."""
    if spec.scheme and any(tensors[piece.tensor].scheme != spec.scheme for piece in spec.pieces):
        return recode(read_weight(dataclasses.replace(spec, scheme=None), tensors, dtype, mesh), spec, dtype, mesh)
    if mesh is None:
        weight = jax.device_put(_read_shard(spec, tensors, dtype, tuple(slice(0, size) for size in spec.shape)))
        return jax.block_until_ready(weight)  # or host copies would queue up behind the transfers
    devices = collections.defaultdict(list)  # by shard
    for device, index in NamedSharding(mesh, spec.partition).addressable_devices_indices_map(spec.shape).items():
        devices[tuple(run.indices(size)[:2] for run, size in zip(index or (), spec.shape, strict=True))].append(device)
    shards = []
    for bounds, holders in devices.items():
        shard = _read_shard(spec, tensors, dtype, tuple(slice(*each) for each in bounds))
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in holders])

    def assemble(array: ArraySpec, *parts: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, array.partition), list(parts))

    return jax.tree.map(assemble, spec.arrays(dtype), *shards)


def as_tensors(
    specs: Any, weights: Any, only: Container[str] | None = None, wide: Container[str] = ()
) -> dict[str, Weight]:
    """The tensors from which `read_weight` would give these weights, or `only` some. Those in `wide` are widened."""
    tensors: dict[str, Weight] = {}
    for spec, weight in zip(jax.tree.leaves(specs), weights_of(weights), strict=True):
        if not (pieces := [piece for piece in spec.pieces if only is None or piece.tensor in only]):
            continue
        first, stop = min(each.start[0] for each in pieces), max(each.target[0].stop for each in pieces)
        if spec.scheme or stop - first == spec.shape[0]:
            array = jax.tree.map(_on_host, weight)
            array = regroup(array, spec.scheme) if spec.scheme else array
        else:  # a table of n-grams may be larger than the host's memory
            array = _rows_on_host(weight, first, stop)
            pieces = [piece._replace(start=(piece.start[0] - first, *piece.start[1:])) for piece in pieces]
        for piece in pieces:
            values, scheme = _view(array, piece.target), spec.scheme
            if piece.tensor in wide:
                values, scheme = widen(values), None
            if piece.tensor not in tensors:
                tensors[piece.tensor] = _empty(piece.tensor_shape, array.dtype, scheme)
            _copy(piece.transposed(values), _view(tensors[piece.tensor], piece.source))
    return tensors


def _read_shard(spec: WeightSpec, tensors: Tensors, dtype: jnp.dtype, box: Box) -> Weight:
    shard, scheme = spec, spec.scheme and spec.placed_scheme()
    for axis, run in enumerate(box):
        shard = shard.run(axis, run.start, run.stop - run.start)
    weight = _empty(shard.shape, spec.dtype(dtype), scheme)
    for rows, piece in _chunks(shard):
        if scheme:
            whole = regroup(tensors[piece.tensor].rows(piece.source[:-1]), scheme)
            values = cut(whole, INPUTS, piece.source[-1].start, piece.source[-1].stop)
        else:
            values = tensors[piece.tensor].read(piece.source)
        target = _view(cut(weight, -len(shard.shape), *rows), piece.target)
        _copy(piece.transposed(values), target)
    return weight


def _chunks(spec: WeightSpec) -> Iterator[tuple[tuple[int, int], TensorSlice]]:
    """Runs of the first axis, and the pieces of each."""
    step = max(1, CHUNK_ENTRIES // math.prod(spec.shape[1:]))
    for start in range(0, spec.shape[0], step):
        stop = min(start + step, spec.shape[0])
        yield from (((start, stop), piece) for piece in spec.run(0, start, stop - start).pieces)


def _view(weight: Weight, box: Box) -> Weight:
    for axis, run in enumerate(box, -len(box)):
        weight = cut(weight, axis, run.start, run.stop)
    return weight


def _copy(source: Weight, target: Weight) -> None:
    for values, place in zip(jax.tree.leaves(source), jax.tree.leaves(target), strict=True):
        place[...] = values


def _empty(shape: tuple[int, ...], dtype: jnp.dtype, scheme: Scheme | None) -> Weight:
    shapes = scheme.shapes(shape, dtype) if scheme else jax.ShapeDtypeStruct(shape, dtype)
    return jax.tree.map(lambda array: _aligned_empty(array.shape, array.dtype), shapes)


def _on_host(weight: Any) -> np.ndarray:
    """An array keeps its host copy for as long as it lives, so this asks a short-lived one on the same buffers."""
    if isinstance(weight, jax.Array):
        buffers = [shard.data for shard in weight.addressable_shards]
        weight = jax.make_array_from_single_device_arrays(weight.shape, weight.sharding, buffers)
    return np.asarray(weight)


def _rows_on_host(weight: Any, first: int, stop: int) -> np.ndarray:
    if not isinstance(weight, jax.Array):
        return weight[first:stop]
    rows = np.empty((stop - first, *weight.shape[1:]), weight.dtype)
    for shard in weight.addressable_shards:
        start, end, _ = shard.index[0].indices(len(weight))
        if shard.replica_id == 0 and (low := max(start, first)) < (high := min(end, stop)):
            own = lax.dynamic_slice_in_dim(shard.data, low - start, high - low)
            rows[low - first : high - first, *shard.index[1:]] = own
    return rows


def _aligned_empty(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """XLA's CPU device adopts a buffer that is aligned to 64 bytes, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
