"""Moves a loaded model to another mesh."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.core.devices import check_fits
from jaxinfer.core.validation import is_traced
from jaxinfer.models.decoder import Model, check_model, check_not_donated
from jaxinfer.models.spmd import check_one_host, check_weights, local_devices, placed_specs, sharding_on
from jaxinfer.models.weights import FusedWeights, device_bytes


def reshard(model: Model, mesh: Mesh | None) -> Model:
    """A copy of the model on another mesh, or with None on the default device.

    It goes one weight at a time through the host, since its sections may be joined on one mesh and apart on the other.
    """
    check_model(model)
    check_not_donated(model)
    check_one_host(model.mesh, "reshard reads a model")
    if is_traced(model):
        raise ValueError("reshard copies through the host, so call it outside jit.")
    check_weights(model)
    specs = placed_specs(model.config, mesh)
    check_fits(
        "A second copy of the model", device_bytes(specs, model.dtype), local_devices(mesh), "Use ji.load(mesh=)."
    )

    def is_sections(node: Any) -> bool:
        return isinstance(node, FusedWeights)

    def move(weight: Any, spec: Any) -> Any:
        if not is_sections(spec):
            return jax.device_put(np.asarray(weight), sharding_on(mesh, spec.partition))
        whole = np.concatenate(jax.device_get(weight.arrays), spec.axis)
        parts = np.split(whole, np.cumsum([part.shape[spec.axis] for part in spec.arrays[:-1]], dtype=int), spec.axis)
        return FusedWeights(tuple(map(move, parts, spec.arrays)), spec.axis)

    targets, structure = jax.tree.flatten(specs, is_leaf=is_sections)
    return jax.tree.unflatten(structure, list(map(move, jax.tree.leaves(model, is_leaf=is_sections), targets)))
