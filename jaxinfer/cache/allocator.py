"""Which sequence holds which block of a pool, kept on the device and updated with no loop."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

NO_BLOCK = -1


@struct.dataclass
class Blocks:
    """A block is in use while its reference count is positive. The free ones are `free_stack[:num_free]`."""

    table: Int[Array, "seqs columns"]  # a sequence's blocks in order, then NO_BLOCK
    num_held: Int[Array, " seqs"]
    ref_counts: Int[Array, " blocks"]
    free_stack: Int[Array, " blocks"]
    num_free: Int[Array, ""]


def all_free(num_seqs: int, columns: int, num_blocks: int) -> Blocks:
    return Blocks(
        table=jnp.full((num_seqs, columns), NO_BLOCK, jnp.int32),
        num_held=jnp.zeros(num_seqs, jnp.int32),
        ref_counts=jnp.zeros(num_blocks, jnp.int32),
        free_stack=jnp.arange(num_blocks - 1, -1, -1, dtype=jnp.int32),
        num_free=jnp.asarray(num_blocks, jnp.int32),
    )


def allocate(blocks: Blocks, counts: Int[Array, " seqs"], max_count: int) -> Blocks:
    """Appends `counts` free blocks to each sequence. The planner has seen to it that they exist.

    The static bound `max_count` keeps the work independent of the sizes of the pool and of the table.
    """
    num_seqs, columns = blocks.table.shape
    nth = jnp.arange(max(2, max_count), dtype=jnp.int32)  # a scatter of one element costs a GPU three kernels
    taken = nth < counts[:, None]  # [seqs, nth]
    depth = (jnp.cumsum(counts) - counts)[:, None] + nth
    block = blocks.free_stack[jnp.maximum(blocks.num_free - 1 - depth, 0)]
    column = jnp.where(taken, blocks.num_held[:, None] + nth, columns)
    return Blocks(
        table=blocks.table.at[jnp.arange(num_seqs)[:, None], column].set(block, mode="drop"),
        num_held=blocks.num_held + counts,
        ref_counts=blocks.ref_counts.at[jnp.where(taken, block, len(blocks.ref_counts))].set(1, mode="drop"),
        free_stack=blocks.free_stack,
        num_free=blocks.num_free - counts.sum(dtype=jnp.int32),
    )


@jax.jit
def release(blocks: Blocks, seqs: Bool[Array, " seqs"]) -> Blocks:
    """Drops the references of the marked sequences. A block that others still hold stays in use."""
    num_blocks = len(blocks.ref_counts)
    dropped = jnp.where(seqs[:, None] & (blocks.table != NO_BLOCK), blocks.table, num_blocks)
    ref_counts = blocks.ref_counts.at[dropped].add(-1, mode="drop")
    freed = (ref_counts == 0) & (blocks.ref_counts > 0)
    place = jnp.where(freed, blocks.num_free + jnp.cumsum(freed) - 1, num_blocks)
    return Blocks(
        table=jnp.where(seqs[:, None], NO_BLOCK, blocks.table),
        num_held=jnp.where(seqs, 0, blocks.num_held),
        ref_counts=ref_counts,
        free_stack=blocks.free_stack.at[place].set(jnp.arange(num_blocks, dtype=jnp.int32), mode="drop"),
        num_free=blocks.num_free + freed.sum(dtype=jnp.int32),
    )
