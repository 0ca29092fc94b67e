import json
import os
import shutil

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer import training
from jaxinfer.checkpoint import weight_files
from tests.checkpoint_files import assert_same_model, contents, edit_json, edit_tensors, halved
from tests.family_table import QUICK
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens
from tests.tiny_tokenizer import save_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / "model"))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 100_000)


@pytest.mark.slow_except(*QUICK)
@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_comes_back_and_runs_in_transformers(checkpoint, tmp_path, small_shards, name):
    model = ji.load(checkpoint(name), dtype="float32")
    model = model if model.config.connection else training.attach_head(model)
    ji.save(model, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_model(ji.load(tmp_path, dtype="float32"), model)
    tokens = random_tokens(1, 9)
    assert_close(Reference(tmp_path).logits(tokens), Reference(checkpoint(name)).logits(tokens), 1e-6)


@pytest.mark.slow_except(*QUICK)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_mesh_writes_the_same_files(checkpoint, tmp_path, name):
    if len(jax.devices()) < 4:
        pytest.skip("needs four devices")
    model = ji.load(checkpoint(name), dtype="bfloat16")
    mesh = ji.make_mesh(ep=2, tp=2) if model.config.mixtures else ji.make_mesh(tp=2, dcp=2)
    ji.save(model, tmp_path / "one")
    ji.save(ji.load(checkpoint(name), dtype="bfloat16", mesh=mesh), tmp_path / "mesh")
    assert contents(tmp_path / "mesh") == contents(tmp_path / "one")
    assert_same_model(ji.load(tmp_path / "mesh", dtype="bfloat16"), model)
    assert json.loads((tmp_path / "one" / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_a_checkpoints_own_head_comes_back(with_mtp, tmp_path, name):
    mesh = ji.make_mesh(tp=min(2, len(jax.devices())))
    ji.save(ji.load(with_mtp(name), dtype="float32", mesh=mesh), tmp_path)
    assert_same_model(ji.load(tmp_path, dtype="float32"), ji.load(with_mtp(name), dtype="float32"))
    drafts = [Reference(path).draft_logits([5, 6, 7, 8], [9]) for path in (tmp_path, with_mtp(name))]
    assert_close(*drafts, 1e-6)


def test_the_config_follows_the_model(with_mtp, folder, tmp_path):
    def saved(model):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        ji.save(model, tmp_path / "out")
        return json.loads((tmp_path / "out" / "config.json").read_text())

    edit_tensors(folder, {"lm_head.weight": np.ones((211, 48), np.float32)})
    assert saved(ji.load(folder))["tie_word_embeddings"] is False
    source = shutil.copytree(with_mtp(), tmp_path / "moe")
    edit_json(source / "config.json", mtp_num_hidden_layers=1)
    models = ji.load(source), ji.load(source, mtp=False), training.attach_head(ji.load(source))
    assert [saved(model)["mtp_num_hidden_layers"] for model in models] == [1, 0, 0]
    text_only = saved(ji.load(with_mtp("qwen3_5")))
    assert (text_only["model_type"], text_only["architectures"]) == ("qwen3_5_text", ["Qwen3_5ForCausalLM"])


def test_the_tokenizer_and_generation_config_outlive_their_folder(folder, tmp_path, monkeypatch):
    edit_json(folder / "generation_config.json", do_sample=True, top_k=7, eos_token_id=9)
    model, ids = ji.load(folder), ji.load_tokenizer(folder).encode_chat(CHAT)
    shutil.rmtree(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    ji.save(model, "~/new/out")
    llm = ji.LLM(out := tmp_path / "new" / "out", max_num_seqs=1)
    assert llm.tokenizer.encode_chat(CHAT) == ids and llm.model.config == model.config
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1

    (other := tmp_path / "other").mkdir()
    (save_tokenizer(other) / "chat_template.jinja").unlink()
    ji.save(model, out, tokenizer=other)
    assert not ji.load_tokenizer(out).has_chat_template


def test_saving_over_the_source_leaves_nothing_stale(folder, monkeypatch):
    (folder / "README.md").write_text("Mine")
    model, before = ji.load(folder), set(os.listdir(folder))
    for size in (100_000, 50_000, 100_000, 10**9):
        monkeypatch.setattr(weight_files, "SHARD_BYTES", size)
        ji.save(expected := halved(ji.load(folder)), folder)
        assert_same_model(ji.load(folder), expected)
        if size < 10**9:
            index = json.loads((folder / "model.safetensors.index.json").read_text())
            assert {path.name for path in folder.glob("*.safetensors")} == set(index["weight_map"].values())
    assert set(os.listdir(folder)) == before
    np.testing.assert_array_equal(np.asarray(model.embedding) / 16, expected.embedding)


def test_links_are_replaced_and_their_targets_kept(folder, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    before = contents(folder)
    ji.save(model := halved(ji.load(links)), links)
    assert_same_model(ji.load(links), model)
    assert contents(folder) == before


def test_refusals(folder, checkpoint, tmp_path):
    def refused(message, model, path=folder, **options):
        with pytest.raises(ValueError, match=message):
            ji.save(model, path, **options)

    model, before = ji.load(folder), contents(folder)
    refused("must come from ji.load", str(folder))
    refused("Expected the path", model, "")
    refused("is a file", model, folder / "config.json")
    refused("Cannot save", model, folder / "config.json" / "below")
    refused("has no tokenizer.json", model, tokenizer=tmp_path)
    refused(r"embedding has shape \[5, 48\]", model.replace(embedding=np.asarray(model.embedding)[:5]))
    refused(r"model\.head was added.*no longer describes", model.replace(head=model.embedding))
    refused("is int32", jax.tree.map(lambda weight: np.asarray(weight, np.int32), model))
    refused("image encoder", model, shutil.copytree(checkpoint("qwen3_5"), tmp_path / "images"))
    jax.eval_shape(lambda traced: refused("under jit", traced), model)
    model.embedding.delete()
    refused("donated", model)
    assert contents(folder) == before


def test_save_head_does_not_replace_a_shard(folder):
    model = training.attach_head(ji.load(folder))
    (folder / "model.safetensors").rename(folder / "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": "mtp.safetensors"}}))
    with pytest.raises(ValueError, match="part of the checkpoint"):
        training.save_head(model, folder)


def test_a_head_that_was_not_loaded_is_not_saved_over(with_mtp, tmp_path):
    folder = shutil.copytree(with_mtp(), tmp_path / "model")
    with pytest.raises(ValueError, match="MTP head, which would be lost"):
        ji.save(ji.load(folder, mtp=False), folder)
    assert contents(folder) == contents(with_mtp())


def test_another_tokenizers_files_go_and_half_a_tokenizer_is_not_written(folder, tmp_path):
    other = tmp_path / "other"
    (other / "additional_chat_templates").mkdir(parents=True)
    for target in (folder, other):
        (target / "vocab.json").write_text("{}")
        ji.save(ji.load(folder), target)
    assert contents(folder).keys() - contents(other).keys() == {"vocab.json"}
    assert "additional_chat_templates" not in contents(other)

    (folder / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="no tokenizer is saved"):
        ji.save(ji.load(folder), tmp_path / "bare")
    assert contents(tmp_path / "bare").keys() == {"config.json", "generation_config.json", "model.safetensors"}


def test_a_value_head_is_left_out_with_a_warning_and_never_saved_over(folder):
    expected = ji.load(folder)
    edit_tensors(folder, {"v_head.summary.weight": np.ones((1, 48), np.float32), "v_head.summary.bias": np.ones(1)})
    with pytest.warns(UserWarning, match=r"v_head\.summary\.\w+ \(and 1 more\), which is left out"):
        assert_same_model(ji.load(folder), expected)
    with pytest.raises(ValueError, match=r"v_head.*would be lost"):
        ji.save(expected, folder)
    edit_tensors(folder, {"lm_head.bias": np.ones(211, np.float32)})
    with pytest.raises(ValueError, match=r"lm_head\.bias, for which its config has no place"):
        ji.load(folder)
