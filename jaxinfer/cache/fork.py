"""Turns one cached sequence into several that go on from it."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxinfer.cache.allocator import NO_BLOCK
from jaxinfer.cache.groups import Cache, Group


def fork(cache: Cache, copies: int) -> Cache:
    """Repeats each sequence in place. The copies share its full pages, and get their own of the block after those.

    The pools must have those blocks free, and no sequence may hold blocks past its length.
    """
    if copies == 1:
        return cache
    lengths = jnp.repeat(cache.lengths, copies)
    groups = {name: _fork_group(group, lengths, copies) for name, group in cache.groups.items()}
    return dataclasses.replace(cache, groups=groups, lengths=lengths)


def _fork_group(group: Group, lengths: Int[Array, " seqs"], copies: int) -> Group:
    blocks, seq, num_blocks = group.blocks, jnp.arange(len(lengths)), len(group.blocks.ref_counts)
    table, num_held = (jnp.repeat(each, copies, axis=0) for each in (blocks.table, blocks.num_held))
    is_copy, num_shared = seq % copies > 0, group.spec.full_blocks(lengths)
    needs_own = is_copy & (num_held > num_shared)
    source = table.at[seq, num_shared].get(mode="clip")

    num_held = jnp.where(is_copy, num_shared, num_held)
    table = jnp.where(jnp.arange(table.shape[1]) < num_held[:, None], table, NO_BLOCK)
    shared = jnp.where(is_copy[:, None] & (table != NO_BLOCK), table, num_blocks)
    blocks = blocks.replace(table=table, num_held=num_held, ref_counts=blocks.ref_counts.at[shared].add(1, mode="drop"))
    blocks = blocks.allocate(needs_own.astype(jnp.int32), 1)

    target = jnp.where(needs_own, blocks.table.at[seq, num_shared].get(mode="clip"), num_blocks)
    pools = jax.tree.map(lambda pool: pool.at[target].set(pool[jnp.maximum(source, 0)], mode="drop"), group.pools)
    return dataclasses.replace(group, blocks=blocks, pools=pools)


def first_sequences(cache: Cache, count: int) -> Cache:
    """An empty cache cut down to its first `count` sequences. Its pools keep their size."""
    cache = cache._with_blocks(
        lambda _, group: group.blocks.replace(table=group.blocks.table[:count], num_held=group.blocks.num_held[:count])
    )
    return dataclasses.replace(cache, lengths=cache.lengths[:count])
