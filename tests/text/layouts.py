"""The ways in which checkpoints lay a tokenizer out in files."""

import json

from tests.checkpoint_files import edit_json
from tests.text.designs import CHATML, DESIGNS, INSTRUCT, ROLES, byte_level_backend, save_design

LAYOUTS = {name: lambda folder, name=name: save_design(name, folder) for name in DESIGNS}


def layout(write):
    LAYOUTS[write.__name__] = write
    return write


def write_json(path, value):
    path.write_text(json.dumps(value))


def _vocabulary_only(folder, **settings):
    backend = byte_level_backend()
    backend.model.save(str(folder))
    size = backend.get_vocab_size()
    added = {
        token: size + place for place, token in enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>"])
    }
    write_json(folder / "added_tokens.json", added)
    names = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"], "unk_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", names | {"chat_template": CHATML} | settings)


@layout
def qwen_vocabulary(folder):
    _vocabulary_only(folder, tokenizer_class="Qwen2Tokenizer")


@layout
def gpt2_vocabulary(folder):
    _vocabulary_only(folder, tokenizer_class="GPT2Tokenizer", add_prefix_space=True, add_bos_token=True)


@layout
def llama_legacy(folder):
    save_design("byte_fallback", folder, legacy=True)


@layout
def llama_with_no_prefix_space(folder):
    save_design("byte_fallback", folder, add_prefix_space=False)


@layout
def names_in_the_older_file(folder):
    save_design("byte_level", folder, eos_token="<|endoftext|>", chat_template=INSTRUCT)
    names = {"bos_token": "<|im_start|>", "eos_token": {"content": "<|im_end|>", "rstrip": False}, "pad_token": "<pad>"}
    write_json(folder / "special_tokens_map.json", names | {"additional_special_tokens": ["[INST]"]})


@layout
def named_templates_in_files(folder):
    save_design("added_tokens", folder, chat_template="The files come first")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("Tools! " + ROLES, encoding="utf-8")
    (folder / "chat_template.jinja").write_text(ROLES, encoding="utf-8")


@layout
def named_templates_in_a_list(folder):
    named = [{"name": "tool_use", "template": "Tools! " + CHATML}, {"name": "default", "template": CHATML}]
    save_design("byte_level", folder, chat_template=named)


@layout
def flags_changed_by_the_config(folder):
    definition = json.loads((save_design("byte_level", folder) / "tokenizer.json").read_text(encoding="utf-8"))
    listed = {token.pop("id"): token | {"special": True, "rstrip": True} for token in definition["added_tokens"]}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)


@layout
def byte_level_under_llamas_class(folder):
    """As DeepSeek's. It has none of Llama's own tokens."""
    save_design("byte_level", folder, tokenizer_class="LlamaTokenizerFast")
