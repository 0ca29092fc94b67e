"""Keeps the tables of the running requests' grammars on the device, and packs the constraints of each step."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxinfer.sampling.automata import Automata, Automaton
from jaxinfer.sampling.constraints import Constraint, Constraints, Widths

_FREE = Constraint()


class ConstraintSlots:
    """Lists and slots only grow, so that few programs are compiled."""

    def __init__(self) -> None:
        self._widths = Widths()
        self._loaded: list[Automaton] = []
        self._stack: Automata | None = None

    def pack(self, given: Sequence[Constraint | None], sharding: Any) -> tuple[Constraints | None, Automata | None]:
        if not any(given):
            return None, None
        each = [one or _FREE for one in given]
        self._widths = self._widths.fitting(each)
        needed = [*dict.fromkeys(one.automaton for one in each if one.automaton)]
        if not {*needed} <= {*self._loaded}:
            stack = Automata.stack(needed, len(self._stack.classes) if self._stack else 0)
            self._stack, self._loaded = jax.device_put(stack, sharding), needed
        return Constraints.pack(each, self._widths, self._loaded), self._stack
