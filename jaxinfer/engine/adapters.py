"""Lets requests with different adapters share a batch. Each adapter gets a slot in one stack of factors."""

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import listed
from jaxinfer.core.validation import is_traced
from jaxinfer.models.adapter_layout import Factors
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.low_rank import NO_SLOT
from jaxinfer.models.lora import Adapter, check_adapter, updates_of


@dataclasses.dataclass(frozen=True)
class RequestAdapter:
    """A copy on the host, so the caller may go on training its own. Two with equal values are one adapter."""

    digest: int
    factors: dict[str, Factors] = dataclasses.field(compare=False, repr=False)

    @staticmethod
    def of(model: Model, adapter: Adapter) -> "RequestAdapter":
        check_adapter(model, adapter)
        if is_traced(adapter):
            raise RequestError(
                "An LLM takes an adapter outside jit and grad. There, use ji.generate with ji.with_adapter."
            )
        if adapter.saved:
            raise RequestError(
                f"This adapter replaces whole tensors ({listed(sorted(adapter.saved))}), so it cannot share a batch. "
                "Give it an LLM of its own: ji.LLM(ji.with_adapter(model, adapter))."
            )
        factors, digest = jax.device_get(updates_of(adapter, model.dtype).factors), hashlib.sha256()
        for module, pair in factors.items():
            if not all(np.isfinite(array).all() for array in pair):  # a product would carry it to the other requests
                raise RequestError(f"The adapter's factors of {module} hold NaN or infinity in {model.dtype.name}.")
            digest.update(b"".join([f"{module}{pair.a.shape}".encode(), pair.a.tobytes(), pair.b.tobytes()]))
        return RequestAdapter(int.from_bytes(digest.digest()), factors)


class AdapterSlots:
    """The stack is made anew when an adapter arrives that is not in it. Its shapes decide what compiles."""

    def __init__(self, load: Callable[[dict[str, Factors]], None]) -> None:
        self._load = load
        self._slots: dict[RequestAdapter | None, int] = {}
        self.shapes: tuple[Any, ...] = ()

    def load(self, running: Collection[RequestAdapter]) -> None:
        if self._slots.keys() >= set(running):
            return
        count, modules = 1 << (len(running) - 1).bit_length(), {module for each in running for module in each.factors}
        stack = {module: _stack([each.factors.get(module) for each in running], count) for module in sorted(modules)}
        self._load(stack)
        self._slots = {adapter: slot for slot, adapter in enumerate(running)}
        self.shapes = tuple((module, factors.a.shape) for module, factors in stack.items())

    def slots(self, by_sequence: Sequence[RequestAdapter | None]) -> np.ndarray | None:
        if not any(by_sequence):
            return None
        return np.array([self._slots[each] if each else NO_SLOT for each in by_sequence], np.int32)


def _stack(by_slot: list[Any], count: int) -> Factors:
    """Zeros fill the slots of adapters that have a lower rank, or that leave this module alone."""
    first, rank = next(filter(None, by_slot)), max(each.a.shape[1] for each in by_slot if each)
    a = np.zeros((count, rank, first.a.shape[2]), first.a.dtype)
    b = np.zeros((count, first.b.shape[1], rank), first.b.dtype)
    for slot, each in enumerate(by_slot):
        if each:
            a[slot, : each.a.shape[1]], b[slot, :, : each.b.shape[2]] = each.a[0], each.b[0]
    return Factors(a, b)  # type: ignore[arg-type]
