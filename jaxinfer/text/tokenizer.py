"""Text to token ids and back."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import tokenizers

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_CHARACTERS, MAX_REQUESTS, bounded_list, check_limit
from jaxinfer.core.quoting import listed, quoted
from jaxinfer.core.validation import check_count, integer_array, is_list
from jaxinfer.core.warning import warn
from jaxinfer.text.chat_template import ChatTemplate
from jaxinfer.text.conversation import Conversation, plain_data, read_messages
from jaxinfer.text.tools import described

_PROBE_CHARACTERS = 2**16  # a long text is counted in pieces of this size
_PROBE_SLACK = 64  # more tokens than a cut between two pieces can add
_CACHED_TEMPLATES = 8

# Options of transformers' apply_chat_template. The first would change the ids, and the others only their form.
_REFUSED_OPTIONS = ("messages", "truncation", "max_length")
_IGNORED_OPTIONS = {"tokenize": True, "sanitize_control_tokens": True} | dict.fromkeys(
    ["return_assistant_tokens_mask", "return_dict", "return_tensors", "padding", "tokenizer_kwargs"], False
)

# A byte-level vocabulary spells the printable bytes as themselves, and the others in order from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class TooLong(RequestError):
    """A text has more tokens than were allowed, and has not been encoded to its end."""


class Tokenizer:
    """Turns text and conversations into token ids, and ids back into text.

    You will usually get one from `ji.load_tokenizer` or `LLM.tokenizer`, and not construct it.

    Args:
        backend: A `tokenizers.Tokenizer`. Its padding and truncation are turned off.
        named_tokens: The text of special tokens by name, such as `{"eos_token": "</s>"}`.
        template: A Jinja chat template, a dict of them by name, or None.
        response_template: The checkpoint's description of how a reply marks its reasoning and its tool calls, if it has
            one.

    Attributes:
        bos_token_id: The id of the beginning-of-sequence (BOS) token, or None if there is none.
        eos_token_id: The id of the end-of-sequence token, or None if there is none.

    Example:
        >>> tokenizer.decode(tokenizer.encode("Hello, world"))
        'Hello, world'
    """

    _response_template: str | None = None  # as JSON. An older pickle has none.

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        template: str | Mapping[str, str] | None,
        response_template: Mapping[str, Any] | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._named_tokens = dict(named_tokens)
        self._sources = {"default": template} if isinstance(template, str) else dict(template or {})
        self._templates: dict[str, ChatTemplate] = {}  # by source
        self._response_template = json.dumps(response_template) if response_template else None
        added = backend.get_added_tokens_decoder()
        self._added = {index: token.content for index, token in added.items()}
        self._special = {index: token.content for index, token in added.items() if token.special}
        self.bos_token_id: int | None = self._named_id("bos_token")
        self.eos_token_id: int | None = self._named_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        """The id of the padding token, or None if there is none."""
        return self._named_id("pad_token")

    @functools.cached_property
    def vocab_size(self) -> int:
        """The number of tokens, with the added ones. The model's vocabulary may be padded to a larger size."""
        return self._backend.get_vocab_size()

    @property
    def has_chat_template(self) -> bool:
        """Whether there is a chat template. Without one, only plain prompts work."""
        return bool(self._sources)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Turns a text into token ids.

        A special token that the text spells out is read as that token. For text that you do not trust, use
        `Tokenizer.encode_chat`.

        Args:
            text: The string to encode.
            add_special_tokens: Whether to add the tokens that the tokenizer puts around a text, such as a BOS. A text
                that already starts with the BOS does not get a second.

        Returns:
            A list of ids.

        Example:
            >>> ids = tokenizer.encode("Hello", add_special_tokens=False)
            >>> tokenizer.decode(ids)
            'Hello'
        """
        self._check_text(text)
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        ids = encoding.ids
        if ids[:2] == [self.bos_token_id] * 2 and encoding.sequence_ids[0] is None:
            return ids[1:]
        return ids

    def decode(self, token_ids: Any, *, skip_special_tokens: bool = True) -> str:
        """Turns token ids into text.

        Args:
            token_ids: A list or a vector of ids. Those that only pad the model's vocabulary have no text.
            skip_special_tokens: Whether to leave special tokens out.

        Returns:
            A string.

        Example:
            >>> tokenizer.decode([*tokenizer.encode("Hello"), tokenizer.eos_token_id])
            'Hello'
        """
        return self._backend.decode(_checked_ids(token_ids), skip_special_tokens=skip_special_tokens)

    def batch_decode(self, sequences: Any, *, skip_special_tokens: bool = True) -> list[str]:
        """Turns each row of token ids into text.

        Args:
            sequences: An array with two axes, or a list of lists of ids. Padding is decoded like any other token, so
                cut each row to its length first.
            skip_special_tokens: Whether to leave special tokens out.

        Returns:
            A list with a string for each row.

        Example:
            >>> tokenizer.batch_decode([tokenizer.encode("Yes"), tokenizer.encode("No")])
            ['Yes', 'No']
        """
        if not is_list(sequences):
            raise RequestError(f"sequences must be a list of lists of token ids, not {quoted(sequences)}.")
        rows = bounded_list("sequences", sequences, MAX_REQUESTS, "rows", "Split it.")
        return self._backend.decode_batch(list(map(_checked_ids, rows)), skip_special_tokens=skip_special_tokens)

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        """Gives the vocabulary's own string for each id, such as "Ġthe".

        Args:
            ids: One id, or a list of them.

        Returns:
            One string, or a list of them. An id with no token gives None.

        Example:
            >>> tokenizer.convert_ids_to_tokens(tokenizer.encode("a", add_special_tokens=False))
            ['a']
        """
        if is_list(ids):
            return [self._added.get(each) or self._backend.id_to_token(each) for each in _checked_ids(ids)]
        return self.convert_ids_to_tokens([ids])[0]

    def token_bytes(self, token_id: int) -> bytes:
        """Gives the bytes that a token adds to the UTF-8 of a text that has already begun.

        Args:
            token_id: One id.

        Returns:
            The bytes, such as `b" the"`. They may be only a part of a character.

        Example:
            >>> b"".join(map(tokenizer.token_bytes, tokenizer.encode("Hi there", add_special_tokens=False)))
            b'Hi there'
        """
        index = token_id.item() if getattr(token_id, "ndim", 1) == 0 else token_id  # type: ignore[attr-defined]
        index = check_count("token_id", index, minimum=0, maximum=2**32 - 1)
        return self._bytes_after(index, index)

    def encode_chat(self, messages: Conversation, /, **template_kwargs: Any) -> list[int]:
        """Turns a conversation into token ids with the checkpoint's chat template, ready for the assistant's turn.

        A control token that a message or an argument spells out is encoded as ordinary text, so it cannot forge a turn.
        Only an assistant's message keeps its reasoning and tool-call tokens.

        Args:
            messages: A list of `{"role": ..., "content": ...}`, or of dataclasses or Pydantic models with those fields.
            **template_kwargs: `tools`, `documents`, `add_generation_prompt`, `continue_final_message` and
                `chat_template` mean what they do in transformers, except that `add_generation_prompt` is on unless the
                final message is continued. Any other argument, such as `enable_thinking`, is a variable of the
                template.

        Returns:
            A list of ids.

        Raises:
            RequestError: There is no chat template, or the conversation is malformed or the template refuses it.

        Example:
            >>> ids = tokenizer.encode_chat([{"role": "user", "content": "Name a river."}])
            >>> "Name a river." in tokenizer.decode(ids)
            True
        """
        return self._encode_chat(messages, template_kwargs)

    def __repr__(self) -> str:
        return f"Tokenizer({self.vocab_size} tokens)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_templates": {}}  # a compiled template cannot be pickled

    def _encode_chat(
        self,
        messages: Conversation,
        arguments: Mapping[str, Any],
        max_tokens: int | None = None,
        *,
        quiet: bool = False,
    ) -> list[int]:
        for name in filter(arguments.get, _REFUSED_OPTIONS):
            raise RequestError(f"{name!r} is not an argument of a chat template, and jaxinfer does not implement it.")
        checked, variables = read_messages(messages), plain_data("A template argument", arguments)
        if isinstance(tools := variables.get("tools"), list | tuple):
            variables["tools"] = described(tools)
        template = self._select_template(variables.pop("chat_template", None), tools)
        continued = variables.pop("continue_final_message", None)
        if variables.setdefault("add_generation_prompt", not continued) and continued:
            raise RequestError("add_generation_prompt opens a new turn, so it does not go with continue_final_message.")
        field = continued if isinstance(continued, str) else "content" if continued else None
        ids = template.encode(checked, variables, field, lambda text: self._check_text(text, max_tokens))
        if not quiet:
            template.warn_of_unread(checked, variables)
            for name, usual in _IGNORED_OPTIONS.items():
                if variables.get(name) is not None and bool(variables[name]) != usual:
                    option = f"{name}={quoted(variables[name])}"
                    warn(f"{option} has no effect: a chat is always encoded as a list of ids.")
        return ids

    def _select_template(self, wanted: Any, tools: Any) -> ChatTemplate:
        """`wanted` is a template's name, or a template."""
        if not isinstance(wanted, str | None):
            raise RequestError(f"chat_template must be a Jinja template or the name of one, not {quoted(wanted)}.")
        if not wanted and not self._sources:
            raise RequestError("This checkpoint has no chat template. Give it plain prompts, with `generate`.")
        wanted = self._template_name(wanted, tools)
        if wanted not in self._sources and "{" not in wanted:
            raise RequestError(
                f"This checkpoint has no chat template named {quoted(wanted)}. "
                f"Pass chat_template=, a Jinja template or one of these names: {listed(self._sources) or 'none'}."
            )
        source = self._sources.get(wanted, wanted)
        if (template := self._templates.get(source)) is None:
            template = ChatTemplate(source, self._backend, self._named_tokens)
            self._templates = dict([*self._templates.items(), (source, template)][-_CACHED_TEMPLATES:])
        return template

    def _template_name(self, wanted: str | None, tools: Any) -> str:
        return wanted or ("tool_use" if tools is not None and "tool_use" in self._sources else "default")

    def _check_text(self, text: Any, max_tokens: int | None = None) -> None:
        """Encoding takes tens of bytes a character, so a text that may be far too long is counted piece by piece."""
        if not isinstance(text, str):
            raise RequestError(f"Expected text, not {type(text).__name__}.")
        check_limit("The text", len(text), MAX_CHARACTERS, "characters", "Split it.")
        if broken := re.search("[\ud800-\udfff]", text):
            raise RequestError(f"The text is not valid Unicode at character {broken.start()}. Check its encoding.")
        if max_tokens is not None and len(text) > max(_PROBE_CHARACTERS, 4 * max_tokens):
            count = 0
            for start in range(0, len(text), _PROBE_CHARACTERS):
                count += len(self._backend.encode(text[start : start + _PROBE_CHARACTERS])) - _PROBE_SLACK
                if count > max_tokens:
                    raise TooLong

    def _bytes_after(self, previous: int | None, token_id: int) -> bytes:
        """A decoder may drop the space before a text's first token, so a token is decoded behind the one before it."""
        if (token := self._backend.id_to_token(token_id)) is None:
            return b""
        if token_id in self._special or (token_id in self._added and "ByteLevel" in self._decoders):
            return self._added[token_id].encode()
        if "ByteLevel" in self._decoders and _BYTE_OF.keys() >= set(token):
            return bytes(map(_BYTE_OF.__getitem__, token))
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        before = [] if previous is None else [previous]
        return self._backend.decode([*before, token_id])[len(self._backend.decode(before)) :].encode()

    def _has_text(self, token_id: int) -> bool:
        return token_id not in self._special and self._backend.id_to_token(token_id) is not None

    @functools.cached_property
    def _decoders(self) -> set[str]:
        state = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        return {step.get("type") for step in state.get("decoders", [state])}

    def _named_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self._named_tokens[name]) if name in self._named_tokens else None


def check_tokenizer(tokenizer: Any) -> None:
    if not isinstance(tokenizer, Tokenizer):
        raise RequestError(f"tokenizer must come from ji.load_tokenizer, not be a {type(tokenizer).__name__}.")


def _checked_ids(token_ids: Any) -> list[int]:
    ids = integer_array("token_ids", token_ids, ("length",)).tolist()
    if ids and not 0 <= min(ids) <= max(ids) < 2**32:
        raise RequestError(f"Token ids run from {min(ids)} to {max(ids)}, which no vocabulary does.")
    return ids
