"""Asks NVIDIA's driver how much of a card is free. JAX tells only of its own pool, and with some allocators nothing."""

import ctypes
from typing import Any


def unclaimed_bytes(device: Any) -> int | None:
    """What no process has taken, or None if the driver does not say. On a MIG slice, that of the slice."""
    try:
        cuda, ordinal = ctypes.CDLL("libcuda.so.1"), device.local_hardware_id
    except (OSError, AttributeError):
        return None
    card, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    # Each call returns 0 for success. The primary context is the one that JAX has made, so this takes no memory.
    if cuda.cuDeviceGet(ctypes.byref(card), ordinal) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):
        return None
    failed = cuda.cuCtxPushCurrent_v2(context)
    if not failed:
        failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(card)
    return None if failed else free.value
