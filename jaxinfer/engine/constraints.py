"""Keeps track of the grammars whose tables are on the device, and packs the constraints of each step."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.plan import Needs
from jaxinfer.sampling.automata import Automata, Automaton, StackShape
from jaxinfer.sampling.constraints import Constraint, Constraints, Widths

_FREE = Constraint()


class ConstraintShapes(NamedTuple):
    widths: Widths
    stack: StackShape | None


class ConstraintSlots:
    """Lists and slots only grow, so that few programs are compiled."""

    def __init__(self) -> None:
        self._loaded: list[Automaton] = []
        self._shapes: ConstraintShapes | None = None

    def shapes_for(self, running: Sequence[Needs]) -> ConstraintShapes | None:
        """The shapes that the constraints will have once those of these requests are loaded."""
        if not (given := [each.widths for each in running if each.widths is not None]):
            return self._shapes
        widths, stack = self._shapes or (Widths(), None)
        if not {*(needed := _automata(running))} <= {*self._loaded}:
            stack = StackShape.of(needed, stack.slots if stack else 0)
        return ConstraintShapes(Widths(*map(max, widths, *given)), stack)

    def load(self, running: Sequence[Needs]) -> Automata | None:
        """The stack, if it is a new one."""
        shapes, needed, stack = self.shapes_for(running), _automata(running), None
        if shapes and shapes.stack and not {*needed} <= {*self._loaded}:
            stack, self._loaded = Automata.stack(needed, shapes.stack.slots), needed
        self._shapes = shapes
        return stack

    def pack(self, given: Sequence[Constraint | None], widths: Widths) -> Constraints:
        return Constraints.pack([one or _FREE for one in given], widths, self._loaded)


def _automata(running: Sequence[Needs]) -> list[Automaton]:
    return [*dict.fromkeys(each.automaton for each in running if each.automaton)]
