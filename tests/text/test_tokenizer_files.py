"""A tokenizer means here what it means to transformers, however its files are laid out, and so does a saved one."""

import json
import random
import shutil

import numpy as np
import pytest

import jaxinfer as ji
from tests.checkpoint_files import edit_json
from tests.text.designs import DESIGNS, VOCAB, assistant, byte_level_backend, call, random_text, their_tokenizer, user
from tests.text.layouts import LAYOUTS, write_json
from tests.tiny import CONFIGS

TOKENS = [*(token for design in DESIGNS.values() for token in sum(design, ())), "<pad>", "e\u0301", "'S", "1234"]


def assert_same_tokenizer(ours, folder):
    theirs, rng = their_tokenizer(folder), random.Random(0)
    for name in ("bos_token_id", "eos_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    for _ in range(60):
        text = "".join(random_text(rng, 3) + rng.choice(TOKENS) for _ in range(3))
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for tools in (None, [{"name": random_text(rng)}]):
        messages = [user(random_text(rng)), assistant(random_text(rng), tool_calls=[call({"a": 1})]), user(" b")]
        expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(messages, tools=tools) == expected


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    ji.save(ji.random_model(CONFIGS["llama"] | {"vocab_size": VOCAB}), folder := tmp_path_factory.mktemp("weights"))
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_loads_and_saves_as_transformers_reads_it(weights, tmp_path, name):
    LAYOUTS[name](source := shutil.copytree(weights, tmp_path / "source"))
    tokenizer, model = ji.load_tokenizer(source), ji.load(source)
    assert_same_tokenizer(tokenizer, source)
    assert model.config.stop_token_ids == (tokenizer.eos_token_id,)

    for other in ("named_templates_in_files", "qwen_vocabulary", "names_in_the_older_file"):  # of which nothing stays
        (folder := tmp_path / other).mkdir()
        LAYOUTS[other](folder)
        ji.save(model, folder)
        assert_same_tokenizer(tokenizer, folder)
    ji.save(ji.load(weights), tmp_path / "given", tokenizer=source)
    assert_same_tokenizer(tokenizer, tmp_path / "given")
    assert_same_tokenizer(ji.LLM(model, max_model_len=64).tokenizer, source)


def test_tokens_that_only_the_config_lists(tmp_path):
    backend = byte_level_backend()
    backend.save(str(tmp_path / "tokenizer.json"))
    size = backend.get_vocab_size()
    listed = {size: {"content": "<|done|>", "special": True}, size + 1: {"content": "<plan>", "special": False}}
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": "<|done|>", "added_tokens_decoder": listed})
    tokenizer = ji.load_tokenizer(tmp_path)
    assert tokenizer.encode("<plan>a<|done|>") == [size + 1, backend.token_to_id("a"), size]
    assert tokenizer.eos_token_id == size and tokenizer.decode([size + 1, size]) == "<plan>"

    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={size + 5: listed[size]})
    with pytest.warns(UserWarning, match=f"as {size + 5}, but in its vocabulary it is {size}"):
        ji.load_tokenizer(tmp_path)


def test_what_only_the_source_folder_said_is_written_down(weights, tmp_path):
    """Its class came from the model's type, and its EOS from a file that transformers passes over."""
    LAYOUTS["qwen_vocabulary"](tmp_path)
    added = json.loads((tmp_path / "added_tokens.json").read_text())
    listed = {index: {"content": token, "special": True} for token, index in added.items()}
    config = {"chat_template": "{{ messages[0].content }}{{ tools }}{{ eos_token }}", "added_tokens_decoder": listed}
    write_json(tmp_path / "tokenizer_config.json", config)
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": "<|im_end|>"})
    with pytest.raises(ValueError, match="tokenizer_class is None"):
        ji.load_tokenizer(tmp_path)
    write_json(tmp_path / "config.json", {"model_type": "qwen2"})
    ji.save(ji.load(weights), tmp_path / "saved", tokenizer=tmp_path)
    with pytest.warns(UserWarning, match="never reads tool_calls"):
        assert_same_tokenizer(tokenizer := ji.load_tokenizer(tmp_path), tmp_path / "saved")
    assert tokenizer.eos_token_id == added["<|im_end|>"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["gpt2_vocabulary", "named_templates_in_files"])
def test_files_saved_on_windows(tmp_path, name, encoding):
    (clean := tmp_path / "clean").mkdir()
    LAYOUTS[name](clean)
    for path in filter(lambda path: path.is_file(), shutil.copytree(clean, tmp_path / "windows").rglob("*")):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert_same_tokenizer(ji.load_tokenizer(tmp_path / "windows"), clean)


@pytest.mark.parametrize("name", DESIGNS)
def test_the_vocabulary_and_its_tokens(design, design_folder, name):
    ours, theirs, rng = design(name), their_tokenizer(design_folder(name)), random.Random(0)
    assert (ours.vocab_size, ours.pad_token_id) == (len(theirs), theirs.pad_token_id)
    every = list(range(ours.vocab_size))
    assert ours.convert_ids_to_tokens(np.array(every)) == theirs.convert_ids_to_tokens(every)
    assert ours.convert_ids_to_tokens(np.int32(5)) == theirs.convert_ids_to_tokens(5)
    assert (ours.convert_ids_to_tokens(VOCAB), ours.token_bytes(VOCAB)) == (None, b"")
    for _ in range(100):
        text = f"a{random_text(rng)}{rng.choice(TOKENS)}<ø>"
        ids = ours.encode(text, add_special_tokens=False)
        assert b"".join(map(ours.token_bytes, np.array(ids))) == (" " * (name == "byte_fallback") + text).encode()
    rows = np.random.default_rng(0).integers(ours.vocab_size, size=(5, 9))
    for skip in (True, False):
        assert ours.batch_decode(rows, skip_special_tokens=skip) == theirs.batch_decode(rows, skip_special_tokens=skip)
    assert ours.batch_decode([[], rows[0, :2].tolist()]) == ["", ours.decode(rows[0, :2])]
    for bad in (
        lambda: ours.batch_decode([1, 2]),
        lambda: ours.batch_decode(np.array(3)),
        lambda: ours.token_bytes(-1),
        lambda: ours.convert_ids_to_tokens("a"),
    ):
        with pytest.raises(ValueError, match="must be"):
            bad()
