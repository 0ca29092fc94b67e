"""A grammar as a table: each token has a class, and a state and a class lead to the next state.

The first states are the same in all of them. They let a thinking model reason before the grammar applies.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxinfer.core.devices import check_fits, default_device
from jaxinfer.models.buckets import power_of_two

DEAD, MAY_THINK, THINKING, THOUGHT, START = range(5)
_TAIL = 3  # reasoning that closed before these last tokens of a prompt is that of an earlier turn
_SMALLEST = 256  # of a stack's states and classes, so that most schemas share one program


@dataclasses.dataclass(frozen=True, eq=False)
class Automaton:
    classes: Int[np.ndarray, " tokens"]  # the last is that of every id from there on
    transitions: Int[np.ndarray, "states classes"]
    is_final: Bool[np.ndarray, " states"]  # where a stop token may come, and only there


FREE = Automaton(np.zeros(1, np.int16), np.full((START + 1, 1), START, np.int16), np.ones(START + 1, bool))


class StackShape(NamedTuple):
    slots: int
    states: int
    classes: int
    tokens: int

    @staticmethod
    def of(each: Sequence[Automaton], min_slots: int = 0) -> "StackShape":
        each = [FREE, *each]
        states, classes = (
            max(_SMALLEST, power_of_two(size)) for size in np.max([one.transitions.shape for one in each], axis=0)
        )
        return StackShape(
            max(min_slots, power_of_two(len(each))), states, classes, max(len(one.classes) for one in each)
        )

    def arrays(self, make: Callable[[Any, Any], Any]) -> tuple[Any, Any, Any]:
        """The fields of an Automata, from their shapes and dtypes. Zeros lead to DEAD."""
        return make((self.slots, self.tokens), np.int16), make(self[:3], np.int16), make(self[:2], bool)


@struct.dataclass
class Automata:
    """Several, padded to one shape. Slot 0 allows everything."""

    classes: Int[Array, "slots tokens"]
    transitions: Int[Array, "slots states classes"]
    is_final: Bool[Array, "slots states"]

    @staticmethod
    def stack(each: Sequence[Automaton], min_slots: int = 0) -> "Automata":
        shape, advice = StackShape.of(each, min_slots), "Run fewer grammars at once, or smaller ones."
        check_fits(f"A table of {len(each)} grammars", 2 * math.prod(shape[:3]), [default_device()], advice)
        classes, transitions, is_final = shape.arrays(np.zeros)
        for slot, one in enumerate([FREE, *each]):
            states, kinds = one.transitions.shape
            classes[slot] = np.pad(one.classes, (0, classes.shape[1] - len(one.classes)), "edge")
            transitions[slot, :states, :kinds], is_final[slot, :states] = one.transitions, one.is_final
        return Automata(classes, transitions, is_final)

    def advance(self, slots: Int[Array, " rows"], states: Int[Array, " rows"], tokens: jax.Array) -> jax.Array:
        classes = self.classes.at[slots, tokens].get(mode="clip")
        return self.transitions[slots, states, classes].astype(jnp.int32)

    def allows(self, slots: jax.Array, states: jax.Array, is_stop: Bool[Array, "rows vocab"]) -> jax.Array:
        vocab = is_stop.shape[1]
        classes = self.classes[slots, :vocab]
        classes = jnp.pad(classes, ((0, 0), (0, vocab - classes.shape[1])), "edge").astype(jnp.int32)
        goes_on = jnp.take_along_axis(self.transitions[slots, states] != DEAD, classes, axis=1, mode="clip")
        return jnp.where(is_stop, self.is_final[slots, states][:, None], goes_on)


def first_state(tokens: Any, lengths: Any, markers: Any) -> Any:
    """After `[..., length]` prompts, given the `[..., 2]` tokens that open and close reasoning. NumPy or JAX."""
    ends = np.arange(1, tokens.shape[-1] + 1)
    is_marker = (tokens[..., None, :] == markers[..., None]) & (ends <= lengths[..., None, None])
    last = (is_marker * ends).max(axis=-1)
    is_open = last[..., 0] > last[..., 1]
    is_closed = ~is_open & (last[..., 1] > 0) & (last[..., 1] > lengths - _TAIL)
    return THINKING * is_open + START * is_closed + MAY_THINK * ~(is_open | is_closed)
