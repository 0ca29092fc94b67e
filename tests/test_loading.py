import json
import os
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxinfer as ji
from jaxinfer.checkpoint.generation_config import default_params, sampling_entries
from jaxinfer.core import devices
from jaxinfer.models.decoder import model_specs
from jaxinfer.models.families import read_config
from jaxinfer.models.presets import PRESETS
from jaxinfer.models.weights import count_parameters
from jaxinfer.parallel.rules import MeshShape
from tests.checkpoint_files import edit_json, edit_tensors
from tests.tiny import CONFIGS
from tests.tiny_tokenizer import save_tokenizer

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


@pytest.mark.parametrize(
    ("preset", "parameters", "in_head"),
    [
        ("0.8B", 752393024, 20452864),
        ("2B", 1881825088, 60828160),
        ("4B", 4205751296, 120599552),
        ("9B", 8953803264, 243290624),
        ("27B", 26895998464, 424699392),
        ("35B-A3B", 34660610688, 844640768),
        ("122B-A10B", 122111526912, 2523679232),
        ("397B-A17B", 396346350336, 6595568128),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, parameters, in_head):
    specs = model_specs(read_config(PRESETS[f"Qwen3.5-{preset}"]), MeshShape())
    assert (specs.num_parameters, count_parameters(specs.mtp)) == (parameters, in_head)


def test_random_weights_follow_the_seed(folder):
    first, again, other = (ji.random_model(folder / "config.json", seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.embedding, again.embedding) and not np.array_equal(first.embedding, other.embedding)
    assert jax.tree.map(np.shape, first.layers) == jax.tree.map(np.shape, ji.load(folder).layers)


def test_stop_tokens_are_the_union_of_three_files(folder):
    edit_json(save_tokenizer(folder) / "config.json", eos_token_id=9)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    assert ji.load(folder).config.stop_token_ids == (1, 7, 9)


def test_generation_config():
    def params(**config):
        return default_params(sampling_entries(config))

    assert default_params(None) == ji.SamplingParams()
    assert params(temperature=0.5, repetition_penalty=1.1) == ji.SamplingParams(temperature=0, repetition_penalty=1.1)
    assert params(do_sample=True, top_k=20, top_p=0.95, num_beams=1) == ji.SamplingParams(top_k=20, top_p=0.95)
    with pytest.raises(ValueError, match="num_beams=4 is not implemented"):
        params(num_beams=4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    expected = ji.load(folder).config
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding=encoding, newline="\r\n")
    assert ji.load(folder).config == expected


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "yarn",
            "factor": 8.0,
            "beta_fast": 8,
            "beta_slow": 2,
            "truncate": False,
            "attention_factor": 1.5,
        },
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_rope_scaling_in_the_older_layout(rope):
    import transformers

    raw = CONFIGS["qwen3"] | {"rope_theta": 300.0, "rope_scaling": rope}
    rotary = read_config(raw).mixers[0].rotary
    config = transformers.AutoConfig.for_model(**raw | {"rope_scaling": dict(rope)})
    frequencies, gain = transformers.ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    np.testing.assert_allclose([*rotary.frequencies, rotary.gain], [*frequencies, gain], rtol=1e-6)


def test_a_stored_head_is_used_only_if_it_differs(folder):
    embedding = np.asarray(ji.load(folder).embedding)
    edit_tensors(folder, {"lm_head.weight": embedding})
    assert ji.load(folder).head is None
    edit_tensors(folder, {"lm_head.weight": embedding + 1})
    np.testing.assert_array_equal(ji.load(folder).head, embedding + 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "rwkv7"}, "'rwkv7' is not supported. These are: llama, qwen2, qwen3, qwen3_5"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"sliding_window": 16}, "sliding_window=16"),
        ({"model_type": "qwen2", "architectures": None, "use_sliding_window": 1}, "use_sliding_window is 1"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": {"rope_type": "linear", "factor": 2}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "48"}, "hidden_size is '48'"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"num_hidden_layers": 1}, r"has the tensor model\.layers\.1\."),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"intermediate_size": 10**11}, "needs .* GB on a device, and .* free"),
    ],
)
def test_bad_configs(folder, no_compilation, changes, message):
    edit_json(folder / "config.json", **changes)
    with no_compilation(), pytest.raises(ValueError, match=message):
        ji.load(folder)


def test_an_unknown_entry_warns(folder):
    edit_json(folder / "config.json", my_new_trick=True)
    with pytest.warns(UserWarning, match="my_new_trick"):
        ji.load(folder)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"lacks the tensor {UP}"),
        (np.zeros((48, 88), np.float32), rf"{UP} has shape \[48, 88\], and the config calls for \[88, 48\]"),
        (np.zeros((88, 48), np.int8), f"{UP} is I8"),
    ],
)
def test_bad_tensors(folder, tensor, message):
    edit_tensors(folder, {UP: tensor})
    with pytest.raises(ValueError, match=message):
        ji.load(folder)


def test_bad_files(folder, tmp_path):
    def refused(message, path=folder):
        with pytest.raises(ValueError, match=message):
            ji.load(path)

    weights, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    weights.write_bytes(weights.read_bytes()[:-1])
    refused("truncated, from the tensor model.norm.weight")
    weights.write_text("version 1 of a large file pointer")
    refused("git lfs pull")
    weights.unlink()
    refused("Only safetensors")
    index.write_text(json.dumps({"weight_map": {UP: "second.safetensors"}}))
    refused(f"lacks second.safetensors, which holds {UP}")
    index.write_text(json.dumps({"weight_map": {UP: "../other.safetensors"}}))
    refused("outside its folder")
    (folder / "config.json").write_text("{")
    refused("config.json .* not valid JSON")
    refused("has no config.json", tmp_path)
    refused("does not exist", tmp_path / "absent")
    refused("is a file", index)


@pytest.mark.parametrize(
    ("platform", "capability", "free", "expected"),
    [
        ("cpu", "", 10**4, "float32"),
        ("cpu", "", 3000, "bfloat16"),
        ("gpu", "7.5", 10**4, "float32"),
        ("gpu", "8.0", 10**4, "bfloat16"),
        ("gpu", "12.0", 10**4, "bfloat16"),
        ("tpu", "", None, "bfloat16"),
    ],
)
def test_auto_dtype(monkeypatch, platform, capability, free, expected):
    monkeypatch.setattr(devices, "free_memory", lambda device: free)
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert devices.resolve_dtype("auto", [device], float32_bytes=4000) == expected


@pytest.mark.skipif(jax.default_backend() != "cpu" or bool(jax.config.jax_platforms), reason="JAX must fall to the CPU")
def test_an_unused_gpu_warns(folder, monkeypatch):
    monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(UserWarning, match="JAX runs on the CPU"):
        ji.load(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_one_copy_of_memory_saving_one_shard_and_neither_takes_torch(tmp_path):
    config = CONFIGS["qwen3"] | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    (tmp_path / "config.json").write_text(json.dumps(config))
    specs = jax.tree.leaves(model_specs(read_config(config), MeshShape()))
    tensors = {piece.tensor: np.ones(piece.tensor_shape, np.float32) for spec in specs for piece in spec.pieces}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    script = """
import re, sys, jax, jaxinfer
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
jax.config.update("jax_num_cpu_devices", 2)
jax.devices()
before = peak()
model = jaxinfer.load(sys.argv[1], dtype="float32")
print((peak() - before) / (4 * model.num_parameters))
del model
model = jaxinfer.load(sys.argv[1], dtype="float32", mesh=jaxinfer.make_mesh(tp=2))  # whose weights must be gathered
jaxinfer.checkpoint.weight_files.SHARD_BYTES, before = 20_000_000, peak()
jaxinfer.save(model, sys.argv[1])
print((peak() - before) / (4 * model.num_parameters))
assert not {"torch", "transformers"} & set(sys.modules)
"""
    command, on_cpu = [sys.executable, "-c", script, tmp_path], os.environ | {"JAX_PLATFORMS": "cpu"}
    loading, saving = map(float, subprocess.check_output(command, env=on_cpu).split())
    assert loading < 1.2 and saving < 0.3


def test_experts_load_alike_fused_one_by_one_or_mixed(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_next"), tmp_path / "model")
    expected, tensors = ji.load(folder), safetensors.numpy.load_file(folder / "model.safetensors")
    experts = "model.layers.1.mlp.experts"
    gate, up, down = (
        np.stack([tensors[f"{experts}.{e}.{part}_proj.weight"] for e in range(8)]) for part in ("gate", "up", "down")
    )
    fused = {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    edit_tensors(folder, {name: None for name in tensors if name.startswith(experts)} | fused)
    jax.tree.map(np.testing.assert_array_equal, ji.load(folder), expected)
