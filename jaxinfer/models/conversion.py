"""Moves weights to another mesh or another scheme, one at a time."""

import contextlib
import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.core.devices import check_fits
from jaxinfer.core.validation import is_traced
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, check_model, check_not_donated
from jaxinfer.models.quantization import with_quantization
from jaxinfer.models.spmd import beside_model, check_one_host, check_weights, local_devices, placed_specs, sharding_on
from jaxinfer.models.weights import ArraySpec, FusedWeights, WeightSpec, device_bytes
from jaxinfer.parallel.rules import Split, partition
from kernels_pallas.quantized import rounding
from kernels_pallas.quantized.weight import INPUTS, Weight, along, cut, is_quantized, map_arrays, regroup, widen


def reshard(model: Model, mesh: Mesh | None) -> Model:
    """Copies a model to another mesh, one weight at a time.

    Use it in the place of `jax.device_put`, because a model's leaves differ from mesh to mesh. It works outside `jit`
    only.

    Args:
        model: A `Model` that lies on one host.
        mesh: A mesh from `ji.make_mesh`, or None for the default device.

    Returns:
        A new `Model`. The old one stays, so both must fit in memory.

    Example:
        >>> ji.reshard(model, ji.make_mesh(tp=2)).mesh.size  # needs two devices
        2
    """
    check_whole(model)
    check_one_host(model.mesh, "reshard reads a model")
    if is_traced(model):
        raise ValueError("reshard moves the weights between devices, so call it outside jit.")
    size = device_bytes(placed_specs(model.config, mesh), model.dtype)
    check_fits("A second copy of the model", size, local_devices(mesh), "Use ji.load(mesh=).")
    return convert(model, model.config, mesh, move=True)


def quantize(model: Model, quantization: str) -> Model:
    """Quantises the matrices of a model's layers, or widens quantised ones again.

    It needs no calibration data. To quantise a model that would not fit in memory otherwise, pass `quantization=` to
    `ji.load` instead.

    Args:
        model: A `Model`. It is not changed.
        quantization: "fp8" or "int8" stores a weight in one byte, and "int4" in half of one. "int8" also takes the
            output matrix. "none" widens the matrices to the model's dtype.

    Returns:
        A `Model` that shares its other weights with `model`.

    Example:
        >>> small = ji.quantize(model, "int8")
        >>> small.num_parameters == model.num_parameters
        True
    """
    check_whole(model)
    config = with_quantization(model.config, quantization)
    if config == model.config:
        return model
    if not is_traced(model):
        specs = jax.tree.leaves(placed_specs(config, model.mesh))
        size = device_bytes(
            list(set(specs) - set(jax.tree.leaves(placed_specs(model.config, model.mesh)))), model.dtype
        )
        check_fits("The new copy of the matrices", size, local_devices(model.mesh), "Use ji.load(quantization=).")
    return convert(model, config, model.mesh)


def with_wide_head(model: Model) -> Model:
    """An MTP head is trained, and saved by itself, in the model's dtype."""
    config = model.config.with_schemes(model.config.schemes)
    return model if config == model.config else convert(model, config, model.mesh)


def convert(model: Model, config: ModelConfig, mesh: Mesh | None, *, move: bool = False) -> Model:
    """`config` may differ from the model's in its schemes. With `move`, every weight is copied."""
    specs = placed_specs(config, mesh)
    targets, structure = jax.tree.flatten(specs, is_leaf=is_fused)
    weights, sources = (
        jax.tree.leaves(_with_head_like(specs, each), is_leaf=lambda node: is_fused(node) or is_quantized(node))
        for each in (model._bare, placed_specs(model.config, model.mesh))
    )
    each = functools.partial(convert_weight, dtype=model.dtype, mesh=mesh, move=move or mesh != model.mesh)
    with contextlib.nullcontext() if is_traced(model) else jax.set_mesh(None):  # the caller's may be either of the two
        converted = jax.tree.unflatten(structure, list(map(each, weights, sources, targets)))
    return dataclasses.replace(converted, _adapter=beside_model(converted, model._adapter))


def convert_weight(weight: Any, source: Any, target: Any, *, dtype: Any, mesh: Mesh | None, move: bool = False) -> Any:
    """From what the spec `source` describes to what `target` does. Both may be FusedWeights."""
    if not is_fused(target):
        placed = _move(weight, dataclasses.replace(target, scheme=source.scheme), dtype, mesh) if move else weight
        return placed if source.scheme == target.scheme else recode(placed, target, dtype, mesh)
    # Sections that are joined in one of the two may be apart in the other.
    axis, arrays = target.axis - len(target.arrays[0].shape), []
    for spec, (start, stop) in zip(target.arrays, _runs(target), strict=True):
        parts = []
        for array, old, (first, last) in zip(weight.arrays, source.arrays, _runs(source), strict=True):
            if (low := max(start, first)) < (high := min(stop, last)):
                part, new = cut(array, axis, low - first, high - first), spec.run(target.axis, low - start, high - low)
                parts.append(convert_weight(part, old, new, dtype=dtype, mesh=mesh, move=move))
        arrays.append(parts[0] if len(parts) == 1 else _join(parts, axis, spec, dtype, mesh))
    return FusedWeights(tuple(arrays), target.axis)


def recode(weight: Weight, spec: WeightSpec, dtype: Any, mesh: Mesh | None) -> Weight:
    """Quantises or widens a weight that is already on the spec's devices."""
    spec.arrays(dtype)  # a refusal names the tensor, which the program leaves out so that all layers share it
    new = _recode(weight, dataclasses.replace(spec, pieces=()), dtype, mesh)
    return jax.block_until_ready(new)  # or wide weights would queue up behind the rounding


def is_fused(node: Any) -> bool:
    return isinstance(node, FusedWeights)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _recode(weight: Weight, spec: WeightSpec, dtype: Any, mesh: Mesh | None) -> Weight:
    inputs = spec.splits[INPUTS] or Split("inputs", spec.shape[INPUTS])

    def per_device(weight: Weight) -> Weight:
        """Of whole rows, so that the result is the same on every mesh."""
        new = widen(along(INPUTS, inputs.gather, weight), jnp.float32 if spec.scheme else dtype)
        if spec.scheme:
            new = regroup(rounding.quantize(new, spec.scheme, dtype), spec.placed_scheme())
        return along(INPUTS, inputs.own, new)

    if mesh is None:
        return per_device(weight)
    own = map_arrays(lambda axes, _: partition(spec.splits[axis] for axis in axes), weight)
    new = jax.tree.map(lambda array: array.partition, spec.arrays(dtype))
    return jax.shard_map(per_device, mesh=mesh, in_specs=(own,), out_specs=new, check_vma=False)(weight)


def _move(weight: Weight, spec: WeightSpec, dtype: Any, mesh: Mesh | None) -> Weight:
    regroups = is_quantized(weight) and weight.scheme != spec.placed_scheme()
    # Only from the host can an array reach other hosts, or the default device without being committed to it.
    if mesh is None or mesh.is_multi_process:
        weight = jax.tree.map(np.asarray, weight)
    return _put(regroup(weight, spec.placed_scheme()) if regroups else weight, spec, dtype, mesh)


def _join(parts: list[Weight], axis: int, spec: WeightSpec, dtype: Any, mesh: Mesh | None) -> Weight:
    joined = along(axis, lambda *arrays, axis: jnp.concatenate(arrays, axis), *parts)
    return joined if mesh is None else _put(joined, spec, dtype, mesh)


def _put(weight: Weight, spec: WeightSpec, dtype: Any, mesh: Mesh | None) -> Weight:
    def put(array: Any, place: ArraySpec) -> jax.Array:
        return jax.device_put(array, sharding_on(mesh, place.partition), may_alias=False)

    return jax.tree.map(put, weight, spec.arrays(dtype))


def _with_head_like(specs: Model, model: Model) -> Model:
    """A tied model's copy of its embedding may come or go."""
    return dataclasses.replace(model, head=None if specs.head is None else model._lm_head.weight)  # type: ignore[arg-type]


def _runs(specs: FusedWeights) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate((spec.shape[specs.axis] for spec in specs.arrays), initial=0)))


def check_whole(model: Model) -> None:
    check_model(model)
    check_not_donated(model)
    check_weights(model)
