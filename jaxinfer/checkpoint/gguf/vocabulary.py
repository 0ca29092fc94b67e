"""Turns the vocabulary of a GGUF file into the tokenizer files that it was made from."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from jaxinfer.checkpoint.tokenizer_classes import QWEN_SPLIT, add_bos_and_eos
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import quoted
from jaxinfer.models.families.reader import ConfigReader

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # types of token
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_QWEN_NAMES = ("qwen2", "deepseek-r1-qwen", "qwen35")
_LLAMA3_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# The file only names how text is split before the merges. None is GPT-2's way, and "digits" parts those first.
_SPLITS: dict[str, str | None] = {
    **dict.fromkeys([*_LLAMA3_NAMES, "dbrx", "smaug-bpe"], _LLAMA3_SPLIT),
    **dict.fromkeys(_QWEN_NAMES[:2], QWEN_SPLIT),
    "qwen35": QWEN_SPLIT.replace(r"]?\p{L}+", r"]?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),
    **dict.fromkeys(["smollm", "refact", "starcoder"], "digits"),
    **dict.fromkeys(["gpt-2", "granite-docling"]),
}
# Files often list one token that ends a reply where the checkpoint had several. llama.cpp stops at all of these.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE = "tokenizer.chat_template"


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._templates = {
            key: text for key, text in metadata.items() if key.partition(f"{_TEMPLATE}.")[2] or key == _TEMPLATE
        }
        self._reader = ConfigReader({key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()})
        self.tokens: list[str] = self._reader.items("tokens", str)
        self.types: list[int] = self._reader.items("token_type", int) or [NORMAL] * len(self.tokens)
        if len(self.types) != len(self.tokens):
            raise CheckpointError(f"This GGUF file has {len(self.tokens)} tokens, and types for {len(self.types)}.")

    def stop_token_ids(self) -> list[int]:
        listed = {index for name in ("eos", "eot", "eom") if (index := self._id_of(name)) is not None}
        return sorted(listed | {index for index, token in self._of_type(CONTROL).items() if token in _ENDS})

    def files(self) -> dict[str, str]:
        """Raises CheckpointError for a kind of tokenizer that is not known."""
        reader = self._reader
        kind, split = reader.take("model"), reader.take("pre")
        if kind == "llama":
            backend, spaced = self._sentencepiece(), reader.flag("add_space_prefix", True)
            settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": spaced}
        elif kind == "gpt2" and str(split) in _SPLITS:
            backend, settings = self._byte_level(split), {"tokenizer_class": "PreTrainedTokenizerFast"}
        else:
            raise CheckpointError(
                f"Its tokenizer is {quoted(kind)} with the split {quoted(split)}, which is not known."
            )
        for types, special in (((UNKNOWN, CONTROL), True), ((USER_DEFINED,), False)):
            added = self._of_type(*types).values()
            backend.add_tokens([tokenizers.AddedToken(token, special=special, normalized=False) for token in added])
        named = {name: self.tokens[index] for name, key in _NAMED.items() if (index := self._id_of(key)) is not None}
        adds = {"add_bos_token": reader.flag("add_bos_token", kind == "llama" or split in _LLAMA3_NAMES)}
        adds["add_eos_token"] = reader.flag("add_eos_token")
        add_bos_and_eos(backend, named, adds)
        templates = [
            {"name": key[len(_TEMPLATE) + 1 :] or "default", "template": text} for key, text in self._templates.items()
        ]
        settings |= named | adds | ({"chat_template": templates} if templates else {})
        return {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}

    def _id_of(self, name: str) -> int | None:
        index = self._reader.take(f"{name}_token_id")
        return index if type(index) is int and 0 <= index < len(self.tokens) else None

    def _of_type(self, *types: int) -> dict[int, str]:
        return {index: self.tokens[index] for index, kind in enumerate(self.types) if kind in types}

    def _ids(self) -> dict[str, int]:
        """Unused tokens at the end only pad the vocabulary to the size of the embedding."""
        used = max((index for index, kind in enumerate(self.types) if kind != UNUSED), default=-1) + 1
        return {token: index for index, token in enumerate(self.tokens[:used])}

    def _byte_level(self, name: str) -> tokenizers.Tokenizer:
        merges, split = [merge.partition(" ")[::2] for merge in self._reader.items("merges", str)], _SPLITS[name]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self._ids(), merges, ignore_merges=name in _LLAMA3_NAMES))
        steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split in (None, "digits"))]
        if split == "digits":
            steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
        elif split:
            steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(split), "isolated"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        if name in _QWEN_NAMES:
            backend.normalizer = normalizers.NFC()
        return backend

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        """SentencePiece joins the neighbours that make the token of the best score, so the scores order the merges."""
        ids, scores, normal = self._ids(), self._reader.items("scores", float), self._of_type(NORMAL)
        if len(scores) != len(self.tokens):
            raise CheckpointError(f"Its tokenizer has {len(self.tokens)} tokens, and scores for {len(scores)}.")
        best_first = (normal[index] for index in sorted(normal, key=lambda index: -scores[index]))
        halves = ((token[:cut], token[cut:]) for token in best_first for cut in range(len(token) - 1, 0, -1))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        unknown = next(iter(self._of_type(UNKNOWN).values()), None)
        return tokenizers.Tokenizer(
            tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
