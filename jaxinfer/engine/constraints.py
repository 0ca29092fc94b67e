"""Keeps the tables of the running requests' grammars on the device, and packs the constraints of each step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxinfer.sampling.automata import Automata, Automaton
from jaxinfer.sampling.constraints import Constraint, Constraints, Widths

_FREE = Constraint()


class ConstraintSlots:
    """Lists and slots only grow, so that few programs are compiled."""

    def __init__(self, load: Callable[[Automata], None]) -> None:
        self._load, self._widths = load, Widths()
        self._loaded: list[Automaton] = []
        self.shapes: Any = None  # of the stack

    def pack(self, given: Sequence[Constraint | None]) -> Constraints | None:
        if not any(given):
            return None
        each = [one or _FREE for one in given]
        self._widths = self._widths.fitting(each)
        needed = [*dict.fromkeys(one.automaton for one in each if one.automaton)]
        if not {*needed} <= {*self._loaded}:
            self._load(stack := Automata.stack(needed, self.shapes.classes.shape[0] if self.shapes else 0))
            self._loaded, self.shapes = needed, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), stack)
        return Constraints.pack(each, self._widths, self._loaded)
