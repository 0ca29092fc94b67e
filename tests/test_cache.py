"""The planner, the allocator and the invariants, with no model in the way."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.planner import grant
from jaxinfer.cache.specs import PagedAttentionSpec, RecurrentSpec
from jaxinfer.parallel.rules import MeshShape

PAGES = "full_attention"


def make_cache(num_seqs=4, num_pages=10, dcp=1):
    mesh = MeshShape(dcp=dcp)
    options = StepOptions(8, jnp.dtype("float32"), "cpu", mesh, page_size=4)
    specs = (
        PagedAttentionSpec(mesh.split_heads("cached heads", 1, 1), 2, options, mesh.dcp),
        RecurrentSpec(mesh.split("recurrent heads", 2), (2,), (1, 2)),
    )
    return CacheLayout(specs, num_seqs, 24, options, num_pages).empty_cache()


@jax.jit
def grow(cache, new):
    plan = ji.plan_blocks(cache, new)
    cache = grant(cache, plan, max_growth=24)
    return dataclasses.replace(cache, lengths=cache.lengths + jnp.where(plan.status == 0, new, 0)), plan.status


def test_only_pages_are_split_by_dcp():
    plan = ji.plan_blocks(make_cache(dcp=2), [8, 9, 16, 17])
    assert plan.needed[PAGES].tolist() == [1, 2, 2, 3]
    assert plan.needed["recurrent"].tolist() == [1, 1, 1, 1]
    assert {name: group.spec.dcp_size for name, group in make_cache(dcp=2).groups.items()} == {PAGES: 2, "recurrent": 1}


def test_the_lookahead_counts_with_no_new_token_and_is_capped_at_the_maximum_length():
    cache, _ = grow(make_cache(num_pages=24), np.array([8, 7, 22, 0]))
    plan = ji.plan_blocks(cache, 0, lookahead=[6, 1, 2**31 - 1, 0])
    assert plan.needed[PAGES].tolist() == [4, 2, 6, 0]
    assert plan.missing[PAGES].tolist() == [2, 0, 0, 0]
    assert not plan.status.any()


def test_a_request_that_cannot_be_met_does_not_block_the_others():
    _, status = grow(make_cache(num_pages=4), np.array([20, 25, 12, 8]))
    assert status.tolist() == [ji.Status.OUT_OF_BLOCKS, ji.Status.TOO_LONG, ji.Status.OK, ji.Status.OUT_OF_BLOCKS]


def four(elements):
    return st.lists(elements, min_size=4, max_size=4).map(np.array)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(four(st.integers(0, 14)), four(st.booleans())), max_size=10))
def test_blocks_are_conserved_and_never_shared(history):
    cache = make_cache()
    for new, released in history:
        before = np.asarray(cache.groups[PAGES].blocks.table)
        wanted = np.asarray(cache.lengths) + new
        cache, status = grow(cache, new)
        table = np.asarray(cache.groups[PAGES].blocks.table)
        if wanted.max() <= 24 and np.ceil(wanted / 4).sum() <= 10:
            assert not status.any()
        assert (table >= 0).sum(axis=1).tolist() == np.ceil(cache.lengths / 4).tolist()
        assert (table == before)[before >= 0].all() and len(set(table[table >= 0])) == (table >= 0).sum()
        ji.check_cache(cache)
        cache = ji.release_sequences(cache, released)
        ji.check_cache(cache)
    assert ji.release_sequences(cache, [True] * 4).groups[PAGES].blocks.num_free == 10


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("table", (1, 0), 0, "block 0 has a reference count of 1 and 2 holders"),
        ("table", (0, 1), 0, "sequence 0 lists a block twice"),
        ("table", (0, 0), 99, "block 99, outside the pool"),
        ("table", (0, 4), 7, "does not list just that many"),
        ("num_held", 0, 1, "its 8 tokens need 2"),
        ("num_free", (), 3, "3 blocks are counted free, and 7 have no reference"),
        ("free_stack", 0, 0, "free stack"),
    ],
)
def test_check_cache_names_what_is_broken(field, index, value, message):
    cache, _ = grow(make_cache(), np.array([8, 3, 0, 0]))
    group = cache.groups[PAGES]
    blocks = group.blocks.replace(**{field: getattr(group.blocks, field).at[index].set(value)})
    with pytest.raises(ValueError, match=f"{PAGES}: .*{message}"):
        ji.check_cache(cache.replace(groups=cache.groups | {PAGES: group.replace(blocks=blocks)}))


def test_a_shared_block_is_freed_by_its_last_holder():
    cache, _ = grow(make_cache(), np.array([4, 0, 0, 0]))
    group = cache.groups[PAGES]
    blocks = group.blocks
    blocks = blocks.replace(
        table=blocks.table.at[1, 0].set(0),
        num_held=blocks.num_held.at[1].set(1),
        ref_counts=blocks.ref_counts.at[0].set(2),
    )
    cache = cache.replace(groups=cache.groups | {PAGES: group.replace(blocks=blocks)})
    for seq, free in [(0, 9), (1, 10)]:
        cache = ji.release_sequences(cache, np.arange(4) == seq)
        ji.check_cache(cache)
        assert cache.groups[PAGES].blocks.num_free == free
