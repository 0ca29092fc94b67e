"""Making and checking a mesh of devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.core.quoting import quoted
from jaxinfer.parallel.rules import AXES, MeshShape


def make_mesh(*, ep: int = 1, tp: int = 1, dcp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over the first ep * tp * dcp of `devices`, which defaults to those of all hosts.

    `ep` splits experts and `dcp` splits the tokens of full attention. Everything else is split over all three axes.
    """
    shape = MeshShape(ep, tp, dcp)
    devices = jax.devices() if devices is None else np.ravel(np.array(devices, object)).tolist()
    if not all(hasattr(device, "platform") for device in devices) or len(set(devices)) < len(devices):
        raise ValueError(
            f"devices must be a list of different JAX devices, such as jax.devices(), not {quoted(devices)}."
        )
    if shape.size > len(devices):
        raise ValueError(
            f"{shape.describe()} needs {shape.size} devices, and there are {len(devices)}. Make ep * tp * dcp at most "
            f"{len(devices)}, or get virtual CPU devices: jax.config.update('jax_num_cpu_devices', {shape.size}) "
            "before JAX's first use, or --virtual-devices on the command line."
        )
    return Mesh(np.array(devices[: shape.size]).reshape(shape.ep, shape.tp, shape.dcp), AXES)


def mesh_shape(mesh: Mesh | None) -> MeshShape:
    """An axis that the mesh lacks has size 1."""
    if mesh is None:
        return MeshShape()
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, such as ji.make_mesh(tp=2), not {quoted(mesh)}.")
    for name, size in mesh.shape.items():
        if name not in AXES and size > 1:
            raise ValueError(f"The mesh has an axis {quoted(name)}. Its axes must be among {', '.join(AXES)}.")
    return MeshShape(*(mesh.shape.get(axis, 1) for axis in AXES))
