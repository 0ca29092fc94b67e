"""Moves a loaded model to another mesh."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.core.devices import check_fits
from jaxinfer.core.validation import is_traced
from jaxinfer.models.decoder import Model, check_model, check_not_donated
from jaxinfer.models.spmd import check_one_host, check_weights, local_devices, placed_specs, sharding_on
from jaxinfer.models.weights import FusedWeights, device_bytes


def reshard(model: Model, mesh: Mesh | None) -> Model:
    """A copy of the model on another mesh, or with None on the default device. It moves one weight at a time."""
    check_model(model)
    check_not_donated(model)
    check_one_host(model.mesh, "reshard reads a model")
    if is_traced(model):
        raise ValueError("reshard moves the weights between devices, so call it outside jit.")
    check_weights(model)
    specs = placed_specs(model.config, mesh)
    check_fits(
        "A second copy of the model", device_bytes(specs, model.dtype), local_devices(mesh), "Use ji.load(mesh=)."
    )

    # Only from the host can an array reach other hosts, or the default device without being committed to it.
    through_host = mesh is None or mesh.is_multi_process

    def is_fused(node: Any) -> bool:
        return isinstance(node, FusedWeights)

    def move(weight: Any, spec: Any) -> Any:
        if not is_fused(spec):
            source = np.asarray(weight) if through_host else weight
            return jax.device_put(source, sharding_on(mesh, spec.partition), may_alias=False)
        arrays, targets = weight.arrays, spec.arrays  # sections may be joined on one mesh and apart on the other
        if len(arrays) < len(targets):
            arrays = jnp.split(arrays[0], np.cumsum([each.shape[spec.axis] for each in targets[:-1]]), spec.axis)
        moved = tuple(map(move, arrays, itertools.cycle(targets)))
        if len(moved) > len(targets):
            moved = (move(jnp.concatenate(moved, spec.axis), targets[0]),)
        return FusedWeights(moved, spec.axis)

    targets, structure = jax.tree.flatten(specs, is_leaf=is_fused)
    with jax.set_mesh(None):  # the caller's may be either of the two
        return jax.tree.unflatten(structure, list(map(move, jax.tree.leaves(model, is_leaf=is_fused), targets)))
