import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxinfer as ji
from jaxinfer import training
from tests.tiny import assert_close, random_tokens

GREEDY = ji.SamplingParams(temperature=0, max_tokens=28, ignore_eos=True)
PROMPTS = random_tokens(72, 4)


@pytest.fixture(scope="module")
def base(checkpoint):
    return ji.load(checkpoint("qwen2"), dtype="float32")


@pytest.fixture(scope="module")
def trained(base):
    options = {"epochs": 12, "batch_tokens": 256, "max_length": 32, "learning_rate": 1e-2, "progress": False}
    return training.train_head(base, prompts=PROMPTS[:64], sampling=GREEDY, **options)


def held_out(model, **options):
    prompts, key = PROMPTS[64:], jax.random.key(0)
    return ji.generate(model, prompts, [4] * 8, key, sampling=GREEDY, num_speculative_tokens=3, **options)


def same_leaves(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))


@pytest.mark.slow
def test_training_raises_acceptance_and_leaves_the_model_alone(base, trained):
    before, after = held_out(training.attach_head(base)), held_out(trained)
    shares = [each.accepted_by_position.sum(axis=0) / each.drafted_by_position.sum(axis=0) for each in (before, after)]
    assert shares[0][0] < 0.05 and shares[1][0] > 0.2 and shares[1][1] > 0.05
    assert after.tokens.tolist() == before.tokens.tolist()
    assert same_leaves(trained.replace(mtp=None, config=base.config), base) and not base.has_mtp_head


@pytest.mark.slow
def test_a_saved_head_drafts_the_same_from_its_folder(base, trained, tmp_path):
    training.save_head(trained, tmp_path / "new" / "head")
    expected = held_out(trained)
    assert same_leaves(training.load_head(base, tmp_path / "new" / "head"), trained)
    assert held_out(base, drafter=tmp_path / "new" / "head").num_accepted.tolist() == expected.num_accepted.tolist()

    llm = ji.LLM(base, num_speculative_tokens=3, drafter=str(tmp_path / "new" / "head"), max_model_len=32)
    llm.update_weights(training.attach_head(base))  # the folder's head stays
    assert [each.num_accepted for each in llm.generate(PROMPTS[64:], GREEDY)] == expected.num_accepted.tolist()
    llm.update_weights(jax.tree.map(lambda weight: weight + 0, llm.model))
    llm.update_weights(
        jax.jit(lambda model: jax.tree.map(lambda weight: weight + 0, model), donate_argnums=0)(llm.model)
    )
    assert [each.num_accepted for each in llm.generate(PROMPTS[64:], GREEDY)] == expected.num_accepted.tolist()


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_texts_train_a_checkpoints_own_head_on_a_mesh_as_on_one_device(with_mtp, drafting, tmp_path):
    texts, tokens = [row[:length] for row, length in zip(random_tokens(3, 40), (40, 1, 9), strict=True)], PROMPTS[:2]
    options = {
        "texts": texts,
        "epochs": 2,
        "max_length": 16,
        "draft_steps": 2,
        "learning_rate": 1e-3,
        "progress": False,
    }
    sharded = ji.load(with_mtp(), dtype="float32", mesh=ji.make_mesh(ep=2, dcp=2))
    training.save_head(training.train_head(sharded, **options), tmp_path)
    before, alone, on_mesh = (
        np.asarray(training.head_logits(model, tokens))[0, :, :-1]
        for model in (drafting, training.train_head(drafting, **options), training.load_head(drafting, tmp_path))
    )
    assert np.abs(on_mesh - alone).max() < 0.1 * np.abs(before - alone).max()


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [False, True])
def test_the_progress_bar_stays_out_of_logs(base, capsys, monkeypatch, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    training.train_head(base, texts=PROMPTS[:1], epochs=1, draft_steps=1)
    assert ("Training" in capsys.readouterr().err) == terminal


def write_version_1(folder, model, **changes):
    """By the format's description, and not by `save_head`, so that a change of both cannot pass."""
    shapes = {"fc": (48, 96), "norm": (48,), "pre_fc_norm_embedding": (48,), "pre_fc_norm_hidden": (48,)}
    layer = {"input_layernorm": (48,), "post_attention_layernorm": (48,), "mlp.down_proj": (48, 24)}
    layer |= {"mlp.gate_proj": (24, 48), "mlp.up_proj": (24, 48), "self_attn.o_proj": (48, 96)}
    layer |= {"self_attn.q_proj": (96, 48), "self_attn.k_proj": (32, 48), "self_attn.v_proj": (32, 48)}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {f"mtp.{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors["fingerprint"] = np.asarray(model.embedding)[np.arange(32) * 211 // 32]
    metadata = {"format": "jaxinfer-mtp-head", "version": "1", "mlp_size": "24"}
    metadata["model"] = "2 layers, hidden size 48, vocabulary 211"
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "mtp.safetensors", metadata | changes)
    return tensors


def test_format_version_1_opens_whole(checkpoint, tmp_path):
    model = ji.load(checkpoint("llama"), dtype="float32")
    tensors = write_version_1(tmp_path / "old", model)
    training.save_head(loaded := training.load_head(model, tmp_path / "old"), tmp_path / "new")
    assert same_leaves(safetensors.numpy.load_file(tmp_path / "new" / "mtp.safetensors"), tensors)
    half = training.load_head(ji.load(checkpoint("llama"), dtype="float16"), tmp_path / "old")
    assert_close(*(training.head_logits(each, PROMPTS[:1])[0, :, :-1] for each in (half, loaded)), 0.05)


def test_heads_that_do_not_belong_are_refused(base, hybrid, checkpoint, tmp_path):
    training.save_head(training.attach_head(base), tmp_path / "good")
    llama = ji.load(checkpoint("llama"), dtype="float32")
    write_version_1(tmp_path / "future", llama, version="2")
    write_version_1(tmp_path / "foreign", llama, format="pt")
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "mtp.safetensors").write_bytes((tmp_path / "good" / "mtp.safetensors").read_bytes()[:-9])
    for message, model, folder in [
        ("another model: 2 layers.*This one is 3 layers", hybrid, "good"),
        ("another model, or is damaged", llama, "good"),
        ("same shape but with other weights", base.replace(embedding=base.embedding[::-1]), "good"),
        ("format version 2", llama, "future"),
        ("not written by save_head", llama, "foreign"),
        ("mtp.safetensors", base, "cut"),
        ("is a file", base, "good/mtp.safetensors"),
        ("There is no", base, ""),
    ]:
        with pytest.raises(ValueError, match=message):
            ji.LLM(model, num_speculative_tokens=1, drafter=tmp_path / folder)


def test_bad_training_input(base, tmp_path):
    for message, options in {
        "nothing to learn from": {"texts": [[3]]},
        "needs a tokenizer": {"texts": ["hello"]},
        "Text 1 has the token id 211": {"texts": [[1, 2], [211]]},
        "with max_tokens": {"prompts": [[1]], "sampling": dataclasses.replace(GREEDY, max_tokens=None)},
        "draft_steps=9": {"draft_steps": 9},
        "learning_rate=0": {"learning_rate": 0},
    }.items():
        with pytest.raises(ValueError, match=message):
            training.train_head(base, **options)
    with pytest.raises(ValueError, match="no MTP head to save"):
        training.save_head(base, tmp_path)
