"""Moves a loaded model to another mesh."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.devices import check_fits
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import local_devices, placed_specs, sharding_on
from jaxinfer.models.weights import Sections, device_bytes


def reshard(model: Model, mesh: Mesh | None) -> Model:
    """One weight at a time, through the host, because its sections may be joined on one mesh and apart on the other."""
    specs = placed_specs(model.config, mesh)
    check_fits(
        "A second copy of the model", device_bytes(specs, model.dtype), local_devices(mesh), "Use ji.load(mesh=)."
    )

    def is_sections(node: Any) -> bool:
        return isinstance(node, Sections)

    def move(weight: Any, spec: Any) -> Any:
        if not is_sections(spec):
            return jax.device_put(np.asarray(weight), sharding_on(mesh, spec.partition))
        whole = np.concatenate(jax.device_get(weight.arrays), spec.axis)
        parts = np.split(whole, np.cumsum([part.shape[spec.axis] for part in spec.arrays[:-1]], dtype=int), spec.axis)
        return Sections(tuple(map(move, parts, spec.arrays)), spec.axis)

    targets, structure = jax.tree.flatten(specs, is_leaf=is_sections)
    return jax.tree.unflatten(structure, list(map(move, jax.tree.leaves(model, is_leaf=is_sections), targets)))
