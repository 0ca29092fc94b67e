"""Starts a `Journal`, and stores what is left in one. The mixer's kernel does the rest."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.gated_delta.inputs import DIM, Journal


def empty_journal(rows: int, heads: int, entries: int) -> Journal:
    """It is not cleared, since only the entries below its length are ever used."""
    return Journal(*(lax.empty((rows, heads, entries, *shape), jnp.float32) for shape in ((2, DIM), ())))


@jax.jit
def flush_row(
    states: Float[Array, "slots heads value_dim key_dim"],
    journal: Journal,
    row: Int[Array, ""],
    slot: Int[Array, ""],
    length: Int[Array, ""],
) -> Float[Array, "slots heads value_dim key_dim"]:
    """Folds the row's first `length` entries into the state in its slot."""
    state, vectors, decays = states[slot], journal.vectors[row], journal.decays[row]
    for entry in range(decays.shape[1]):
        update, key = vectors[:, entry, 0, : state.shape[1], None], vectors[:, entry, 1, None, :]
        state = jnp.where(entry < length, state * decays[:, entry, None, None] + update * key, state)
    # Read and written in one fusion, the whole pool might be copied.
    return lax.dynamic_update_index_in_dim(states, lax.optimization_barrier(state), slot, 0)
