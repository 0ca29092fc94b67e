"""Making and checking a mesh of devices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.core.limits import MAX_MESH_AXIS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.parallel.data import DP
from jaxinfer.parallel.rules import AXES, MeshShape


def make_mesh(
    *, dp: int | None = None, ep: int = 1, tp: int = 1, dcp: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """Arranges devices in a mesh, which `ji.load`, `ji.reshard` and `LLM` split a model over.

    `ep` and `dcp` each have one special job, and everywhere else they split the weights as `tp` does. To try a mesh on
    a CPU, call `jax.config.update("jax_num_cpu_devices", 8)` before JAX's first use.

    Args:
        dp: Data parallelism: the number of copies of the model, which share out the rows of a batch. The mesh has this
            axis only if it is given.
        ep: Expert parallelism: the number of ranks that the experts are split over. It must divide their number.
        tp: Tensor parallelism: the number of ranks that heads, MLP units and the vocabulary are split over.
        dcp: Decode context parallelism: the number of ranks that the cached tokens of full attention are split over.
        devices: The devices to use, of which the first `dp * ep * tp * dcp` are taken. The default is those of all
            hosts.

    Returns:
        A `jax.sharding.Mesh`.

    Raises:
        ValueError: There are too few devices.

    Example:
        >>> dict(ji.make_mesh(tp=2, dcp=2).shape)  # needs four devices
        {'ep': 1, 'tp': 2, 'dcp': 2}
    """
    sizes = {} if dp is None else {DP: check_count(DP, dp, maximum=MAX_MESH_AXIS)}
    sizes |= dataclasses.asdict(MeshShape(ep, tp, dcp))
    count = math.prod(sizes.values())
    devices = jax.devices() if devices is None else np.ravel(np.array(devices, object)).tolist()
    if not all(hasattr(device, "platform") for device in devices) or len(set(devices)) < len(devices):
        raise ValueError(
            f"devices must be a list of different JAX devices, such as jax.devices(), not {quoted(devices)}."
        )
    if count > len(devices):
        raise ValueError(
            f"{_describe(sizes)} needs {count} devices, and there are {len(devices)}. Make {' * '.join(sizes)} at most "
            f"{len(devices)}, or get virtual CPU devices: jax.config.update('jax_num_cpu_devices', {count}) "
            "before JAX's first use, or --virtual-devices on the command line."
        )
    return Mesh(np.array(devices[:count]).reshape(*sizes.values()), tuple(sizes))


def mesh_shape(mesh: Mesh | None) -> MeshShape:
    """Of one dp rank. An axis that the mesh lacks has size 1."""
    if mesh is None:
        return MeshShape()
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, such as ji.make_mesh(tp=2), not {quoted(mesh)}.")
    for name, size in mesh.shape.items():
        if name not in (DP, *AXES) and size > 1:
            raise ValueError(f"The mesh has an axis {quoted(name)}. Its axes must be among {', '.join(AXES)} and {DP}.")
    return MeshShape(*(mesh.shape.get(axis, 1) for axis in AXES))


def describe_mesh(mesh: Mesh) -> str:
    return _describe({DP: mesh.shape[DP]} if DP in mesh.shape else {}, dataclasses.asdict(mesh_shape(mesh)))


def _describe(*sizes: dict[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for each in sizes for axis, size in each.items())
