"""What a checkpoint leaves to its `tokenizer_class`: how text is split before the merges, and the usual tokens."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import quoted

Settings = Mapping[str, Any]  # tokenizer_config.json

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
}
_USUAL_CLASSES = {"gpt2": "GPT2Tokenizer"} | dict.fromkeys(
    ["qwen2", "qwen3", "qwen3_moe", "qwen3_next"], "Qwen2Tokenizer"
)


def class_of_model(config: Mapping[str, Any]) -> Any:
    """For a checkpoint whose tokenizer config names none."""
    return config.get("tokenizer_class") or _USUAL_CLASSES.get(str(config.get("model_type")))


def default_tokens(settings: Settings) -> dict[str, str]:
    return _DEFAULT_TOKENS.get(_class(settings), {})


def from_definition(definition: str, settings: Settings) -> tokenizers.Tokenizer:
    """From tokenizer.json.

    Llama 2's older files put a space after every special token, whatever `legacy` says. transformers 5 goes by `legacy`
    instead, and so does this, so that both make the same ids of a saved folder.
    """
    backend = tokenizers.Tokenizer.from_str(definition)
    if _class(settings) == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        spaced = settings.get("add_prefix_space") is not False
        scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(spaced))]
        backend.decoder = decoders.Sequence(steps)
    return backend


def from_vocabulary(vocabulary: str, merges: str, settings: Settings) -> tokenizers.Tokenizer:
    """From vocab.json and merges.txt."""
    name, spaced = _class(settings), bool(settings.get("add_prefix_space"))
    if name not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        raise CheckpointError(
            f"its tokenizer_class is {quoted(settings.get('tokenizer_class'))}, and without a tokenizer.json only "
            "GPT2Tokenizer and Qwen2Tokenizer can be read."
        )
    pairs = [line.partition(" ")[::2] for line in merges.split("\n") if line and not line.startswith("#version")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(json.loads(vocabulary), pairs))
    backend.decoder = decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=name == "GPT2Tokenizer")
    if name == "Qwen2Tokenizer":
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    return backend


def add_bos_and_eos(backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str], settings: Settings) -> None:
    """Makes it add the BOS and EOS tokens that the settings ask for. A tokenizer.json already says that itself."""
    added = [name for name in ("bos_token", "eos_token") if settings.get(f"add_{name}") and name in named_tokens]
    backend.post_processor = processors.TemplateProcessing(
        single=[name for name in ("bos_token", "$A", "eos_token") if name in (*added, "$A")],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(named_tokens[name])], "tokens": [named_tokens[name]]}
            for name in added
        ],
    )


def _class(settings: Settings) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")
