"""Brings conversations and template arguments, as people keep them, into the form that templates read."""

import dataclasses
import enum
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinfer.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, check_limit, too_deep
from jaxinfer.quoting import excerpt, quoted

Conversation = Sequence[Any]  # of dicts, or of objects with the same fields
Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MEDIA_FIELDS = ("images", "image", "audio", "videos")
_MEDIA_PARTS = ("image", "audio", "video", "file", "input_")


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "role")


def read_messages(messages: Conversation) -> list[Message]:
    """A checked copy of plain data, in which each content is one string. A tool's result may also be data."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("A conversation is a non-empty list such as [{'role': 'user', 'content': 'Hello'}].")
    return [_read_message(each, index) for index, each in enumerate(plain_data("The conversation", messages))]


def _read_message(given: Any, index: int) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"Message {index} must be a dict with a 'role' and a 'content', not {quoted(given)}.")
    message = {key: value for key, value in given.items() if value is not None}  # templates test for the keys
    for key in sorted(message.keys() & _MEDIA_FIELDS):
        raise ValueError(f"Message {index} has {key}, and jaxinfer takes text only.")
    if (reasoning := next((message[key] for key in REASONING_FIELDS if key in message), None)) is not None:
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    content = message.get("content", "" if message.get("tool_calls") or reasoning else None)
    if message["role"] == "tool" and content is not None and not _has_parts(content):
        return message
    if isinstance(content, list):
        content = "".join(_part_text(part, index) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"Message {index} needs a 'content' that is a string or a list of text parts.")
    return message | {"content": content}


def _has_parts(content: Any) -> bool:
    """As against a list that is a tool's data."""

    def is_part(part: Any) -> bool:
        kind = part.get("type") if isinstance(part, dict) else None
        return isinstance(kind, str) and kind.startswith(("text", *_MEDIA_PARTS))

    return isinstance(content, list) and (all(isinstance(part, str) for part in content) or any(map(is_part, content)))


def _part_text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type", ", ".join(map(str, part))) if isinstance(part, dict) else type(part).__name__
    raise ValueError(
        f"Message {index} has {excerpt(str(kind))} content, and jaxinfer takes only {{'type': 'text', 'text': ...}}."
    )


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """OpenAI's client keeps a tool call's arguments as JSON text, and most templates expect the dict."""

    def parse(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if isinstance(call.get("function"), dict):
            return call | {"function": parse(call["function"])}
        if not isinstance(text := call.get("arguments"), str):
            return call
        try:
            arguments = json.loads(text or "{}")
        except ValueError:  # a model may have written anything
            return call
        except RecursionError:
            raise too_deep("A tool call") from None
        return call | {"arguments": plain_data("A tool call", arguments)} if isinstance(arguments, dict) else call

    return [
        each | {"tool_calls": list(map(parse, each["tool_calls"]))}
        if isinstance(each.get("tool_calls"), list)
        else each
        for each in messages
    ]


def plain_data(what: str, value: Any, edit: Callable[[str], str] = str) -> Any:
    """A copy made of JSON's types, with `edit` applied to each string in it. It reads an iterator to its end."""
    values = characters = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal values, characters
        values, characters = values + 1, characters + (len(value) if isinstance(value, str) else 0)
        check_limit(what, values, MAX_VALUES, "values", "Shorten it.")
        check_limit(what, characters, MAX_CHARACTERS, "characters", "Shorten it.")
        if isinstance(value, str):
            return edit(str.__str__(value))  # the value of a string enum, and not its name
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, np.generic):
            return copy(value.item(), depth)
        if depth >= MAX_DEPTH:
            raise too_deep(what)
        if isinstance(value, _Opaque):
            return _Opaque(value._value, edit)
        if (fields := _fields(value)) is not None:
            return {_key(copy(key, depth + 1)): copy(item, depth + 1) for key, item in fields.items()}
        if isinstance(value, Iterable) and not isinstance(value, bytes) and getattr(value, "ndim", None) != 0:
            return [copy(item, depth + 1) for item in value]
        return _Opaque(value, edit)

    return copy(value, 0)


def _key(key: Any) -> Any:
    return str(key) if isinstance(key, list | dict) else key


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Of a dict, or of an object that stands for one."""
    if isinstance(value, Mapping):
        return value
    if callable(value) or isinstance(value, enum.Enum):
        return None
    if callable(getattr(value, "model_dump", None)):  # pydantic, which OpenAI's client uses
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Iterable) or type(value).__str__ is not object.__str__:
        return None
    names = (name for name in [*getattr(value, "__dict__", ()), *dir(value)] if not name.startswith("_"))
    return {name: item for name in names if not callable(item := getattr(value, name, None))} or None


class _Opaque:
    """A date, a path, a function or the like. All the text that a template gets out of it is edited too."""

    def __init__(self, value: Any, edit: Callable[[str], str]) -> None:
        self._value, self._edit = value, edit

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return plain_data("A template argument", getattr(self._value, name), self._edit)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return plain_data("A template argument", self._value(*args, **kwargs), self._edit)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __str__(self) -> str:
        return self._edit(str(self._value))

    def __repr__(self) -> str:
        return self._edit(repr(self._value))
