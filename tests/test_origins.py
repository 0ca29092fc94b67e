"""A model keeps its own checkpoint's tokenizer, though `jit` takes checkpoints of one architecture for one."""

import itertools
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
