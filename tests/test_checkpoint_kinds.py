"""Checkpoints as people have them: quantised, fine-tuned, in the Hub's cache, or in a format that does not load."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from typer.testing import CliRunner

import jaxinfer as ji
from jaxinfer import cli
from tests.checkpoint_files import assert_same_model, edit_json, edit_tensors, halved
from tests.tiny import CONFIGS
from tests.tiny_tokenizer import TEMPLATE, save_tokenizer

UP = "model.layers.1.mlp.up_proj.weight"
BLOCK = (10, 32)  # divides no matrix, so that edges are ragged and a mesh cuts through blocks
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": BLOCK}
REPO, COMMITS = "someone/tiny", {"main": "a" * 40, "tuned": "b" * 40}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


def quantise(source, folder, scale_dtype=torch.float32):
    """Writes a block-FP8 copy, and one of what torch makes of it in float32."""
    torch.manual_seed(0)
    exact = safetensors.torch.load_file(source / "model.safetensors")
    stored = dict(exact)
    for name in [name for name in exact if "_proj" in name]:
        *experts, rows, columns = exact[name].shape
        scales = ((0.5 + torch.rand(*experts, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))) / 100).to(scale_dtype)
        spread = scales.float().repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)[..., :rows, :columns]
        stored |= {name: (exact[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        exact[name] = stored[name].float() * spread
    for kind, tensors in {"fp8": stored, "exact": exact}.items():
        safetensors.torch.save_file(tensors, shutil.copytree(source, folder / kind) / "model.safetensors")
    edit_json(folder / "fp8" / "config.json", quantization_config=FP8)
    return folder / "fp8", folder / "exact"


@pytest.mark.parametrize(
    ("name", "options", "scale_dtype"),
    [("qwen3_next", {}, torch.bfloat16), ("qwen3_5_moe", {"fuse_experts": True}, torch.float32)],
)
def test_block_fp8(with_mtp, tmp_path, name, options, scale_dtype):
    fp8, exact = quantise(with_mtp(name, **options), tmp_path, scale_dtype)
    for settings in ({"dtype": "float32", "mesh": ji.make_mesh(tp=min(2, len(jax.devices())))}, {"dtype": "bfloat16"}):
        assert_same_model(model := ji.load(fp8, **settings), ji.load(exact, **settings))
    assert model.has_mtp_head
    ji.save(model, fp8)
    assert "quantization_config" not in json.loads((fp8 / "config.json").read_text())
    assert_same_model(ji.load(fp8, dtype="bfloat16"), model)


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32], ids=str)
def test_block_fp8_whose_scales_are_powers_of_two(checkpoint, tmp_path, scale_dtype):
    fp8, exact = quantise(checkpoint("llama"), tmp_path, torch.float8_e8m0fnu)
    tensors = safetensors.torch.load_file(fp8 / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        tensors[name] = tensors[name].float() if scale_dtype == torch.float32 else tensors[name].view(scale_dtype)
    safetensors.torch.save_file(tensors, fp8 / "model.safetensors")
    edit_json(fp8 / "config.json", quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    assert_same_model(ji.load(fp8, dtype="float32"), ji.load(exact, dtype="float32"))


def test_bad_fp8(checkpoint, tmp_path):
    def refused(message, scheme):
        edit_json(fp8 / "config.json", quantization_config=scheme)
        with pytest.raises(ValueError, match=message):
            ji.load(fp8)

    fp8, _ = quantise(checkpoint("llama"), tmp_path)
    refused("no quantization_config", None)
    refused(r"calls for \[1, 1\]", FP8 | {"weight_block_size": None})
    refused("two positive integers", FP8 | {"weight_block_size": [0, 128]})
    refused("fmt='e5m2'", FP8 | {"fmt": "e5m2"})
    refused("_scale_inv has shape", FP8 | {"weight_block_size": [128, 128]})
    tensors = safetensors.torch.load_file(fp8 / "model.safetensors")
    del tensors[f"{UP}_scale_inv"]
    safetensors.torch.save_file(tensors, fp8 / "model.safetensors")
    refused(f"scales in {UP}_scale_inv", FP8)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_any_stored_dtype_loads_as_any(folder, stored, dtype):
    tensors = {
        name: each.to(stored) for name, each in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    expected = tensors["model.embed_tokens.weight"].to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(np.asarray(ji.load(folder, dtype=dtype).embedding, np.float32), expected)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "granitemoe"])
def test_saved_again_by_transformers(checkpoint, tmp_path, name, original_format):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name))
    for weight in tuned.parameters():
        weight.data = weight.data / 2
    tuned.save_pretrained(tmp_path, save_original_format=original_format)
    assert_same_model(ji.load(tmp_path, dtype="float32"), halved(ji.load(checkpoint(name), dtype="float32")))


@pytest.mark.filterwarnings("error")
def test_saved_by_a_trainer_of_transformers_4(folder):
    expected = ji.load(folder)
    older = {"rope_parameters": None, "rope_theta": 10000.0, "rope_scaling": None, "dtype": None, "use_cache": False}
    older |= {"torch_dtype": "float32", "_name_or_path": "base", "architectures": ["FSDPLlamaForCausalLM"]}
    edit_json(folder / "config.json", **older)
    embedding = safetensors.numpy.load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": embedding})
    for name in ("optimizer.pt", "training_args.bin", "pytorch_model.bin"):
        (folder / name).write_text("Never read")
    assert_same_model(ji.load(folder), expected)


def test_a_single_file_outranks_an_index_that_was_left_behind(folder):
    expected = ji.load(folder)
    stale = {name: each * 0 for name, each in safetensors.numpy.load_file(folder / "model.safetensors").items()}
    safetensors.numpy.save_file(stale, folder / "old.safetensors")
    index = {"weight_map": dict.fromkeys(stale, "old.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(UserWarning, match="index.json is ignored"):
        assert_same_model(ji.load(folder), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("filename", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_config_may_name_the_weights(folder, filename):
    expected = halved(ji.load(folder))
    tuned = {name: each / 2 for name, each in safetensors.numpy.load_file(folder / "model.safetensors").items()}
    safetensors.numpy.save_file(tuned, folder / "tuned.safetensors")
    index = {"weight_map": dict.fromkeys(tuned, "tuned.safetensors")}
    (folder / "tuned.safetensors.index.json").write_text(json.dumps(index))
    edit_json(folder / "config.json", transformers_weights=filename)
    assert_same_model(ji.load(folder), expected)
    with pytest.raises(ValueError, match="names its own weight files"):
        ji.save(expected, folder)
    for bad, message in {"../a.safetensors": "outside", "a.safetensors": "is not in", "a.bin": "must name"}.items():
        edit_json(folder / "config.json", transformers_weights=bad)
        with pytest.raises(ValueError, match=message):
            ji.load(folder)


@pytest.mark.parametrize("filename", ["/elsewhere/a.safetensors", "a/../../b.safetensors", "..\\a", "C:a"])
def test_an_index_stays_in_its_folder(folder, filename):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: filename}}))
    with pytest.raises(ValueError, match="outside its folder"):
        ji.load(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["Tiny-Q4_K_M.gguf"], "is no GGUF file"),
        (["config.json", "tiny.gguf"], "is no GGUF file"),
        (["config.json", "pytorch_model-00001-of-00002.bin"], "PyTorch pickle"),
        (["params.json", "consolidated.00.pth"], "PyTorch pickle"),
        (["adapter_config.json", "adapter_model.safetensors", "optimizer.pt"], "PEFT adapter"),
        (["adapter_config.json", "adapters.safetensors"], "MLX adapter"),
        (["model.safetensors", "optimizer.pt"], "has no config.json"),
    ],
)
def test_other_formats_are_named(checkpoint, tmp_path, files, message):
    for name in files:
        shutil.copy(checkpoint("llama") / "config.json", tmp_path / name)
    with pytest.raises(ValueError, match=message):
        ji.load(tmp_path)


def test_other_kinds_of_safetensors_are_named(folder):
    def refused(message, path=folder):
        with pytest.raises(ValueError, match=message):
            ji.load(path)

    (folder / "tiny.gguf").touch()
    refused("is no GGUF file", folder / "tiny.gguf")
    (folder / "adapter_config.json").touch()
    with pytest.warns(UserWarning, match="adapter, which is not applied"):
        ji.load(folder)
    edit_tensors(folder, {UP.replace("weight", "lora_A.default.weight"): np.zeros(1)})
    refused("not merged")
    edit_tensors(folder, {UP.replace("weight", "qweight"): np.zeros(1, np.int32)})
    refused("qweight is quantised, and the config has no quantization_config")
    safetensors.numpy.save_file({UP: np.zeros(1)}, folder / "model.safetensors", {"format": "mlx"})
    refused("written by MLX")
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "bits": 4})
    refused("quantised with bitsandbytes")
    edit_json(folder / "config.json", quantization={"group_size": 64, "bits": 4})
    refused("quantised for MLX")


def test_a_template_in_either_place_or_none(tmp_path):
    chat, config = [{"role": "user", "content": "Hi"}], tmp_path / "tokenizer_config.json"
    expected = ji.load_tokenizer(save_tokenizer(tmp_path)).encode_chat(chat)
    edit_json(config, chat_template="The file comes first")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert ji.load_tokenizer(tmp_path).encode_chat(chat) == expected
    (tmp_path / "chat_template.jinja").unlink()
    for template in (TEMPLATE, [{"name": "tool_use", "template": "No"}, {"name": "default", "template": TEMPLATE}]):
        edit_json(config, chat_template=template)
        assert ji.load_tokenizer(tmp_path).encode_chat(chat) == expected
    for template in (None, ""):
        edit_json(config, chat_template=template)
        assert not ji.load_tokenizer(tmp_path).has_chat_template
    edit_json(config, chat_template=[1])
    with pytest.raises(ValueError, match="must be text"):
        ji.load_tokenizer(tmp_path)


@pytest.fixture
def cached(folder, tmp_path, monkeypatch):
    """Two revisions in a Hub cache, offline. Only "tuned" has a tokenizer, and its weights are halved."""
    ji.save(halved(ji.load(folder)), tmp_path / "tuned")
    repo = tmp_path / "hub" / "models--someone--tiny"
    (repo / "refs").mkdir(parents=True)
    for (branch, commit), files in zip(COMMITS.items(), (folder, save_tokenizer(tmp_path / "tuned")), strict=True):
        (repo / "refs" / branch).write_text(commit)
        (repo / "snapshots" / commit).mkdir(parents=True)
        for path in files.iterdir():
            (repo / "snapshots" / commit / path.name).symlink_to(path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repo


def test_revisions_offline(cached, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, tuned = ji.load("~/model"), ji.load("~/tuned")
    assert_same_model(ji.load(REPO), model)
    assert_same_model(ji.load(REPO, revision=COMMITS["tuned"]), tuned)
    llm = ji.LLM(REPO, revision="tuned", max_num_seqs=1)
    assert_same_model(llm.model, tuned)
    assert llm.tokenizer.encode("Hi") == ji.load_tokenizer(REPO, revision="tuned").encode("Hi")
    for path, revision, message in [(REPO, "v9", "v9 is not fully"), (REPO, 2, "a tag"), (folder, "main", "a folder")]:
        with pytest.raises(ValueError, match=message):
            ji.load(path, revision=revision)
    with pytest.raises(ValueError, match=r"Give it to ji\.load"):
        ji.LLM(model, revision="tuned")
    (folder / "generation_config.json").unlink()
    with pytest.raises(ValueError, match=r"generation_config\.json .* is a link"):
        ji.load(REPO)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_the_commands_take_a_revision(cached, command, monkeypatch):
    monkeypatch.setattr(cli.options, "enable_compilation_cache", lambda: None)
    result = CliRunner().invoke(cli.app, [*command, "--model", REPO, "--revision", "v9"])
    assert "revision v9" in f"{result.exception} {result.output}"


def test_the_hub_gives_weights_from_the_commit_of_the_config(folder, tmp_path, monkeypatch):
    def download(repo, *, revision, allow_patterns, tqdm_class):
        asked.append(revision)
        (snapshot := tmp_path / COMMITS["tuned"]).mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: ["Q4/tiny.gguf"])
    assert_same_model(ji.load(REPO, revision="tuned"), ji.load(folder))
    assert asked == ["tuned", COMMITS["tuned"]]
    for place in (folder, tmp_path / COMMITS["tuned"]):
        (place / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="is GGUF"):
        ji.load(REPO)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("qwen3_moe", {"mlp.gate.weight": "mlp.router.weight"}),
        ("granitemoe", {"mtp.layers.0.mlp.": "mtp.layers.0.block_sparse_moe."}),
        ("granitemoe", {"0.mlp.gate.": "0.block_sparse_moe.router.layer.", "0.mlp.ex": "0.block_sparse_moe.ex"}),
    ],
    ids=["router", "head", "head's router"],
)
def test_other_names_of_routers_and_of_a_heads_experts(tmp_path, name, renames):
    ji.save(model := ji.random_model(CONFIGS[name] | {"mtp_num_hidden_layers": 1}, dtype="float32"), tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for old, new in renames.items():
        assert any(old in key for key in tensors)
        tensors = {key.replace(old, new): value for key, value in tensors.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert_same_model(ji.load(tmp_path, dtype="float32"), model)
