"""A model keeps its own checkpoint's tokenizer, though `jit` takes checkpoints of one architecture for one."""

import copy
import dataclasses
import itertools
import json
import pickle
import shutil

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests.checkpoint_files import edit_json, edit_tensors
from tests.tiny_tokenizer import save_tokenizer

EMBEDDING = "model.embed_tokens.weight"
LENGTHS = itertools.count(300)


@pytest.fixture
def load(checkpoint, tmp_path):
    """Checkpoints whose template is their name. Each test has an architecture of its own, which no other has used."""
    length = next(LENGTHS)

    def load(name, noise):
        folder = save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / name))
        (folder / "chat_template.jinja").write_text(name)
        edit_json(folder / "config.json", max_position_embeddings=length)
        embedding = np.asarray(ji.load(checkpoint("llama")).embedding)
        change = np.random.default_rng(list(name.encode())).normal(0, noise, embedding.shape)
        edit_tensors(folder, {EMBEDDING: embedding + change.astype(np.float32)})
        return ji.load(folder)

    return load


@pytest.fixture
def saved_as(tmp_path):
    def saved_as(model, **options):
        ji.save(model, tmp_path / "out", **options)
        return (tmp_path / "out" / "chat_template.jinja").read_text()

    return saved_as


def new_step():
    return jax.jit(lambda model: jax.tree.map(lambda weight: (0.9 * weight + 1e-3).astype("bfloat16"), model))


def test_copies_that_differ_only_in_their_sampling_defaults_keep_them(checkpoint, tmp_path):
    same = jax.jit(lambda model: model)
    for temperature in (0.25, 0.75):
        folder = save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / str(temperature)))
        (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": temperature}))
        assert ji.LLM(same(ji.load(folder))).default_sampling_params.temperature == temperature


def test_two_checkpoints_through_one_jit_keep_their_own(load, saved_as, no_compilation):
    base, tuned, step = load("base", 0), load("tuned", 0.02), new_step()
    first = step(base)
    with no_compilation():
        second = step(tuned)
    del base, tuned
    assert (saved_as(first), saved_as(second)) == ("base", "tuned")
    assert saved_as(pickle.loads(pickle.dumps(second))) == "tuned"
    tokenizer = ji.LLM(second).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "a"}])) == "tuned"


def test_a_chain_of_jits(load, saved_as):
    first, second, third = (load(name, 0.02) for name in ("first", "second", "third"))
    step, other_step = new_step(), new_step()
    other_step(step(third)), step(first)
    assert saved_as(other_step(step(second))) == "second"


def test_where_the_weights_do_not_tell_save_asks(load, saved_as, tmp_path):
    base, twin, step = load("base", 0), load("twin", 0), new_step()
    assert saved_as(step(base)) == "base"  # the other has not been near a jit
    doubtful = step(twin)
    with pytest.raises(ValueError, match="Pass tokenizer="):
        saved_as(doubtful)
    with pytest.warns(UserWarning, match="Pass tokenizer="):
        assert ji.LLM(doubtful).tokenizer is None
    assert saved_as(doubtful, tokenizer=tmp_path / "twin") == "twin"
    assert (saved_as(base), saved_as(twin)) == ("base", "twin")
    assert saved_as(jax.tree.map(lambda a, b: (a + b) / 2, twin, base)) == "twin"


def test_a_random_model_neither_gains_a_tokenizer_nor_takes_one_away(load, saved_as, tmp_path):
    base, step = load("base", 0), new_step()
    unrelated = step(
        ji.random_model(tmp_path / "base").replace(
            config=base.config.__class__(
                **vars(base.config) | {"origin": ji.random_model(tmp_path / "base").config.origin}
            )
        )
    )
    assert saved_as(step(base)) == "base"
    ji.save(unrelated, tmp_path / "random")
    assert not (tmp_path / "random" / "tokenizer.json").exists()


def test_a_comparison_outside_jit_does_not_change_a_results_checkpoint(load, saved_as, tmp_path):
    policy = new_step()(load("base", 0))
    load("other", 0.02)
    ji.save(policy, tmp_path / "export", tokenizer=tmp_path / "other")
    jax.tree.map(lambda ours, exported: None, policy, ji.load(tmp_path / "export"))
    assert saved_as(policy) == "base"


def test_a_reference_model_in_the_same_step_is_no_candidate(load, saved_as):
    norm = jax.jit(lambda model: model.embedding.sum())

    @jax.jit
    def step(policy, reference):
        return jax.tree.map(lambda weight: weight + norm(policy) - norm(reference), policy)

    assert saved_as(step(load("base", 0), load("twin", 0))) == "base"


def test_files_that_differ_in_layout_alone_are_one_tokenizer(load, saved_as, tmp_path):
    base, step = load("base", 0), new_step()
    file = tmp_path / "base" / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=7))
    step(base)
    assert saved_as(step(ji.load(tmp_path / "base"))) == "base"


def test_copies_of_a_trained_model_do_not_grow(load):
    step, sizes = jax.jit(lambda model: model), []
    model = step(load("base", 0))
    for _ in range(12):
        model = step(pickle.loads(pickle.dumps(step(copy.deepcopy(model)))))
        sizes.append(len(pickle.dumps(model.config)))
    assert sizes[-1] == sizes[0]
    assert dataclasses.asdict(model.config)["family"] == "llama"
