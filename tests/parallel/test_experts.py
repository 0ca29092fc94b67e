"""dispatch and combine against a dense sum over the experts."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec

import jaxinfer as ji
from tests.tiny import random_tokens

RANKS, EXPERTS, TOP_K, HIDDEN, CAPACITY = 4, 8, 2, 5, 8
GAINS = np.arange(2, 2 + EXPERTS, dtype=np.float32)  # expert e multiplies by GAINS[e]


def one_rank(tokens, ids, weights, gains, axis_name="ep"):
    work = ji.dispatch(tokens, ids, num_experts=EXPERTS, max_dispatch_tokens_per_rank=CAPACITY, axis_name=axis_name)
    row = jnp.arange(len(work.tokens))
    expert = (row[:, None] >= jnp.cumsum(work.tokens_per_expert)).sum(axis=1)
    outputs = work.tokens * gains.at[expert].get(mode="fill", fill_value=jnp.nan)[:, None]
    return ji.combine(outputs, weights, work), work.tokens_per_expert


@functools.cache
def all_ranks():
    split = PartitionSpec("ep")
    return jax.jit(jax.shard_map(one_rank, mesh=ji.make_mesh(ep=RANKS), in_specs=split, out_specs=split))


def check(ids, run=None):
    """Rows with no expert hold NaN."""
    rng, ids = np.random.default_rng(0), np.array(ids, np.int32).reshape(-1, TOP_K)
    tokens, weights = rng.standard_normal((len(ids), HIDDEN), np.float32), rng.random(ids.shape, np.float32)
    expected = tokens * np.where(ids >= 0, weights * GAINS[ids], 0).sum(axis=1, keepdims=True)
    tokens[(ids < 0).all(axis=1)], weights[ids < 0] = np.nan, np.nan
    result, counts = (run or all_ranks())(tokens, ids, weights, jnp.asarray(GAINS))
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    assert counts.tolist() == np.bincount(ids[ids >= 0], minlength=EXPERTS).tolist()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(-1, EXPERTS - 1), min_size=RANKS * 3 * TOP_K, max_size=RANKS * 3 * TOP_K))
def test_any_routing(ids):
    check(ids)


@pytest.mark.parametrize("choice", [[6, 7], [3, 3], [0, 7]])
def test_at_capacity_with_every_token_on_the_same_experts(choice):
    check([choice] * RANKS * CAPACITY)


def test_one_token_over_capacity_is_refused_by_both():
    with pytest.raises(ValueError, match="dispatch got 9 tokens on a rank, and max_dispatch_tokens_per_rank=8"):
        check([[0, 1]] * RANKS * 9)
    work = ji.dispatch(
        np.ones((8, 3)), np.ones((8, 2), int), num_experts=2, max_dispatch_tokens_per_rank=8, axis_name=None
    )
    with pytest.raises(ValueError, match="combine got 9 tokens on a rank, and max_dispatch_tokens_per_rank=8"):
        ji.combine(work.tokens, np.ones((9, 2)), work)


def test_zero_tokens_on_some_ranks_or_on_all():
    check([[1, 6]] * 5 + [[-1, -1]] * 15)
    check([[-1, -1]] * 20)
    check([])
    check([], functools.partial(one_rank, axis_name=None))


def test_buffers_follow_the_capacity_and_not_the_tokens():
    def exchanged(count):
        arguments = np.ones((count, HIDDEN)), np.ones((count, TOP_K), int), np.ones((count, TOP_K)), GAINS
        return re.findall(r"all_to_all.*-> tensor<(.*)>", all_ranks().lower(*arguments).as_text())

    assert exchanged(RANKS) == exchanged(RANKS * CAPACITY) and f"{RANKS}x{CAPACITY}x{HIDDEN}xf32" in exchanged(RANKS)


def test_an_id_out_of_range_is_not_dropped_in_silence():
    result, _ = one_rank(
        np.ones((3, 1)), np.array([[0, 8], [0, 1], [-2, 1]]), np.ones((3, 2)), jnp.asarray(GAINS), None
    )
    np.testing.assert_array_equal(result[:, 0], [np.nan, 5, np.nan])
    with pytest.raises(ValueError, match="shard_map"):
        one_rank(np.ones((1, 1)), np.ones((1, 2), int), np.ones((1, 2)), GAINS)


@pytest.mark.slow_except("5-5")
@pytest.mark.parametrize(("capacity", "share"), [(None, 48), (5, 5)])
def test_a_rank_dispatches_its_share_of_a_chunk_that_shrinks_to_fit(moe, sharded, capacity, share):
    tokens, lengths, model = random_tokens(3, 64), [64, 0, 7], sharded(ep=4)
    cache = ji.init_cache(model, num_seqs=3, max_model_len=64)
    prefill = jax.jit(
        lambda model, cache: ji.prefill(model, cache, tokens, lengths, max_dispatch_tokens_per_rank=capacity)
    )
    assert f"tensor<4x{share}x48xf32>" in re.findall(r"all_to_all.*-> (.*)", prefill.lower(model, cache).as_text())

    _, output = prefill(model, cache)
    _, expected = ji.prefill(moe, ji.init_cache(moe, num_seqs=3, max_model_len=64), tokens, lengths)
    np.testing.assert_allclose(output.logits, expected.logits, atol=1e-4)
    assert output.tokens_per_expert.tolist() == expected.tokens_per_expert.tolist()
    assert output.tokens_per_expert.sum(axis=1).tolist() == [71 * 3] * 3


@pytest.mark.slow
def test_tokens_per_expert_are_those_of_transformers_router(moe, checkpoint):
    from tests.tiny import Reference

    reference, tokens = Reference(checkpoint("qwen3_5_moe")), random_tokens(1, 10)
    output = ji.generate(moe, tokens, [10], jax.random.key(0), max_new_tokens=6)
    fed = reference.torch.tensor(np.asarray(output.sequences[:, :-1])).long()  # the last token is never run
    routers = reference.model(fed, output_router_logits=True).router_logits
    expected = [np.bincount(logits.topk(3).indices.ravel(), minlength=8).tolist() for logits in routers]
    assert output.tokens_per_expert.tolist() == expected
