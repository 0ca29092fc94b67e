"""Runs a function of a model on the model's mesh.

The whole function goes under one `shard_map`. Weights and pools are split, everything else is replicated, and every
collective is one that a layer wrote. XLA's partitioner has no say, so it cannot gather a weight or a pool, and it makes
no difference whether the mesh's axes are Auto or Explicit.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jaxinfer.cache.groups import Cache, cache_partition
from jaxinfer.core.devices import default_device, device_of
from jaxinfer.core.validation import is_traced
from jaxinfer.models.adapter_layout import lay_out
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, model_specs
from jaxinfer.models.families.family import Published
from jaxinfer.models.weights import array_specs
from jaxinfer.parallel.mesh import mesh_shape

Function = TypeVar("Function", bound=Callable[..., Any])
WHOLE = PartitionSpec()


def on_mesh(function: Function) -> Function:
    """For `function(model, *arrays, **static)`. If its first array is a Cache, so is its first result."""

    @functools.wraps(function)
    def wrapper(model: Model, *arrays: Any, **static: Any) -> Any:
        if model.mesh is None:
            return function(lay_out(model), *arrays, **static)
        in_specs = [cache_partition(array) if isinstance(array, Cache) else WHOLE for array in arrays]
        has_cache = isinstance(arrays[0], Cache)
        if AxisType.Explicit in model.mesh.axis_types:  # there, shard_map does not move its inputs
            whole = NamedSharding(model.mesh, WHOLE)
            arrays = tuple(array if isinstance(array, Cache) else jax.device_put(array, whole) for array in arrays)
            model = dataclasses.replace(model, _adapter=jax.device_put(model._adapter, whole))
        weights = _weight_partition(model.config, model.mesh, model.dtype)

        def per_device(model: Model, *arguments: Any) -> tuple[Any, Any]:
            result = function(lay_out(model), *arguments, **static)
            return (result[0], result[1:]) if has_cache else (None, result)

        cache, rest = jax.shard_map(
            per_device,
            mesh=model.mesh,
            in_specs=(dataclasses.replace(weights, _adapter=jax.tree.map(lambda _: WHOLE, model._adapter)), *in_specs),
            out_specs=(in_specs[0] if has_cache else None, WHOLE),
            check_vma=False,  # kernels that update a pool in place need this
        )(model, *arrays)
        return (cache, *rest) if has_cache else rest

    return cast(Function, wrapper)


def placed_specs(config: ModelConfig, mesh: Mesh | None, stored: Any = (), published: Published = None) -> Model:
    return dataclasses.replace(model_specs(config, mesh_shape(mesh), stored, published), mesh=mesh)


def sharding_on(mesh: Mesh | None, partition: PartitionSpec) -> Sharding | None:
    return None if mesh is None else NamedSharding(mesh, partition)


def model_sharding(model: Model, partition: PartitionSpec = WHOLE) -> Sharding:
    return sharding_on(model.mesh, partition) or make_single_device_sharding(device_of(model.embedding))


def beside_model(model: Model, tree: Any) -> Any:
    """Moves the arrays that are committed to other devices than the model's, which `jit` would refuse."""
    if is_traced((model.embedding, tree)):
        return tree
    whole = model_sharding(model)

    def move(leaf: Any) -> Any:
        elsewhere = isinstance(leaf, jax.Array) and leaf.committed and leaf.sharding.device_set != whole.device_set
        return jax.device_put(leaf, whole) if elsewhere else leaf

    return jax.tree.map(move, tree)


def local_devices(mesh: Mesh | None) -> list[Any]:
    return [default_device()] if mesh is None else mesh.local_devices


def spans_hosts(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.size > len(mesh.local_devices)


def check_one_host(mesh: Mesh | None, what: str) -> None:
    if spans_hosts(mesh):
        raise ValueError(f"{what} on one host. On a mesh of several, use ji.load and ji.generate.")


def model_devices(model: Model) -> list[Any]:
    """The model's devices on this host."""
    return [device_of(model.embedding)] if model.mesh is None else model.mesh.local_devices


@functools.lru_cache(maxsize=16)
def _weight_partition(config: ModelConfig, mesh: Mesh, dtype: Any) -> Model:
    return jax.tree.map(lambda array: array.partition, array_specs(placed_specs(config, mesh), dtype))


def check_weights(model: Model) -> None:
    """That it has the weights which its config describes, and no others. Users can replace any part of a pytree."""
    if len(model.layers) != len(model.config.mixers):
        raise ValueError(
            f"The model has {len(model.layers)} layers, and its config, with {len(model.config.mixers)}, "
            "no longer describes it."
        )
    weights, specs = (
        {f"model{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (model._bare, array_specs(placed_specs(model.config, model.mesh), model.dtype))
    )
    for name in sorted(weights.keys() ^ specs.keys()):
        change = "added to this model" if name in weights else "taken from this model"
        raise ValueError(f"{name} was {change}, so its config no longer describes it.")
    for name, weight in weights.items():
        if (shape := list(np.shape(weight))) != list(specs[name].shape):
            raise ValueError(f"{name} has shape {shape}, and the config calls for {list(specs[name].shape)}.")
