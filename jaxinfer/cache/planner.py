"""Works out every block that a step will write, before it writes any."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.cache.groups import Cache, Group, check_is_cache
from jaxinfer.core import display
from jaxinfer.core.quoting import quoted
from jaxinfer.core.status import Status, first_failure
from jaxinfer.core.validation import integer_array, is_traced


@struct.dataclass
class BlockPlan:
    """The blocks of a cache that a step needs, from `ji.plan_blocks` or `Generation.plan`.

    Attributes:
        needed: By group name, the blocks that each sequence needs in all: for what is cached, what is new and the
            lookahead.
        missing: By group name, how many of those each sequence does not hold yet.
        status: A `Status` for each sequence: `OK`, `INVALID_LENGTH`, `TOO_LONG` or `OUT_OF_BLOCKS`.
    """

    needed: dict[str, Int[Array, " seqs"]]
    missing: dict[str, Int[Array, " seqs"]]
    status: Int[Array, " seqs"]

    def __repr__(self) -> str:
        return display.line(self, "needed", "missing", "status")

    def _repr_html_(self) -> str:
        rows = (
            [name, display.brief(each), display.brief(self.missing.get(name))] for name, each in self.needed.items()
        )
        table = display.Table(["group", "blocks needed", "not held yet"], rows, len(self.needed))
        return display.card("BlockPlan", display.fields_of(self, "status"), table)


def plan_blocks(cache: Cache, num_new_tokens: Any, *, lookahead: Any = 0) -> BlockPlan:
    """Works out how many blocks of a cache more tokens would need, and whether there are enough. It allocates nothing.

    Free blocks go to the sequences in order, and a sequence gets all that it lacks or nothing.

    Args:
        cache: A `Cache`.
        num_new_tokens: The tokens to be added: one number for all sequences, or one for each.
        lookahead: The positions after those that may be written too, as by a drafter. It is one number, one for each
            sequence, or a dict of those by group name. It counts even with no new token, and is capped at the maximum
            length.

    Returns:
        A `BlockPlan`.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128, page_size=64)
        >>> ji.plan_blocks(cache, [10, 64], lookahead=1).missing["full_attention"].tolist()
        [1, 2]
    """
    check_is_cache(cache)
    new = _per_sequence("num_new_tokens", num_new_tokens, cache)
    lookaheads = lookahead if isinstance(lookahead, Mapping) else dict.fromkeys(cache.groups, lookahead)
    for name in lookaheads.keys() - cache.groups.keys():
        raise ValueError(f"lookahead names the group {quoted(name)}, and this cache's are: {', '.join(cache.groups)}.")
    room = cache.max_model_len - cache.lengths
    invalid, too_long = new < 0, new > room

    needed = {}
    for name, group in cache.groups.items():
        ahead = _per_sequence("lookahead", lookaheads.get(name, 0), cache)
        invalid |= ahead < 0
        reach = cache.lengths + jnp.minimum(jnp.clip(new, 0, room) + jnp.clip(ahead, 0, room), room)
        needed[name] = group.spec.blocks_for(reach).astype(jnp.int32)
    missing = {name: jnp.maximum(needed[name] - group.blocks.num_held, 0) for name, group in cache.groups.items()}
    # A sequence that could not be served even alone must not hold up those behind it.
    hopeless = invalid | too_long
    for name, group in cache.groups.items():
        hopeless |= missing[name] > group.blocks.num_free
    refused = hopeless
    for name, group in cache.groups.items():
        asked = jnp.where(hopeless, 0, missing[name])
        refused |= (asked > 0) & (jnp.cumsum(asked) > group.blocks.num_free)

    status = first_failure(
        (invalid, Status.INVALID_LENGTH), (too_long, Status.TOO_LONG), (refused, Status.OUT_OF_BLOCKS)
    )
    return BlockPlan(needed, missing, status)


def grant(cache: Cache, plan: BlockPlan, max_growth: int) -> Cache:
    """Allocates the plan's blocks for its OK sequences. `max_growth` bounds their new tokens plus lookahead."""

    def allocate(name: str, group: Group) -> BlockTable:
        counts = jnp.where(plan.status == Status.OK, plan.missing[name], 0)
        return group.blocks.allocate(counts, group.spec.blocks_for(min(max_growth, cache.max_model_len)))

    return cache._with_blocks(allocate)


def checked_plan(cache: Cache, plan: Any, required: BlockPlan) -> BlockPlan:
    """A user's plan, once it is known to grant all that `required` does, and no more than the cache can give."""
    if not isinstance(plan, BlockPlan) or plan.missing.keys() != cache.groups.keys():
        raise ValueError(
            f"plan must be a BlockPlan for this cache's groups, {', '.join(cache.groups)}, not {quoted(plan)}."
        )
    if is_traced((plan, required)):
        raise ValueError("A plan of your own is checked on the host, so give it outside jit.")
    served, granted = np.asarray(_per_sequence("plan.status", plan.status, cache)) == Status.OK, {}
    for name, group in cache.groups.items():
        counts = granted[name] = (
            np.asarray(_per_sequence(f"plan.missing[{name!r}]", plan.missing[name], cache)) * served
        )
        held, least = jax.device_get((group.blocks.num_held, required.missing[name]))
        for seq in np.flatnonzero(counts < least):
            raise ValueError(
                f"The plan leaves sequence {seq} with {held[seq] + counts[seq]} blocks of {name}, and this step's "
                f"writes need {held[seq] + least[seq]}, lookahead included. Start from generation.plan."
            )
        most, free = group.spec.blocks_for(cache.max_model_len), int(group.blocks.num_free)
        if (counts > most - held).any() or counts.sum() > free:
            raise ValueError(
                f"The plan adds {counts.tolist()} blocks of {name} to the {held.tolist()} that are held. "
                f"A sequence can hold {most}, and {free} are free."
            )
    return dataclasses.replace(required, missing=granted)


def _per_sequence(name: str, value: Any, cache: Cache) -> jax.Array:
    counts = integer_array(name, value, ("seqs",) if isinstance(value, list | tuple) or np.ndim(value) else ())
    if counts.shape not in ((), cache.lengths.shape):
        raise ValueError(f"{name} has {len(counts)} entries for a cache of {len(cache.lengths)} sequences.")
    if not is_traced(counts) and ((counts < 0) | (counts >= 2**31)).any():
        raise ValueError(f"{name}={quoted(counts.tolist())} must be from 0 to 2**31 - 1.")
    return jnp.broadcast_to(jnp.asarray(counts, jnp.int32), cache.lengths.shape)
