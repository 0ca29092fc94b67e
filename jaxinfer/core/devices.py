"""What the machine offers: its device, the memory left on it, and the dtype that suits it."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from jaxinfer.core import cuda_driver
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_traced
from jaxinfer.core.warning import warn

_DTYPES = ("float32", "bfloat16", "float16")
MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_AUTO_FLOAT32_SHARE = 0.75  # of free memory; larger weights would leave no room for a cache


def default_device() -> Any:
    chosen = getattr(jax.config, "jax_default_device")  # noqa: B009 (made at run time)
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def device_of(array: Any) -> Any:
    """Where `array` lives or, for a tracer or a bare shape, where it is expected to."""
    for leaf in jax.tree.leaves(array):  # a quantised one has several
        if isinstance(leaf, jax.Array) and not is_traced(leaf):
            return min(leaf.sharding.addressable_devices, key=operator.attrgetter("id"))
    return default_device()


def free_memory(devices: Sequence[Any]) -> int | None:
    """Bytes that each of a host's devices can still allocate, or None where they do not say."""
    if devices[0].platform == "cpu":  # virtual devices share the host's memory
        return min([psutil.virtual_memory().available, *_container_headroom()]) // len(devices)
    return min((free for free in map(_free_on, devices) if free is not None), default=None)


def _free_on(device: Any) -> int | None:
    stats = device.memory_stats() or {}
    unclaimed = cuda_driver.unclaimed_bytes(device) if device.platform == "gpu" else None
    if not stats.get("bytes_limit"):  # as under XLA_PYTHON_CLIENT_ALLOCATOR=platform, which has no pool
        return unclaimed
    # A pool that may grow counts in its limit what other processes hold.
    reach = stats["pool_bytes"] + unclaimed if unclaimed is not None and "pool_bytes" in stats else stats["bytes_limit"]
    return max(0, min(stats["bytes_limit"], reach) - stats["bytes_in_use"])


def _container_headroom() -> list[int]:
    cgroup = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return [int((cgroup / "memory.max").read_text()) - int(usage["anon"])]
    except (OSError, ValueError, KeyError):  # no cgroup, or its limit reads "max"
        return []


def format_bytes(size: float) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.1f} {unit}"


def check_fits(what: str, size: int, devices: Sequence[Any], advice: str) -> None:
    """`size` is the bytes on each device."""
    free, device = free_memory(devices), devices[0]
    if free is not None and size > free:
        if device.platform == "gpu":
            advice += f" Other processes may hold some of the GPU, and {MEMORY_FRACTION} sets JAX's share of it."
        raise ValueError(
            f"{what} needs {format_bytes(size)} on a device, and {device.device_kind} has {format_bytes(free)} free. "
            f"{advice}"
        )


def resolve_dtype(dtype: Any, devices: Sequence[Any], float32_bytes: int) -> jnp.dtype:
    """For "auto", float32 where bfloat16 is slow, memory permitting, and bfloat16 elsewhere."""
    if not (isinstance(dtype, str) and dtype == "auto"):
        return explicit_dtype(dtype)
    major, _, _ = str(getattr(devices[0], "compute_capability", "")).partition(".")
    slow_bfloat16 = devices[0].platform == "cpu" or (major.isdigit() and int(major) < 8)
    # Hosts differ in free memory, and must not differ in dtype.
    free = free_memory(devices) if jax.process_count() == 1 else None
    fits = free is None or float32_bytes <= _AUTO_FLOAT32_SHARE * free
    return jnp.dtype(jnp.float32 if slow_bfloat16 and fits else jnp.bfloat16)


def explicit_dtype(dtype: Any) -> jnp.dtype:
    try:
        if dtype is not None and jnp.dtype(dtype).name in _DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype={quoted(dtype)} is not one of {', '.join(_DTYPES)}.")


def warn_if_gpu_is_unused() -> None:
    """Stays quiet when the user has asked for the CPU."""
    cpu_on_purpose = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and not cpu_on_purpose and _has_nvidia_gpu():
        warn(
            "This machine has an NVIDIA GPU, but JAX runs on the CPU. Install the CUDA build with "
            "`pip install 'jax[cuda13]'` ('jax[cuda12]' for older drivers), or set JAX_PLATFORMS=cpu to stay there."
        )


def _has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so").exists()
