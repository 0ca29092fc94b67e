"""How a model marks its reasoning and its tool calls, in the terms of transformers' `response_template`."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import regex

from jaxinfer.core.limits import MAX_TEMPLATE_SECONDS
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.warning import warn
from jaxinfer.text.control_tokens import any_of
from jaxinfer.text.conversation import REASONING_FIELDS

_THINK = {"open": "<think>", "close": "</think>"}
_TURNS = ["<|im_start|>assistant\n", "<|end_of_role|>", "<|end_header_id|>\n\n", "<｜Assistant｜>"]
_TURNS += ["<|start|>assistant", "<|turn>model\n", "<tool_response|>", "<|assistant|>"]
# In gpt-oss's Harmony, a reply is a series of messages. The header of each names its channel, and a call's recipient.
_START, _CHANNEL, _BODY = r"<\|start\|>assistant", r"<\|channel\|>", r" ?(?:<\|constrain\|>)?\w*<\|message\|>"
_TO = r" to=(?:functions\.)?(?P<name>[^\s<]+)"
_TEXTS: dict[str, dict[str, Any]] = {
    "harmony": {
        kind: {"open_pattern": f"(?:{_START})?{_CHANNEL}{channel}{_BODY}", "close": "<|end|>"}
        for kind, channel in {"reasoning": "analysis", "content": "(?:final|commentary)"}.items()
    },
    "gemma4": {"reasoning": {"open": "<|channel>thought\n", "close": "<channel|>"}},
}
_BY_NAME = {"name": "{name}", "arguments": "{content}"}
_ONE_NEWLINE = r"\n?(?P<value>.*?)\n?</parameter>"
_LLAMA_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?:[^"\\\n]|\\.)*",\s*"(?:parameters|arguments)"'
_CALLS: dict[str, dict[str, Any]] = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "xml": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>" + _ONE_NEWLINE},
        "transform": _BY_NAME,
    },
    "granite": {"open": ["<|tool_call|>", "<tool_call>"], "content": "json"},  # 3.1 spells out the second
    "llama": {"open_pattern": rf"(?:\A|<\|python_tag\|>)\s*(?={_LLAMA_CALL})", "content": "json"},
    "gemma4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _BY_NAME,
    },
    "harmony": {
        "open_pattern": rf"(?:(?:\A|{_START}){_TO}{_CHANNEL}\w+|(?:{_START})?{_CHANNEL}\w+{_TO}){_BODY}",
        "content": "json",
        "transform": _BY_NAME,
    },
}
_SIGNS = {  # in a chat template. The first family that fits is taken.
    "xml": ("<tool_call>", "<function=", "<parameter="),
    "granite": ("<|tool_call|>", "<|start_of_role|>"),
    "hermes": ("<tool_call>", "arguments"),
    "llama": ("<|start_header_id|>", '"parameters"'),
    "harmony": ("<|start|>assistant", "<|channel|>"),
    "gemma4": ("<|tool_call>", "<tool_call|>"),
}
_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args", "repeats", "join", "optional"}
_KEYS |= {"transform", "transform_each"}


class Found(NamedTuple):
    start: int
    end: int
    groups: dict[str, str]
    settled: bool  # or else more text may complete it, change it or undo it


@dataclasses.dataclass(frozen=True)
class Marker:
    pattern: Any
    literal: str | None = None
    after_spaces: bool = False  # which then belong to it

    def find(self, text: str, start: int, final: bool) -> Found | None:
        if self.literal:  # many times faster, on the long stretches of reasoning
            if (place := text.find(self.literal, start)) >= 0:
                return Found(place, place + len(self.literal), {}, True)
            start = max(start, len(text) - len(self.literal))
        found = self.pattern.search(text, start, partial=not final, timeout=MAX_TEMPLATE_SECONDS)
        if found is None:
            return None
        may_change = not final and (
            found.partial
            or text[found.end() : found.end() + 2] == "\n"  # where $ matches
            or self.pattern.fullmatch(text, found.start(), partial=True, timeout=MAX_TEMPLATE_SECONDS)
        )
        first = start + len(text[start : found.start()].rstrip()) if self.after_spaces else found.start()
        return Found(first, found.end(), found.groupdict(), not may_change)


@dataclasses.dataclass(frozen=True)
class Field:
    kind: str  # content, reasoning or tool_calls
    open: Marker | None
    close: Marker | None
    strip: bool = True
    tags: Any = None  # finds the arguments of a call that is not JSON
    json_values: bool = False
    quotes: tuple[str, str] | None = None  # patterns around a string, in a dialect of JSON that has bare keys
    transform: Any = None
    transform_each: bool = False


class ReplyFormat(NamedTuple):
    turn: Any  # finds where the assistant's turn begins
    fields: tuple[Field, ...]
    family: str | None


def family_of(chat_template: str) -> str | None:
    if "<arg_key>" in chat_template:  # GLM's, which has only its outer tags in common with Hermes'
        return None
    return next((name for name, signs in _SIGNS.items() if all(sign in chat_template for sign in signs)), None)


@functools.lru_cache(maxsize=32)
def reply_format(response_template: str | None, chat_template: str, has_tools: bool) -> ReplyFormat:
    """`response_template` is JSON text."""
    family = family_of(chat_template)
    if response_template and (own := _of_checkpoint(response_template)):
        return own._replace(family=family)
    fields = dict(_TEXTS.get(family or "", {}))
    if not fields and (family in ("hermes", "xml") or "think>" in chat_template):
        fields["reasoning"] = _THINK
    if family and (has_tools or family != "llama"):  # nothing tells Llama's call from an answer in JSON
        fields["tool_calls"] = _CALLS[family]
    return _compiled({"start_anchor": _TURNS, "fields": fields})._replace(family=family)


@functools.lru_cache(maxsize=32)
def _of_checkpoint(response_template: str) -> ReplyFormat | None:
    try:
        return _compiled(json.loads(response_template))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, regex.error) as error:
        warn(
            f"jaxinfer cannot use this checkpoint's response_template ({excerpt(str(error))}). "
            "It finds reasoning and tool calls only if it knows their format from the chat template."
        )
        return None


def _compiled(template: dict[str, Any]) -> ReplyFormat:
    if template.get("version", 1) != 1:
        raise ValueError(f"version {quoted(template['version'])}")
    if (turn := _marker(template, "start_anchor")) is None:
        raise ValueError("no start_anchor")
    return ReplyFormat(turn.pattern, tuple(_field(*each) for each in template["fields"].items()), None)


def _field(name: str, given: dict[str, Any]) -> Field:
    kind = "reasoning" if name in REASONING_FIELDS else name
    field = Field(kind, _marker(given, "open"), _marker(given, "close"))
    parser, options = given.get("content", "text"), given.get("content_args", {})
    if given.keys() <= _KEYS and (field.open or kind == "content"):
        if kind in ("content", "reasoning") and parser == "text" and not given.get("transform"):
            return dataclasses.replace(field, strip=options.get("strip", True))
        field = dataclasses.replace(
            field, **{key: given[key] for key in given.keys() & {"transform", "transform_each"}}
        )
        if kind == "tool_calls" and parser == "json" and not options:
            return field
        if kind == "tool_calls" and parser == "json" and options.keys() == {"unquoted_keys", "string_delims"}:
            ((opening, closing),) = options["string_delims"]
            return dataclasses.replace(field, quotes=(regex.escape(opening), regex.escape(closing)))
        if kind == "tool_calls" and parser == "xml-inline" and options.keys() <= {"tag_pattern", "value_parser"}:
            # The usual pattern for Qwen3.5 takes the indentation off a value's first line.
            source = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*</parameter>", _ONE_NEWLINE)
            tags = regex.compile(source, regex.DOTALL)
            values = (options.get("value_parser") or {}).get("name", "text")
            if values in ("text", "json") and tags.groupindex.keys() >= {"key", "value"}:
                return dataclasses.replace(field, tags=tags, json_values=values == "json")
    raise ValueError(f"its field {quoted(name)}, of {quoted(parser)}")


def _marker(given: dict[str, Any], key: str) -> Marker | None:
    if key in given:
        literals = [given[key]] if isinstance(given[key], str) else given[key]
        return Marker(regex.compile(any_of(literals)), literals[0] if len(literals) == 1 else None)
    if (source := given.get(f"{key}_pattern")) is None:
        return None
    rest = regex.sub(r"^\\s\*[?+]?", "", source)  # a partial search for leading spaces takes quadratic time
    return Marker(regex.compile(rest, regex.DOTALL), after_spaces=rest != source)
