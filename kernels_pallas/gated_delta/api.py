"""The entry point of the delta rule's decoding step, and the choice of its back end."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import Backend, Choice, choose
from kernels_pallas.gated_delta import plain
from kernels_pallas.gated_delta.inputs import DeltaInputs


def select(request: str, device: Any, *, key_dim: int, value_dim: int) -> Choice:
    """The back end for these shapes on `device`. Raises if `request` names one that cannot run."""
    obstacle = None
    if key_dim not in (64, 128) or value_dim % 64:
        obstacle = f"the kernel takes keys of 64 or 128 and values in multiples of 64, not {key_dim} and {value_dim}"
    return choose("gated_delta_step", request, device, obstacle)


@functools.partial(jax.jit, static_argnames=("store", "backend"))
def delta_rule_step(
    inputs: DeltaInputs,
    states: Float[Array, "slots heads value_dim key_dim"],
    slots: Int[Array, " rows"],
    fresh: Bool[Array, " rows"],
    *,
    store: bool = True,
    backend: Backend = "plain",
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    """Folds a few tokens per row, `[rows, width]`, into a pool of states. No two rows may share a slot.

    A `fresh` row starts from zero whatever its slot holds. A row in slot -1 starts from zero and stores nothing.
    Without `store` the pool is only read, which is how drafts are verified.
    """
    if backend == "plain":
        return plain.step(inputs, states, slots, fresh, store)
    from kernels_pallas.gated_delta import mosaic_gpu  # slow to import, and needs a recent JAX

    return mosaic_gpu.step(inputs, states, slots, fresh, store, interpret=backend == "interpret")
