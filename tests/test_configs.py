"""Configs as they are published mean here what they mean to transformers, and so do the ones that `save` writes."""

import json
import math
import shutil
import warnings

import numpy as np
import pytest

import jaxinfer as ji
from tests.checkpoint_files import assert_same_model, edit_json
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens

GONE = Ellipsis
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
TOKENS = random_tokens(1, 16)


@pytest.fixture
def respelled(checkpoint, tmp_path):
    def respelled(name, changes):
        path = shutil.copytree(checkpoint(name), tmp_path / "model") / "config.json"
        config = json.loads(path.read_text())
        config.get("text_config", config).update(changes)
        for section in (config, config.get("text_config", {})):
            for key in [key for key, value in section.items() if value is GONE]:
                del section[key]
        path.write_text(json.dumps(config))
        return path.parent

    return respelled


RESTATED = [
    ("llama", {"use_qk_norm": False, "sliding_window": 512, "rope_interleaved": False, "attention_multiplier": 0.25}),
    ("llama", {"max_length": 20, "num_beams": 1, "diversity_penalty": 0.0, "pruned_heads": {}}),
    ("qwen2", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    ("qwen2", {"sliding_window": 4, "use_mrope": False}),
    ("qwen3", {"use_qk_norm": True, "qk_norm": True, "partial_rotary_factor": 1.0}),
    ("qwen3_5_moe", {"attn_output_gate": True, "norm_topk_prob": True, "mamba_ssm_dtype": "bfloat16"}),
    ("granite_hybrid", {"layer_types": GONE, "layers_block_type": ["mamba", "attention", "mamba"]}),
    ("granite_hybrid", {"sliding_window": 4, "normalization_function": "rmsnorm"}),
]
NEVER_READ = [
    ("llama", "rope_interleaved", True),
    ("llama", "partial_rotary_factor", 0.5),
    ("llama", "final_logit_softcapping", 0.1),
    ("llama", "num_experts", 8),
    ("llama", "use_qk_norm", True),
    ("qwen2", "attention_bias", False),
    ("qwen2", "dual_chunk_attention_config", {"chunk_size": 4}),
    ("qwen3", "mlp_bias", True),
    ("qwen3_5_moe", "norm_topk_prob", False),
    ("qwen3_5_moe", "attn_output_gate", False),
    ("qwen3_5_moe", "mlp_only_layers", [0]),
    ("granitemoe", "clip_qkv", 0.1),
]


@pytest.mark.parametrize(("name", "changes"), RESTATED, ids=str)
def test_an_entry_that_restates_what_a_family_does_loads_quietly(checkpoint, respelled, name, changes):
    with warnings.catch_warnings(action="error"):
        assert_same_model(ji.load(folder := respelled(name, changes)), ji.load(checkpoint(name)))
    assert_close(Reference(folder).logits(TOKENS), Reference(checkpoint(name)).logits(TOKENS), 1e-6)


@pytest.mark.parametrize(("name", "key", "value"), NEVER_READ, ids=str)
def test_an_entry_that_a_family_never_reads_loads_with_a_warning(checkpoint, respelled, name, key, value):
    with pytest.warns(UserWarning, match=f"no effect.*{key}"):
        assert_same_model(ji.load(folder := respelled(name, {key: value})), ji.load(checkpoint(name)))
    assert_close(Reference(folder).logits(TOKENS), Reference(checkpoint(name)).logits(TOKENS), 1e-6)


def test_a_warning_does_not_pass_a_configs_escapes_to_the_terminal(respelled):
    with pytest.warns(UserWarning, match=r"\\x1b\]0;title\\x07"):
        ji.load(respelled("llama", {"\x1b]0;title\x07": 1}))


def test_yarns_attn_factor_multiplies_the_gain_as_in_vllm(respelled):
    factor = 1 / (1 + 0.1 * math.log(4))  # DeepSeek-R1-0528-Qwen3-8B's, which makes the gain 1
    folder = respelled("qwen3", {"rope_scaling": YARN | {"rope_type": "yarn", "attn_factor": factor}})
    logits = ji.forward(ji.load(folder, dtype="float32"), TOKENS)
    edit_json(folder / "config.json", rope_scaling=YARN | {"rope_type": "yarn", "attention_factor": 1.0})
    assert_close(logits, Reference(folder).logits(TOKENS))


SPELLINGS = [
    ("llama", {"rope_parameters": GONE, "rope_theta": 300, "rope_scaling": None, "torch_dtype": "float16"}),
    ("llama", {"rope_parameters": {"rope_theta": 300.0}, "rope_scaling": {"type": "linear", "factor": 2}}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 4}, "original_max_position_embeddings": 16}),
    ("llama", {"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 16, "beta_fast": None}}),
    ("llama", {"rms_norm_eps": None, "hidden_act": None, "attention_bias": None, "rope_parameters": None}),
    ("llama", {"sliding_window": 4, "use_sliding_window": False, "architectures": ["FSDPLlamaForCausalLM"]}),
    ("qwen3", {"rope_scaling": YARN | {"rope_type": "yarn", "attn_factor": 0.5}}),
    ("qwen3_moe", {"num_local_experts": GONE, "num_experts": 8, "norm_topk_prob": None, "mlp_only_layers": 0}),
    ("qwen3_5", {"rope_parameters": {"rope_theta": 50.0}, "partial_rotary_factor": 0.5}),
    ("qwen3_5", {"layer_types": GONE, "full_attention_interval": 2}),
    ("qwen3_next", {"num_experts": GONE, "num_local_experts": 8}),
    ("granitemoe", {"num_local_experts": GONE, "num_experts": 8, "logits_scaling": 2, "residual_multiplier": None}),
    ("granite_hybrid", {"layer_types": GONE, "layers_block_type": ["mamba", "attention", "mamba"]}),
    ("granite_hybrid", {"time_step_limit": None, "mamba_chunk_size": None, "attention_multiplier": None}),
    ("granite_hybrid", {"time_step_limit": [0.1, 0.5], "mamba_d_head": "auto", "position_embedding_type": None}),
]


@pytest.mark.slow_except("1", "6")
@pytest.mark.parametrize(("name", "changes"), SPELLINGS, ids=map(str, range(len(SPELLINGS))))
def test_a_saved_config_gives_transformers_the_logits_that_it_gave_here(respelled, tmp_path, name, changes):
    model = ji.load(respelled(name, changes), dtype="float32")
    ji.save(model, tmp_path / "saved")
    reference, logits = Reference(tmp_path / "saved"), np.asarray(ji.forward(model, TOKENS))
    assert_close(logits, reference.logits(TOKENS))
    assert reference.greedy(TOKENS[0, :-1], 1) == [logits[0, -2].argmax()]
    with warnings.catch_warnings(action="error"):
        assert_same_model(ji.load(tmp_path / "saved", dtype="float32"), model)


def test_a_saved_config_spells_out_the_defaults_that_transformers_lacks(tmp_path):
    config = {key: value for key, value in CONFIGS["qwen2"].items() if key not in ("num_key_value_heads", "head_dim")}
    ji.save(model := ji.random_model(config, dtype="float32"), tmp_path)
    assert_close(ji.forward(model, TOKENS), Reference(tmp_path).logits(TOKENS))


def test_the_default_sampling_params(respelled):
    folder = respelled("llama", {})
    assert ji.LLM(folder).default_sampling_params == ji.SamplingParams(temperature=0)
    (folder / "generation_config.json").unlink()
    assert ji.LLM(folder).default_sampling_params == ji.SamplingParams(temperature=1)
    edit_json(folder / "config.json", do_sample=True, temperature=0.5, top_k=3)
    with warnings.catch_warnings(action="error"):
        assert ji.LLM(folder).default_sampling_params == ji.SamplingParams(temperature=0.5, top_k=3)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_p": 0.5, "max_length": 512}))
    with warnings.catch_warnings(action="error"):
        assert ji.LLM(folder).default_sampling_params == ji.SamplingParams(top_k=50, top_p=0.5)


@pytest.mark.parametrize(("key", "value"), [("max_length", 30), ("encoder_repetition_penalty", 1.5), ("max_time", 2.0)])
def test_a_generation_setting_that_is_not_applied_gets_a_warning(respelled, key, value):
    edit_json((folder := respelled("llama", {})) / "generation_config.json", **{key: value})
    llm = ji.LLM(folder)
    with pytest.warns(UserWarning, match=f"{key}={value} is not applied"):
        llm.add_request([1])
