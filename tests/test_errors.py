"""A server chooses its status code by the kind of error."""

import shutil

import pytest

import jaxinfer as ji
from tests.checkpoint_files import edit_json
from tests.tiny import CONFIGS
from tests.tiny_tokenizer import save_tokenizer

DEEP = []
for _ in range(200):
    DEEP = [DEEP]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / "model"))


def test_bad_input_is_a_request_error(folder):
    llm = ji.LLM(folder, max_model_len=32)
    for call in (
        lambda: llm.generate(""),
        lambda: llm.generate("a" * 10**6),
        lambda: llm.generate([1, 999]),
        lambda: llm.generate("a", [ji.SamplingParams()] * 2),
        lambda: llm.chat([{"role": "user", "content": [{"type": "image"}]}]),
        lambda: llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs={"tools": DEEP}),
        lambda: llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs={"chat_template": "{{ 1 / 0 }}"}),
        lambda: llm.loglikelihood([[]], [[1]]),
        lambda: llm.abort(7),
        lambda: ji.SamplingParams(top_p=2),
        lambda: ji.SamplingParams(n=0),
        lambda: ji.generate(llm.model, [[1]], [1], 0),
        lambda: ji.forward(llm.model, [[-1]]),
    ):
        with pytest.raises(ji.RequestError):
            call()
    llm.close()
    with pytest.raises(ji.EngineClosed):
        llm.generate("a")


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
        lambda folder: (folder / "tokenizer.json").write_text("{}"),
        lambda folder: (folder / "config.json").write_text("[" * 10**5),
        lambda folder: edit_json(folder / "config.json", a=DEEP),
        lambda folder: edit_json(folder / "config.json", model_type="bert"),
        lambda folder: edit_json(folder / "config.json", hidden_act="relu"),
        lambda folder: edit_json(folder / "config.json", num_hidden_layers=3),
    ],
)
def test_bad_files_are_a_checkpoint_error(folder, damage):
    damage(folder)
    with pytest.raises(ji.CheckpointError):
        ji.LLM(folder)


def test_a_config_given_as_a_dict_is_a_checkpoints_too():
    with pytest.raises(ji.CheckpointError):
        ji.random_model(CONFIGS["llama"] | {"a": DEEP})


def test_loading_is_logged(folder, caplog):
    with caplog.at_level("INFO", "jaxinfer"):
        ji.load(folder, dtype="bfloat16")
    assert [f"{folder} in bfloat16" in message for message in caplog.messages] == [True]
