"""The rules that every cache keeps, checked on the host."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxinfer.cache.allocator import NO_BLOCK
from jaxinfer.cache.groups import Cache, Group, check_is_cache
from jaxinfer.core.validation import is_traced


def check_cache(cache: Cache) -> None:
    """Checks that a cache is consistent, as after you have edited one. Call it outside `jit`.

    It compares the lengths, the block tables, the reference counts and the lists of free blocks with each other, and
    each group's spec with the mesh.

    Args:
        cache: A `Cache`.

    Raises:
        ValueError: The cache is inconsistent. The message names each rule that is broken.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128)
        >>> ji.check_cache(cache)
        >>> ji.check_cache(cache.replace(lengths=jnp.array([3, 0])))
        Traceback (most recent call last):
        ValueError: The cache is inconsistent:
        - full_attention: sequence 0 holds 0 blocks, and its 3 tokens need 1
    """
    check_is_cache(cache)
    if is_traced(cache.lengths):
        raise ValueError("check_cache reads the cache's values, so call it outside jit.")
    check_specs(cache)  # the other rules are read from the specs
    lengths = np.asarray(cache.lengths)
    problems = [
        f"sequence {seq} has length {lengths[seq]}, outside 0 to {cache.max_model_len}"
        for seq in np.flatnonzero((lengths < 0) | (lengths > cache.max_model_len))
    ]
    for name, group in cache.groups.items():
        problems += [f"{name}: {problem}" for problem in _group_problems(group, lengths)]
    _refuse(problems)


def check_specs(cache: Cache) -> None:
    """The static part of `check_cache`, which also works under `jit`."""
    found = {name: group.spec.dcp_problem(cache.options.mesh) for name, group in cache.groups.items()}
    _refuse([f"{name}: {problem}" for name, problem in found.items() if problem])


def _refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError("The cache is inconsistent:\n- " + "\n- ".join(problems))


def _group_problems(group: Group, lengths: np.ndarray) -> Iterator[str]:
    blocks = jax.device_get(group.blocks)
    num_blocks = len(blocks.ref_counts)
    listed = blocks.table != NO_BLOCK
    for seq, (length, held) in enumerate(zip(lengths.tolist(), blocks.num_held.tolist(), strict=True)):
        if not np.array_equal(np.flatnonzero(listed[seq]), np.arange(group.spec.first_live(length), held)):
            yield f"sequence {seq} holds {held} blocks, but its table row does not list just that many, less the dead"
        if held < group.spec.blocks_for(length):
            yield f"sequence {seq} holds {held} blocks, and its {length} tokens need {group.spec.blocks_for(length)}"
        if len(np.unique(blocks.table[seq][listed[seq]])) < listed[seq].sum():
            yield f"sequence {seq} lists a block twice"

    used = blocks.table[listed]
    outside = (used < 0) | (used >= num_blocks)
    if outside.any():
        yield f"the table lists block {used[outside][0]}, outside the pool of {num_blocks}"
    references = np.bincount(used[~outside], minlength=num_blocks)
    for block in np.flatnonzero(references != blocks.ref_counts)[:3]:
        yield f"block {block} has a reference count of {blocks.ref_counts[block]} and {references[block]} holders"

    unreferenced = np.flatnonzero(blocks.ref_counts == 0)
    if blocks.num_free != len(unreferenced):
        yield f"{blocks.num_free} blocks are counted free, and {len(unreferenced)} have no reference"
    elif not np.array_equal(np.sort(blocks.free_stack[: blocks.num_free]), unreferenced):
        yield "the free stack does not list exactly the blocks with no reference"
