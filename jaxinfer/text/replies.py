"""Parts what a model wrote in a chat into content, reasoning and tool calls, while it is written or afterwards."""

import copy
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_TEMPLATE_SECONDS
from jaxinfer.text.control_tokens import any_of
from jaxinfer.text.reply_formats import Field, Found, Marker, ReplyFormat, reply_format
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tool_calls import ToolCall, read_calls
from jaxinfer.text.tool_grammar import forced_grammar
from jaxinfer.text.tools import Schema, parameters_by_name

_TAIL_TOKENS = 32  # of a prompt. They hold the start of the turn, unless a message is continued.


@dataclasses.dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str | None
    tool_calls: list[ToolCall]


class ReplyReader:
    """It keeps nothing between calls, so the samples of a prompt can share one."""

    def __init__(self, tokenizer: Tokenizer, form: ReplyFormat, begun: str, tools: dict[str, Schema]) -> None:
        self._format, self._begun, self._tools = form, begun, tools
        self._special = _special_tokens(tuple(tokenizer._special.items()))
        self._eos = "" if tokenizer.eos_token_id is None else tokenizer._special.get(tokenizer.eos_token_id, "")

    @property
    def knows_a_format(self) -> bool:
        return bool(self._format.fields)

    def without_calls(self) -> "ReplyReader":
        """A reader that leaves tool calls in the content."""
        reader, fields = copy.copy(self), tuple(field for field in self._format.fields if field.kind != "tool_calls")
        reader._format = self._format._replace(fields=fields)
        return reader

    def read(self, text: str, *, final: bool) -> Reply:
        """`text` is all that was generated, with its special tokens but without the one that stopped it.

        Until it is `final`, each part of the reply is a prefix of what any later call gives.
        """
        # A format may end a call with the turn's end. U+FFFD may be the first half of a character.
        text = self._begun + (text + self._eos if final else text.rstrip("\ufffd"))
        pieces: dict[str, list[Any]] = {"content": [], "reasoning": [], "tool_calls": []}
        try:
            self._split(text, final, pieces)
        except TimeoutError:
            raise _too_slow() from None
        content, reasoning = (self._shown(kind, "".join(pieces[kind]), final) for kind in ("content", "reasoning"))
        return Reply(content, reasoning or None, pieces["tool_calls"])

    def forced_grammar(self, tool_choice: Any) -> str:
        """llguidance's Lark for the calls that `tool_choice` allows. Its top rule is `answer`."""
        return forced_grammar(self._format.family, self._tools, tool_choice, self._special.ids)

    def _split(self, text: str, final: bool, pieces: dict[str, list[Any]]) -> None:
        fields = self._format.fields
        markers = [marker for field in fields if (marker := field.open or field.close)]
        owners = [field for field in fields if field.open or field.close]
        ahead = [marker.find(text, 0, final) for marker in markers]  # kept, so that each passes over the text once
        done = sought = 0
        while sought <= len(text):
            ahead = [_next(*each, text, sought, final) for each in zip(markers, ahead, strict=True)]
            candidates = [(found, field) for found, field in zip(ahead, owners, strict=True) if found]
            if not candidates:
                break
            found, field = min(candidates, key=lambda each: (each[0].start, each[0].settled, -each[0].end))
            pieces["content"].append(text[done : found.start])
            if not found.settled or (end := self._read_field(field, text, found, final, pieces)) is None:
                return
            done, sought = end, max(end, found.start + 1)
        pieces["content"].append(text[done:])

    def _read_field(
        self, field: Field, text: str, opening: Found, final: bool, pieces: dict[str, list[Any]]
    ) -> int | None:
        """Where the content goes on, if it does."""
        if not field.open:  # the marker ends the content
            return opening.end
        if field.kind == "tool_calls":
            if (read := read_calls(field, text, opening, self._tools, final)) is None:
                return None
            pieces[field.kind] += read[0]
            return read[1] if read[0] else opening.start  # a malformed call is content, with its markers
        closing = field.close.find(text, opening.end, final) if field.close else None
        pieces[field.kind].append(text[opening.end : closing.start if closing else None])
        return closing.end if closing and closing.settled else None

    def _shown(self, kind: str, text: str, final: bool) -> str:
        text, fields = self._special.removed(text, final), self._format.fields
        return text.strip() if fields and all(field.strip for field in fields if field.kind == kind) else text


def reply_reader(
    tokenizer: Tokenizer, prompt_token_ids: Sequence[int], tools: Any = None, chat_template: str | None = None
) -> ReplyReader:
    """`chat_template` is the name or the template that the prompt was made with, if not the usual one."""
    parameters = parameters_by_name([] if tools is None else tools)
    source = tokenizer._sources.get(name := tokenizer._template_name(chat_template, tools), name)
    form = reply_format(tokenizer._response_template, source, bool(parameters))
    try:
        begun = _begun(tokenizer, prompt_token_ids, form) if form.fields else ""
    except TimeoutError:
        raise _too_slow() from None
    return ReplyReader(tokenizer, form, begun, parameters)


def after_reasoning(tokenizer: Tokenizer, tokens: list[int], markers: tuple[int, int]) -> Reply:
    """For a reply that reasons and then follows a grammar. The token that closes the reasoning parts the two."""
    end = tokens.index(markers[1]) if markers[1] in tokens else len(tokens)
    parts = tokens[tokens[:1] == [markers[0]] : end], tokens[end + 1 :]
    reasoning, content = (tokenizer.decode(part).rstrip("\ufffd") for part in parts)
    return Reply(content.lstrip("\n"), reasoning.strip() or None, [])


def _begun(tokenizer: Tokenizer, prompt: Sequence[int], form: ReplyFormat) -> str:
    """What the prompt holds of the assistant's turn, such as an open <think>."""
    for tail in (prompt[-_TAIL_TOKENS:], prompt):
        text = tokenizer._backend.decode(list(tail), skip_special_tokens=False)
        if ends := [found.end() for found in form.turn.finditer(text, timeout=MAX_TEMPLATE_SECONDS)]:
            eos = tokenizer._named_tokens.get("eos_token")
            turn = text[ends[-1] :].removeprefix("</think>")  # with which DeepSeek-V3.1 and GLM skip the reasoning
            return "" if eos and eos in turn else turn  # that turn is over
    return "<think>" if text.rstrip().endswith("<think>") else ""


def _next(marker: Marker, known: Found | None, text: str, start: int, final: bool) -> Found | None:
    return marker.find(text, start, final) if known and known.start < start else known


def _too_slow() -> RequestError:
    return RequestError(f"A pattern of the response_template ran for more than {MAX_TEMPLATE_SECONDS} seconds.")


class _SpecialTokens:
    def __init__(self, tokens: tuple[tuple[int, str], ...]) -> None:
        self.ids = {token: index for index, token in tokens}
        self._pattern = re.compile(any_of(self.ids))
        self._beginnings = {token[:size] for token in self.ids for size in range(1, len(token))}
        self._longest = max(map(len, self._beginnings), default=0)

    def removed(self, text: str, final: bool) -> str:
        """A model may spell one out in ordinary tokens, so the beginning of one is held back."""
        sizes = () if final else range(min(self._longest, len(text)), 0, -1)
        held = next((size for size in sizes if text[-size:] in self._beginnings), 0)
        return self._pattern.sub("", text[: len(text) - held])


_special_tokens = functools.lru_cache(maxsize=8)(_SpecialTokens)
