"""DCP splits the pages of full attention, and leaves recurrent state alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from tests.tiny import assert_close, random_tokens

TOKENS = random_tokens(1, 64)


def poisoned(model, **options):
    cache = ji.init_cache(model, **options)
    return jax.tree.map(lambda x: x * jnp.nan if x.dtype == jnp.float32 else x, cache)


def pages_by_rank(cache):
    """[rank, slot, keys and values of every head]."""
    (pool,) = cache.groups["full_attention"].pools.values()
    shards = sorted(pool["pages"].addressable_shards, key=lambda shard: shard.index[3].start or 0)
    return np.stack([np.moveaxis(shard.data, 3, 1).reshape(-1, shard.data[0, :, :, 0].size) for shard in shards])


@pytest.mark.slow
@pytest.mark.parametrize("interleave", [1, 4])
def test_every_length_to_the_maximum_with_ranks_still_empty(moe, sharded, interleave):
    model, expected = sharded(dcp=4), np.asarray(ji.forward(moe, TOKENS))[0]
    empty = poisoned(model, num_seqs=1, max_model_len=64, page_size=4, dcp_interleave=interleave)
    for length in range(1, 4 * interleave + 2):
        assert_close(ji.prefill(model, empty, TOKENS, [length])[1].logits[0], expected[length - 1])
    cache = empty
    for position in range(64):
        cache, output = ji.decode_step(model, cache, TOKENS[:, position])
        assert_close(output.logits[0], expected[position])
    ji.check_cache(cache)
    assert np.isfinite(pages_by_rank(cache)).all(axis=2).sum(axis=1).tolist() == [16] * 4


@pytest.mark.slow_except("2-places1")
@pytest.mark.parametrize(
    ("interleave", "places"),
    [
        (1, [(0, 28), (1, 28), (0, 29), (1, 29), (0, 30), (1, 30), (0, 31), (1, 31), (0, 12), (1, 12), (0, 13)]),
        (2, [(0, 28), (0, 29), (1, 28), (1, 29), (0, 30), (0, 31), (1, 30), (1, 31), (0, 12), (0, 13), (1, 12)]),
    ],
)
def test_a_token_changes_one_slot_of_one_rank(sharded, interleave, places):
    model = sharded(dcp=2)
    cache = ji.init_cache(model, num_seqs=1, max_model_len=16, page_size=4, num_pages=9, dcp_interleave=interleave)
    group = cache.groups["full_attention"]
    blocks = group.blocks.replace(free_stack=np.array([0, 1, 2, 4, 5, 6, 8, 3, 7], np.int32))  # gives the table [7, 3]
    cache = cache.replace(groups=cache.groups | {"full_attention": group.replace(blocks=blocks)})
    for position, place in enumerate(places):
        before = pages_by_rank(cache)
        cache, _ = ji.decode_step(model, cache, TOKENS[:, position])
        assert np.argwhere((pages_by_rank(cache) != before).any(axis=2)).tolist() == [list(place)]


def test_recurrent_state_is_that_of_one_device(moe, sharded):
    def groups(model):
        cache = ji.init_cache(model, num_seqs=4, max_model_len=64, page_size=4)
        return ji.prefill(model, cache, TOKENS.repeat(4, axis=0), [8, 9, 16, 17])[0].groups

    split, whole = groups(sharded(dcp=2)), groups(moe)
    assert {name: group.spec.dcp_size for name, group in split.items()} == {"full_attention": 2, "recurrent": 1}
    assert split["full_attention"].blocks.num_held.tolist() == [1, 2, 2, 3]
    jax.tree.map(np.testing.assert_array_equal, split["recurrent"].blocks, whole["recurrent"].blocks)
    for layer, pool in whole["recurrent"].pools.items():
        np.testing.assert_allclose(split["recurrent"].pools[layer]["states"], pool["states"], atol=1e-4)
