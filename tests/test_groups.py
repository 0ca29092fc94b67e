"""Cache groups of several shapes, live ranges, and the fork that lets samples share a prompt."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.cache.specs import PagedAttentionSpec
from jaxinfer.decoding import passes
from jaxinfer.models.layers.attention import AttentionConfig
from tests.engine.audit import SIZES, audit, greedy
from tests.speculation.contents import assert_same_contents, contents
from tests.tiny import CONFIGS, random_tokens

KEY = jax.random.key(0)
TOKENS = random_tokens(3, 22)


@dataclasses.dataclass(frozen=True, repr=False)
class WindowSpec(PagedAttentionSpec):
    """Keeps the pages of the last six tokens."""

    kind = "window"

    def first_live(self, length):
        return (length > 6) * ((length - 6) // self.block_tokens)

    def most_held(self, max_model_len, prompt_length, step):
        return min(max_model_len, max(prompt_length, self.block_tokens - 1 + 6 + step))


def two_shapes(mesh=None):
    """A Llama whose second layer has one KV head of another size."""
    changes = [{}, {"num_key_value_heads": 1, "head_dim": 20}]
    first, second = (ji.random_model(CONFIGS["llama"] | each, dtype="float32", mesh=mesh) for each in changes)
    config = dataclasses.replace(first.config, mixers=(first.config.mixers[0], second.config.mixers[1]))
    return jax.tree.map(
        lambda x: x * 8 if x.ndim > 1 else x, first.replace(layers=(first.layers[0], second.layers[1]), config=config)
    )


@pytest.mark.slow_except("alone")
@pytest.mark.parametrize("sizes", [{}, {"dcp": 2}], ids=["alone", "dcp2"])
def test_two_shapes_of_attention_get_two_groups(sizes):
    model = two_shapes(ji.make_mesh(**sizes) if sizes else None)
    groups = ji.init_cache(model, num_seqs=1, max_model_len=8).groups
    assert {name: list(group.pools) for name, group in groups.items()} == {
        "full_attention": [0],
        "full_attention_2": [1],
    }

    output = ji.generate(model, TOKENS, None, KEY, max_new_tokens=9, page_size=4)
    np.testing.assert_array_equal(ji.forward(model, output.sequences).argmax(-1)[:, 21:-1], output.tokens)
    np.testing.assert_allclose(ji.token_logprobs(model, output.sequences)[:, 22:], output.logprobs, atol=1e-4)
    llm = ji.LLM(model, **SIZES | {"num_pages": 48})
    for cached in (0, 21):
        completions = llm.generate(TOKENS, greedy(9))
        np.testing.assert_allclose([each.logprobs for each in completions], output.logprobs, atol=1e-4)
        assert [each.num_cached_tokens for each in completions] == [cached] * 3
        audit(llm)
    assert [use.cached > 0 for use in llm.stats().pools.values()] == [True, True]


def test_a_kernel_must_suit_every_layer(monkeypatch):
    monkeypatch.setattr("kernels_pallas.backend._device_obstacle", lambda device: None)
    monkeypatch.setattr("kernels_pallas.backend._version_obstacle", lambda: None)
    model = ji.random_model(CONFIGS["llama"] | {"head_dim": 64}, dtype="bfloat16")
    suited = model.config.mixers[0]
    odd = dataclasses.replace(suited, head_dim=20)
    for mixers, backend in {(suited, suited): "mosaic_gpu", (odd, suited): "plain", (suited, odd): "plain"}.items():
        mixed = model.replace(config=dataclasses.replace(model.config, mixers=mixers))
        assert ji.select_kernels(mixed)["paged_attention"].backend == backend


def test_blocks_before_the_live_range_are_freed_after_the_commit(checkpoint, monkeypatch):
    model, spec_of = ji.load(checkpoint("llama"), dtype="float32"), AttentionConfig.cache_spec
    monkeypatch.setattr(AttentionConfig, "cache_spec", lambda *arguments: WindowSpec(**vars(spec_of(*arguments))))
    cache, _ = ji.prefill(model, ji.init_cache(model, num_seqs=3, max_model_len=32, page_size=4), TOKENS, [22, 9, 13])
    for dead, held in (([4, 0, 1], [6, 3, 4]), ([4, 1, 2], [6, 3, 4])):
        ji.check_cache(cache)
        blocks = cache.groups["window"].blocks
        assert [np.flatnonzero(row >= 0).tolist() for row in blocks.table] == list(map(list, map(range, dead, held)))
        assert blocks.num_free == 24 - sum(held) + sum(dead)
        cache, _ = ji.decode_step(model, cache, [1, 1, 1])
    assert ji.release_sequences(cache, [True] * 3).groups["window"].blocks.num_free == 24


@pytest.mark.slow_except("alone")
@pytest.mark.parametrize("sizes", [{}, {"dcp": 2, "ep": 2}], ids=["alone", "dcp2-ep2"])
def test_samples_share_their_prompts_full_pages_and_own_the_rest(drafting, sizes):
    model, block = (ji.reshard(drafting, ji.make_mesh(**sizes)), 8) if sizes else (drafting, 4)
    lengths, options = np.array([22, 1, 17]), {"num_speculative_tokens": 2, "page_size": 4}
    forked = ji.start_generation(model, TOKENS, lengths, KEY, sampling=ji.SamplingParams(n=3), **options)
    apart = ji.start_generation(model, TOKENS.repeat(3, axis=0), lengths.repeat(3), KEY, **options)
    ji.check_cache(forked.cache)
    for row in (0, 1, 2, 6, 7, 8):
        assert_same_contents(contents(forked.cache, row), contents(apart.cache, row))
    holders = {name: np.bincount(group.blocks.ref_counts)[1:].tolist() for name, group in forked.cache.groups.items()}
    pages = [3, 0, 21 // block + 16 // block]
    assert holders == {"full_attention": pages, "draft_attention": pages, "recurrent": [6]}
    np.testing.assert_array_equal(forked.output.tokens_per_expert, apart.output.tokens_per_expert)


def test_a_prompt_goes_through_the_model_once_for_all_its_samples(checkpoint, monkeypatch):
    model, run, seen = ji.load(checkpoint("llama"), dtype="float32"), passes.run_decoder, []

    def counting(model, tokens, caches, ctx, **options):
        jax.debug.callback(lambda real: seen.append((int(real), tokens.size)), (ctx.positions >= 0).sum())
        return run(model, tokens, caches, ctx, **options)

    monkeypatch.setattr(passes, "run_decoder", counting)
    ji.start_generation(model, random_tokens(1, 64), None, KEY, sampling=ji.SamplingParams(n=7)).running.tolist()
    jax.effects_barrier()
    assert seen == [(63, 64)]
