"""Lets requests with different adapters share a batch. Each adapter gets a slot in one stack of factors."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import listed
from jaxinfer.core.validation import is_traced
from jaxinfer.models.adapter_layout import Factors
from jaxinfer.models.buckets import power_of_two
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


AdapterShapes = tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]  # each module, with those of its factors


class AdapterSlots:
    """The stack is made anew when an adapter arrives that is not in it. Its shapes decide what compiles."""

    def __init__(self) -> None:
        self._slots: dict[RequestAdapter | None, int] = {}
        self._shapes: AdapterShapes | None = None

    def shapes_for(self, running: Collection[RequestAdapter]) -> AdapterShapes | None:
        """The shapes that the stack will have once these adapters are loaded."""
        if self._slots.keys() >= set(running):
            return self._shapes
        count, shapes = power_of_two(len(running)), []
        for module in sorted({module for each in running for module in each.factors}):
            own = [each.factors[module] for each in running if module in each.factors]
            rank, inputs, outputs = max(each.a.shape[1] for each in own), own[0].a.shape[2], own[0].b.shape[1]
            shapes.append((module, (count, rank, inputs), (count, outputs, rank)))
        return tuple(shapes)

    def load(self, running: Collection[RequestAdapter]) -> dict[str, Factors] | None:
        """The stack, if it is a new one."""
        if self._slots.keys() >= set(running):
            return None
        self._shapes = self.shapes_for(running) or ()
        self._slots = {adapter: slot for slot, adapter in enumerate(running)}
        return {name: _stack([each.factors.get(name) for each in running], *shapes) for name, *shapes in self._shapes}

    def slots(self, by_sequence: Iterable[RequestAdapter | None]) -> np.ndarray:
        return np.array([self._slots[each] if each else NO_SLOT for each in by_sequence], np.int32)


def _stack(by_slot: list[Any], *shapes: tuple[int, ...]) -> Factors:
    """Zeros fill the slots of adapters that have a lower rank, or that leave this module alone."""
    a, b = (np.zeros(shape, next(filter(None, by_slot)).a.dtype) for shape in shapes)
    for slot, each in enumerate(by_slot):
        if each:
            a[slot, : each.a.shape[1]], b[slot, :, : each.b.shape[2]] = each.a[0], each.b[0]
    return Factors(a, b)  # type: ignore[arg-type]
