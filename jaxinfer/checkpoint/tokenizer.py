"""A checkpoint's tokenizer, with its chat template."""

import functools
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

import tokenizers

from jaxinfer.checkpoint.chat_template import Conversation, render, text_messages
from jaxinfer.checkpoint.source import Source
from jaxinfer.models.families.entries import Entries
from jaxinfer.quoting import quoted
from jaxinfer.validation import integer_array

# Options of transformers' apply_chat_template that a template would pass over in silence.
_NOT_TEMPLATE_ARGUMENTS = {"messages", "chat_template", "continue_final_message", "truncation", "max_length"}


class Tokenizer:
    """Text to token ids and back. Get one from `load_tokenizer`."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str], template: str | None) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._named_tokens = dict(named_tokens)
        self._template = template
        added = backend.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        self.bos_token_id: int | None = self._named_id("bos_token")
        self.eos_token_id: int | None = self._named_id("eos_token")

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that already starts with the BOS token does not get a second."""
        encoding = self._encode(text, add_special_tokens)
        ids = encoding.ids
        if ids[:2] == [self.bos_token_id] * 2 and encoding.sequence_ids[0] is None:
            return ids[1:]
        return ids

    def decode(self, token_ids: Any, *, skip_special_tokens: bool = True) -> str:
        """Ids that only pad the model's vocabulary have no text."""
        ids = integer_array("token_ids", token_ids, ("length",)).tolist()
        if ids and not 0 <= min(ids) <= max(ids) < 2**32:
            raise ValueError(f"Token ids run from {min(ids)} to {max(ids)}, which no vocabulary does.")
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def encode_chat(self, messages: Conversation, /, **template_kwargs: Any) -> list[int]:
        """The ids of a conversation under the checkpoint's template, ready for the assistant's turn.

        A control token spelled out inside a message is encoded as ordinary text, so a message cannot forge a turn.
        """
        if self._template is None:
            raise ValueError("This checkpoint has no chat template. Give it plain prompts, with `generate`.")
        for name in sorted(_NOT_TEMPLATE_ARGUMENTS & {name for name, value in template_kwargs.items() if value}):
            raise ValueError(
                f"{quoted(name)} is not an argument of a chat template, and jaxinfer does not implement it."
            )
        marker = uuid.uuid4().hex  # put inside each spelled-out control token, to hide it until the split is done
        variables: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables |= self._named_tokens | template_kwargs | {"messages": text_messages(messages)}
        for name in ("messages", "tools", "documents"):
            variables[name] = self._hide_control_tokens(variables[name], marker)
        text = render(self._template, variables)
        return self._encode_with_hidden(text, marker) if marker in text else self._encode(text, False).ids

    def _strip_special(self, text: str) -> str:
        return self._control_tokens.sub("", text)

    def _named_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self._named_tokens[name]) if name in self._named_tokens else None

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise ValueError(f"Expected text, not {type(text).__name__}.")
        if broken := re.search("[\ud800-\udfff]", text):
            raise ValueError(f"The text is not valid Unicode at character {broken.start()}. Check its encoding.")
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    @functools.cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    def _hide_control_tokens(self, value: Any, marker: str) -> Any:
        if isinstance(value, str):
            return self._control_tokens.sub(lambda found: found[0][0] + marker + found[0][1:], value)
        if isinstance(value, Mapping):
            return dict(self._hide_control_tokens(list(value.items()), marker))
        if isinstance(value, list | tuple):
            return [self._hide_control_tokens(item, marker) for item in value]
        return value

    def _encode_with_hidden(self, text: str, marker: str) -> list[int]:
        """Encodes again, as literal text, each stretch between real control tokens that has a hidden one in it."""
        encoding, special = self._encode(text, False), set(self._special_ids.values())
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (token_start, token_end) in [
            *zip(encoding.ids, encoding.offsets, strict=True),
            (-1, (len(text), 0)),
        ]:
            if token != -1 and token not in special:
                stretch.append(token)
                continue
            if marker in text[start:token_start]:
                literal = text[start:token_start].replace(marker, "")
                stretch = self._literal_backend.encode(literal, add_special_tokens=False).ids
            ids += [*stretch, token]
            stretch, start = [], token_end
        return ids[:-1]

    def __repr__(self) -> str:
        return f"Tokenizer({self._backend.get_vocab_size()} tokens)"


def load_tokenizer(path: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer.json and the chat template of a Hub id or a folder."""
    source = Source(path, revision)
    return _read(source, source.text("tokenizer.json", required=True) or "")


def check_tokenizer(tokenizer: Any) -> None:
    if not isinstance(tokenizer, Tokenizer):
        raise ValueError(f"tokenizer must come from ji.load_tokenizer, not be a {type(tokenizer).__name__}.")


def find_tokenizer(source: Source) -> Tokenizer | None:
    definition = source.text("tokenizer.json")
    return None if definition is None else _read(source, definition)


def stop_tokens_of_tokenizer(source: Source) -> set[int]:
    """The EOS token's id. Most configs list it, which spares parsing the vocabulary."""
    config = source.json("tokenizer_config.json") or {}
    eos = _named_tokens(source, config).get("eos_token")
    if eos is None:
        return set()
    added = Entries(config).section("added_tokens_decoder")
    if listed := {int(index) for index, token in added.items() if index.isdecimal() and _content(token) == eos}:
        return listed
    tokenizer = find_tokenizer(source)
    return set() if tokenizer is None or tokenizer.eos_token_id is None else {tokenizer.eos_token_id}


def _read(source: Source, definition: str) -> Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"tokenizer.json of {source.name} is not a tokenizer: {error}") from error
    config = source.json("tokenizer_config.json") or {}
    template = source.text("chat_template.jinja") or config.get("chat_template")
    if isinstance(template, list) and all(isinstance(entry, Mapping) for entry in template):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    if not isinstance(template, str | None):
        raise ValueError(f"The chat_template of {source.name} must be text, or a list of named templates.")
    return Tokenizer(backend, _named_tokens(source, config), template or None)


def _named_tokens(source: Source, config: Mapping[str, Any]) -> dict[str, str]:
    """Such as {"eos_token": "<|im_end|>"}."""
    entries = dict(config) if config.get("eos_token") else (source.json("special_tokens_map.json") or {}) | dict(config)
    named = {name: _content(token) for name, token in entries.items() if name.endswith("_token")}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, Mapping) else token
