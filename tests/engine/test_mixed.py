"""Steps that prefill and decode in one pass, against each request's solo run."""

import asyncio
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from tests.engine.audit import assert_snapshots_are_states, audit, drain, greedy, ids, programs_run, solo
from tests.research.adapters import trained
from tests.tiny import random_tokens

PROMPTS = [random_tokens(length, seed=length).tolist() for length in (2, 3, 37, 26, 19)]
HOT = ji.SamplingParams(temperature=1.5, seed=1, max_tokens=24, ignore_eos=True)


def kinds(programs):
    return [program.kind for program in programs]


def stream_all(llm, prompts):
    return asyncio.run(ji.AsyncLLM(llm).generate(prompts, HOT))


def stagger(llm, first, then, params=HOT):
    """The second arrives when the first has its first token."""
    stream = llm.stream(first, params)
    pieces, second = [next(stream)], llm.generate(then, params)
    pieces += stream
    whole = {
        name: [x for each in pieces for x in getattr(each, name)] for name in ("token_ids", "logprobs", "accepted_mask")
    }
    return [dataclasses.replace(pieces[-1], **whole), *second]


def assert_is_solo(model, completion, params=HOT):
    prompt = completion.prompt_token_ids
    assert [completion.token_ids] == solo(model, prompt, params)
    expected = ji.token_logprobs(model, [prompt + completion.token_ids])[0, len(prompt) :]
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


@pytest.mark.slow_except("one device")
@pytest.mark.parametrize("sizes", [{}, {"dcp": 2, "ep": 2}], ids=["one device", "mesh"])
def test_with_drafts_preemption_and_prefix_hits(engine, drafting, monkeypatch, sizes):
    mesh = {"mesh": ji.make_mesh(**sizes), "num_pages": 12} if sizes else {}
    llm, programs = engine(mixes=True, **mesh), programs_run(monkeypatch)
    alone = [engine().generate(each, HOT)[0] for each in (PROMPTS[0], PROMPTS[3])]
    for mixed, expected in zip(stagger(llm, PROMPTS[0], PROMPTS[3]), alone, strict=True):
        assert mixed.token_ids == expected.token_ids == solo(drafting, expected.prompt_token_ids, HOT)[0]
        np.testing.assert_allclose(mixed.logprobs, expected.logprobs, atol=1e-4)
        assert mixed.accepted_mask == expected.accepted_mask  # so the head's cache is right too
    assert "mixed" in kinds(programs)
    prompts = [PROMPTS[3], *PROMPTS, *PROMPTS[2:]]
    assert ids(stream_all(llm, prompts)) == [solo(drafting, each, HOT)[0] for each in prompts]
    assert llm.stats().num_preemptions and llm.stats().num_cached_tokens
    audit(llm)
    assert sizes or assert_snapshots_are_states(llm, drafting)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "granite_hybrid_moe", "gemma4", "gpt2", "gpt_oss", "deepseek_v3", "nemotron_h"]
)
def test_a_plan_of_several_passes_mixes_the_last(engine, checkpoint, monkeypatch, name):
    model = ji.load(checkpoint(name), dtype="float32")
    sizes = {"max_model_len": 300, "max_num_batched_tokens": 256, "num_pages": 200, "snapshot_interval": 300}
    llm, programs = engine(model, mixes=True, num_speculative_tokens=0, **sizes), programs_run(monkeypatch)
    monkeypatch.setattr(llm._engine.core.runner.choice, "_step_tokens", lambda rows: 0)  # so that it always pays
    results = stagger(llm, PROMPTS[0], [random_tokens(size, seed=size).tolist() for size in (33, 38)])
    assert kinds(programs)[kinds(programs).index("mixed") - 1] == "prefill"
    for each in results:
        assert_is_solo(model, each)


def steer(vector, layer, hidden, positions):
    return hidden + vector * (positions[..., None] % 3)


@pytest.mark.slow
def test_with_adapters_hooks_and_a_grammar(engine, attention_only, monkeypatch):
    model, hooks = attention_only, jax.tree_util.Partial(steer, jnp.linspace(-0.1, 0.1, 48))
    adapters = trained(model), trained(model, 1, targets=["embed_tokens", "lm_head", "o_proj"])
    params = ji.SamplingParams(seed=1, max_tokens=26, structured_outputs={"regex": "[a-f]{40}"})
    llm, apart = (engine(model, mixes=mixes, num_speculative_tokens=0, hooks=hooks) for mixes in (True, False))
    llm._engine.core.runner.choice._compile_cost, programs = 0, programs_run(monkeypatch)
    for prompt, adapter in zip((PROMPTS[0], PROMPTS[2]), adapters, strict=True):
        llm.add_request(prompt, params, adapter=adapter)  # `step` waits for a program that is due
        llm.step()
    results = [each for _, each in sorted(drain(llm).items())]
    assert any(each.kind == "mixed" and each.adapters and each.constraints for each in programs)
    for got, prompt, adapter in zip(results, (PROMPTS[0], PROMPTS[2]), adapters, strict=True):
        (expected,) = apart.generate(prompt, params, adapter=adapter)
        assert got.token_ids == expected.token_ids and set(got.text) <= set("abcdef")
        np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize("spoiled", [0, 1], ids=["the one that decodes", "the one that prefills"])
def test_a_nan_stays_in_its_own_part(engine, drafting, monkeypatch, spoiled):
    """The decoding tokens lie in the chunk's padding."""
    llm, prompts, params = engine(mixes=True), [PROMPTS[1], PROMPTS[4]], greedy(9)
    expected = [solo(drafting, each, params)[0] for each in prompts]
    candidates, others = [expected[0][:3], prompts[1][:16]][spoiled], prompts[1 - spoiled] + expected[1 - spoiled]
    token = next(each for each in candidates if each not in others + prompts[0])
    llm.update_weights(drafting.replace(embedding=drafting.embedding.at[token].set(jnp.nan)))
    programs, results = programs_run(monkeypatch), stagger(llm, *prompts, params)
    assert "mixed" in kinds(programs) and results[spoiled].finish_reason == "error"
    assert results[1 - spoiled].token_ids == expected[1 - spoiled]


def test_it_stays_within_the_experts_dispatch_capacity(drafting, monkeypatch):
    def mixed_chunks(capacity):
        sizes = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 256}
        llm = ji.LLM(drafting, max_dispatch_tokens_per_rank=capacity, **sizes)
        return [each.prefill.chunk for each in llm._engine.core.runner.choice.for_warm_up(None) if each.kind == "mixed"]

    monkeypatch.setattr("jaxinfer.engine.config.EngineConfig.mixes", True)
    assert [mixed_chunks(capacity) for capacity in (None, 320, 319, 127)] == [[64, 256], [64, 256], [64], []]
