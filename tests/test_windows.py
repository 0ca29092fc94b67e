"""What a sliding window keeps in the cache. tests/test_families.py compares the families that have one."""

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.engine import sizing
from tests.engine.audit import SIZES, audit, greedy, ids
from tests.speculation.scripted import scripted
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens

KEY = jax.random.key(0)
NAME, WINDOW, GROUP = "qwen2-window", 11, "sliding_attention"  # the first layer is full, and the second slides


@pytest.fixture(scope="module")
def model(checkpoint):
    return ji.load(checkpoint(NAME), dtype="float32")


def test_steps_hold_only_the_windows_blocks_and_never_read_a_free_one(model, checkpoint):
    tokens = random_tokens(1, 60)
    expected = Reference(checkpoint(NAME)).logits(tokens)
    cache, _ = ji.prefill(model, ji.init_cache(model, num_seqs=1, max_model_len=64, page_size=4), tokens[:, :22])
    for length in range(22, 60):
        ji.check_cache(cache)
        in_use = {name: np.count_nonzero(group.blocks.ref_counts) for name, group in cache.groups.items()}
        seen_by_the_next = {position // 4 for position in range(length - WINDOW + 1, length)}
        assert in_use == {"full_attention": -(-length // 4), GROUP: len(seen_by_the_next)}

        group = cache.groups[GROUP]
        is_free = np.asarray(group.blocks.ref_counts == 0).reshape(-1, 1, 1, 1, 1)
        pools = jax.tree.map(lambda pool, is_free=is_free: np.where(is_free, np.nan, pool), group.pools)
        cache = cache.replace(groups=cache.groups | {GROUP: group.replace(pools=pools)})
        cache, output = ji.decode_step(model, cache, tokens[:, length])
        assert_close(output.logits, expected[:, length])


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("dcp", [1, 2])
def test_the_engines_window_pool_does_not_grow_with_the_sequence(model, dcp):
    llm = ji.LLM(ji.reshard(model, ji.make_mesh(dcp=dcp)) if dcp > 1 else model, **SIZES)
    llm.add_request(random_tokens(7).tolist(), greedy(56))
    in_use = []
    while llm.has_unfinished_requests():
        llm.step()
        in_use.append([llm.stats().pools[name].in_use for name in (GROUP, "full_attention")])
    window, full = np.max(in_use, axis=0)
    assert 0 < window <= WINDOW // (4 * dcp) + 2 and full >= 48 // (4 * dcp)


def test_generate_has_no_room_for_what_lies_behind_the_window():
    def memory(**changes):
        model = ji.random_model(CONFIGS["mistral"] | changes, dtype="float32")
        generate = jax.jit(lambda model: ji.generate(model, [[1, 2]] * 8, None, KEY, max_new_tokens=490, page_size=4))
        return generate.lower(model).compile().memory_analysis().temp_size_in_bytes

    pages = 8 * 492 * 2 * 2 * 2 * 16 * 4  # rows, tokens, layers, keys and values, heads, dimensions, bytes
    assert memory(sliding_window=None) - memory(sliding_window=WINDOW) > 0.9 * pages


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [1, 4])
def test_that_room_is_enough_for_forked_samples_and_drafts(model, checkpoint, page_size):
    prompt = random_tokens(7).tolist()
    expected = Reference(checkpoint(NAME)).greedy(prompt, 60)
    options = {"drafter": scripted([prompt + expected], [5, 0, 1, 5, 2]), "num_speculative_tokens": 5}
    sampling = ji.SamplingParams(temperature=0, n=2)
    output = ji.generate(
        model, [prompt], None, KEY, max_new_tokens=60, page_size=page_size, sampling=sampling, **options
    )
    assert output.tokens.tolist() == [expected] * 2 and output.num_accepted.min() > 30


def test_dcp_splits_a_windows_heads_and_not_its_tokens(checkpoint):
    model = ji.load(checkpoint(NAME), mesh=ji.make_mesh(dcp=2))
    groups = ji.init_cache(model, num_seqs=1, max_model_len=8, page_size=4).groups
    assert {name: group.spec.dcp_size for name, group in groups.items()} == {"full_attention": 2, GROUP: 1}
    shards = [jax.tree.leaves(group.pools)[0].addressable_shards[0].data for group in groups.values()]
    assert [shard.shape[2:4] for shard in shards] == [(2, 4), (1, 8)]  # heads and tokens


def test_packed_rows_and_attention_probs_keep_to_the_window(model, checkpoint):
    tokens, reference = random_tokens(1, 40), Reference(checkpoint(NAME), attn_implementation="eager")
    packed = ji.forward(model, tokens, segment_ids=[[0] * 15 + [1] * 25])
    assert_close(packed, np.concatenate([reference.logits(tokens[:, :15]), reference.logits(tokens[:, 15:])], axis=1))
    expected = reference.model(reference.torch.tensor(tokens).long(), output_attentions=True).attentions
    assert_close(ji.attention_probs(model, tokens), np.stack([each.detach().numpy() for each in expected]))


def test_sliding_layers_get_the_kernel_or_the_reason(monkeypatch):
    monkeypatch.setattr("kernels_pallas.backend._device_obstacle", lambda device: None)
    monkeypatch.setattr("kernels_pallas.backend._version_obstacle", lambda: None)
    suited, unsuited = (
        ji.select_kernels(ji.random_model(CONFIGS[NAME] | {"head_dim": size}, dtype="bfloat16"))[GROUP]
        for size in (64, 80)
    )
    assert (suited.backend, unsuited.backend) == ("mosaic_gpu", "plain") and "not 80" in unsuited.reason


def test_a_window_as_long_as_the_model_is_full_attention():
    model = ji.random_model(CONFIGS[NAME] | {"sliding_window": 512})
    assert list(ji.init_cache(model, num_seqs=1, max_model_len=8).groups) == ["full_attention"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sliding_window": 0}, "sliding_window is 0"),
        ({"sliding_window": "11"}, "sliding_window is '11'"),
        ({"max_window_layers": -1}, "max_window_layers is -1"),
        ({"use_sliding_window": False, "layer_types": ["full_attention", GROUP]}, "no sliding_window is in effect"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
    ],
)
def test_bad_windows_are_named(changes, message):
    with pytest.raises(ji.CheckpointError, match=message):
        ji.plan_placement(CONFIGS[NAME] | changes)


@pytest.mark.parametrize("dcp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_prompt_may_be_longer_than_the_engines_window_pool(model, checkpoint, dcp, monkeypatch):
    monkeypatch.setattr(sizing, "MIN_LEAD", 12)
    sizes = {"max_model_len": 128, "max_num_seqs": 2, "page_size": 4, "cache_memory_fraction": 1e-9}
    llm = ji.LLM(model, mesh=ji.make_mesh(dcp=dcp) if dcp > 1 else None, num_speculative_tokens=2, **sizes)
    pools, prompts = llm.stats().pools, [random_tokens(100).tolist(), random_tokens(9, seed=1).tolist()]
    assert pools[GROUP].total * 4 * dcp < 50 and pools["full_attention"].total * 4 * dcp == 128
    expected = [Reference(checkpoint(NAME)).greedy(prompt, 12) for prompt in prompts]
    assert ids(llm.generate(prompts, greedy(12))) == expected
    (again,) = llm.generate(prompts[0], greedy(12))
    assert again.token_ids == expected[0]
    audit(llm)
