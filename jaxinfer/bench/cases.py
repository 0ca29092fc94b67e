"""What the benchmark of an op has to know about one shape of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

# (inputs, state, index of the call in its chain) -> (output, state). The state is what the op updates in place.
Step = Callable[[Any, Any, int], tuple[jax.Array, Any]]


class Peer(NamedTuple):
    """The same work in another library."""

    name: str  # a function of torch_ops.py
    settings: dict[str, Any]  # its arguments


@dataclasses.dataclass(frozen=True)
class Case:
    shape: dict[str, Any]  # names the case in the report
    backend: str
    make: Callable[[jax.Array], tuple[Any, Any]]  # a random key -> (inputs, state)
    step: Step
    reference: Step
    max_error: float  # relative, in the output and in the state
    size: int  # bytes that a call must move
    calls: int  # in the timed chain: a few milliseconds' worth on an H100
    common: int = 0  # the last few inputs are the same for every layer, so a step works on them only once
    flops: int = 0  # of a call, where they can be its limit
    peer: Peer | None = None
