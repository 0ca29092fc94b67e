"""Granite 4.0-H under the features that were built for other hybrids. tests/test_families.py has its logits."""

import json

import jax
import pytest

import jaxinfer as ji
from tests.engine.audit import SIZES, assert_snapshots_are_states, greedy, ids
from tests.speculation.scripted import scripted
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens

PROMPT = random_tokens(7).tolist() * 3
needs_devices = pytest.mark.skipif(jax.device_count() < 6, reason="needs six devices")


@pytest.mark.slow_except("granite_hybrid-sizes0")
@needs_devices
@pytest.mark.parametrize(
    ("name", "sizes"), [("granite_hybrid", {"dcp": 2}), ("granite_hybrid_moe", {"dcp": 2, "ep": 2})]
)
def test_dcp_drafts_and_prefix_hits_together(checkpoint, name, sizes):
    llm = ji.LLM(checkpoint(name), dtype="float32", mesh=ji.make_mesh(**sizes), num_speculative_tokens=3, **SIZES)
    llm.warm_up([4])
    prompts, reference = [PROMPT, PROMPT, [*PROMPT[:15], 9, 9]], Reference(checkpoint(name))
    completions = [llm.generate(prompt, greedy(40))[0] for prompt in prompts]
    assert ids(completions) == [reference.greedy(prompt, 40) for prompt in prompts]
    assert [each.num_cached_tokens for each in completions] == [0, 20, 12]
    assert sum(each.num_drafted for each in completions) > sum(each.num_accepted for each in completions)
    groups = ji.init_cache(llm.model, num_seqs=1, max_model_len=8).groups
    assert {name: group.spec.dcp_size for name, group in groups.items()} == {"recurrent": 1, "full_attention": 2}


@pytest.mark.slow
def test_state_is_right_after_every_accepted_count(checkpoint):
    model = ji.load(checkpoint("granite_hybrid"), dtype="float32")
    expected = Reference(checkpoint("granite_hybrid")).greedy(PROMPT, 30)
    drafter = scripted([PROMPT + expected], [3, 0, 1, -1, 2])
    llm = ji.LLM(model, num_speculative_tokens=3, drafter=drafter, **SIZES)
    (completion,) = llm.generate(PROMPT, greedy(30))
    assert completion.token_ids == expected and completion.num_accepted > 10
    assert assert_snapshots_are_states(llm, model) == [12, 20, 50]


@needs_devices
def test_a_group_of_heads_that_spans_devices(checkpoint):
    model, tokens = ji.load(checkpoint("granite_hybrid"), dtype="float32", mesh=ji.make_mesh(tp=6)), random_tokens(1, 9)
    assert_close(ji.forward(model, tokens), Reference(checkpoint("granite_hybrid")).logits(tokens))


@pytest.mark.filterwarnings("error")
def test_the_config_as_transformers_4_writes_it(checkpoint):
    raw = json.loads((checkpoint("granite_hybrid_moe") / "config.json").read_text())
    old = raw | {
        "layer_types": ["mamba", "attention", "mamba"],
        "init_method": "mup",
        "normalization_function": "rmsnorm",
    }
    del old["time_step_limit"]
    assert ji.plan_placement(old) == ji.plan_placement(raw)


@pytest.mark.parametrize(
    "change",
    [{"position_embedding_type": "alibi"}, {"mamba_n_groups": 5}, {"mamba_d_head": 7}, {"time_step_limit": [2, 1]}],
    ids=str,
)
def test_bad_options_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        ji.plan_placement(CONFIGS["granite_hybrid"] | change)
