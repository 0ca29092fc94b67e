"""Which sequence holds which block of a pool, kept on the device and updated with no loop."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

NO_BLOCK = -1


@struct.dataclass
class BlockTable:
    """On its own it has no free blocks. The engine's steps get one in which the host has assigned all they need."""

    table: Int[Array, "seqs columns"]  # a sequence's blocks in order, with NO_BLOCK outside its live range
    num_held: Int[Array, " seqs"]  # the end of that range
    num_free: Int[Array, ""]

    def allocate(self, counts: Int[Array, " seqs"], max_count: int) -> "BlockTable":
        return self

    def drop(self, places: Bool[Array, "seqs columns"]) -> "BlockTable":
        return self


@struct.dataclass
class Blocks(BlockTable):
    """A block is in use while its reference count is positive. The free ones are `free_stack[:num_free]`."""

    ref_counts: Int[Array, " blocks"]
    free_stack: Int[Array, " blocks"]

    def allocate(self, counts: Int[Array, " seqs"], max_count: int) -> "Blocks":
        """Appends `counts` free blocks to each sequence. The planner has seen to it that they exist.

        The static bound `max_count` keeps the work independent of the sizes of the pool and of the table.
        """
        num_seqs, columns = self.table.shape
        nth = jnp.arange(max(2, max_count), dtype=jnp.int32)  # a scatter of one element costs a GPU three kernels
        taken = nth < counts[:, None]  # [seqs, nth]
        depth = (jnp.cumsum(counts) - counts)[:, None] + nth
        block = self.free_stack[jnp.maximum(self.num_free - 1 - depth, 0)]
        column = jnp.where(taken, self.num_held[:, None] + nth, columns)
        return Blocks(
            table=self.table.at[jnp.arange(num_seqs)[:, None], column].set(block, mode="drop"),
            num_held=self.num_held + counts,
            num_free=self.num_free - counts.sum(dtype=jnp.int32),
            ref_counts=self.ref_counts.at[jnp.where(taken, block, len(self.ref_counts))].set(1, mode="drop"),
            free_stack=self.free_stack,
        )

    @jax.jit
    def drop(self, places: Bool[Array, "seqs columns"]) -> "Blocks":
        """Takes the blocks in these places out of the table. One that others still hold stays in use."""
        num_blocks = len(self.ref_counts)
        dropped = jnp.where(places & (self.table != NO_BLOCK), self.table, num_blocks)
        ref_counts = self.ref_counts.at[dropped].add(-1, mode="drop")
        freed = (ref_counts == 0) & (self.ref_counts > 0)
        place = jnp.where(freed, self.num_free + jnp.cumsum(freed) - 1, num_blocks)
        return Blocks(
            table=jnp.where(places, NO_BLOCK, self.table),
            num_held=self.num_held,
            num_free=self.num_free + freed.sum(dtype=jnp.int32),
            ref_counts=ref_counts,
            free_stack=self.free_stack.at[place].set(jnp.arange(num_blocks, dtype=jnp.int32), mode="drop"),
        )


def all_free(num_seqs: int, columns: int, num_blocks: int) -> Blocks:
    return Blocks(
        table=jnp.full((num_seqs, columns), NO_BLOCK, jnp.int32),
        num_held=jnp.zeros(num_seqs, jnp.int32),
        num_free=jnp.asarray(num_blocks, jnp.int32),
        ref_counts=jnp.zeros(num_blocks, jnp.int32),
        free_stack=jnp.arange(num_blocks - 1, -1, -1, dtype=jnp.int32),
    )
