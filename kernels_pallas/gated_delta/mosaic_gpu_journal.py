"""A thread block's part of a `Journal`, for the decoding kernels of Gated DeltaNet and Mamba2."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import Journal


class Replay(NamedTuple):
    """The entries of one head of one row, in global and then in shared memory."""

    vectors: Any
    decays: Any
    vector_smem: Any
    decay_smem: Any
    ready: Any  # None on a card with no bulk copies
    length: jax.Array
    flushes: jax.Array

    @staticmethod
    def scratch_types(journal: Journal | None) -> list[Any]:
        if journal is None:
            return []
        buffers = [plgpu.SMEM(array.shape[2:], jnp.float32) for array in (journal.vectors, journal.decays)]
        return [*buffers, plgpu.Barrier() if hopper.has_bulk_copies() else None]

    @staticmethod
    def of(entries: list[Any], place: tuple[Any, Any], scratch: list[Any], row: Any, head: Any) -> "Replay":
        """`entries` and `place` are refs to the journal's first two fields and to its last two."""
        return Replay(*(ref.at[row, head] for ref in entries), *scratch, *(ref[0] for ref in place))

    def stores_state(self, resumes: jax.Array) -> jax.Array:
        """A row's first step must overwrite what its slot held."""
        return (self.flushes > 0) | ~resumes

    def fetch(self) -> None:
        """Every entry, so that nothing waits for the length."""
        hopper.start_copy(self.vectors, self.vector_smem, self.ready)

    def wait(self) -> None:
        for entry, decay in enumerate([self.decays[entry] for entry in range(self.decays.shape[0])]):
            self.decay_smem[entry] = decay
        plgpu.wait_gmem_to_smem(0) if self.ready is None else plgpu.barrier_wait(self.ready)

    def append(self, resumes: jax.Array, decay: jax.Array, update: jax.Array, key: jax.Array) -> None:
        """A row's first step is in its stored state already, so its entry changes nothing."""

        @pl.when(self.flushes == 0)
        def _() -> None:
            self.decays[self.length] = jnp.where(resumes, decay, 1)
            self.vectors[self.length, 0], self.vectors[self.length, 1] = jnp.where(resumes, update, 0), key
