"""Brings conversations and template arguments, as people keep them, into the form that templates read."""

import dataclasses
import datetime
import json
import numbers
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, check_limit, too_deep
from jaxinfer.core.quoting import excerpt, quoted

Conversation = Sequence[Any]  # of dicts, or of objects with the same fields
Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MEDIA_FIELDS = ("images", "image", "audio", "videos")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")
_HOLD_NO_TEXT = (numbers.Number, datetime.date, datetime.time, datetime.timedelta, type(None))


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "role")


def read_messages(messages: Conversation) -> list[Message]:
    """A checked copy of plain data, in which each content is one string. A tool's result may also be data."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("A conversation is a non-empty list such as [{'role': 'user', 'content': 'Hello'}].")
    return [_read_message(each, index) for index, each in enumerate(plain_data("The conversation", messages))]


def _read_message(given: Any, index: int) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise RequestError(f"Message {index} must be a dict with a 'role' and a 'content', not {quoted(given)}.")
    message = {key: value for key, value in given.items() if value is not None}  # templates test for the keys
    if message.get("tool_calls") in ([], ()):
        del message["tool_calls"]
    for key in sorted(message.keys() & _MEDIA_FIELDS):
        raise RequestError(f"Message {index} has {key}, and jaxinfer takes text only.")
    spellings = [message[key] for key in REASONING_FIELDS if key in message]
    if (reasoning := next(filter(None, spellings), spellings[0] if spellings else None)) is not None:
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    is_result = message["role"] == "tool"
    content = message.get("content", "" if message.get("tool_calls") or reasoning or is_result else None)
    if is_result and not _has_parts(content):
        return message | {"content": content}
    if isinstance(content, list | tuple):
        content = "".join(_part_text(part, index) for part in content)
    if not isinstance(content, str):
        raise RequestError(f"Message {index} needs a 'content' that is a string or a list of text parts.")
    return message | {"content": content}


def _has_parts(content: Any) -> bool:
    """Whether it is a list of content parts, as against a list that is a tool's data."""

    def is_part(part: Any) -> bool:
        kind = part.get("type") if isinstance(part, dict) else None
        return kind in _MEDIA_PARTS or (kind == "text" and "text" in part)

    return isinstance(content, list | tuple) and any(map(is_part, content))


def _part_text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type", ", ".join(map(str, part))) if isinstance(part, dict) else type(part).__name__
    raise RequestError(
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
        if isinstance(each.get("tool_calls"), list | tuple)
        else each
        for each in messages
    ]


def plain_data(what: str, value: Any) -> Any:
    """A copy that is made of dicts, lists and strings as far as it can be. It reads an iterator to its end."""
    values = characters = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal values, characters
        values, characters = values + 1, characters + (len(value) if isinstance(value, str) else 0)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            check_limit(what, values, MAX_VALUES, "values", "Shorten it.")
            check_limit(what, characters, MAX_CHARACTERS, "characters", "Shorten it.")
        if isinstance(value, str):
            return str.__str__(value)  # the value of a string enum, and not its name
        if depth > MAX_DEPTH:
            raise too_deep(what)
        if (fields := _fields(value)) is not None:
            return {copy(key, depth + 1): copy(item, depth + 1) for key, item in fields.items()}
        if isinstance(value, np.generic | np.ndarray) and not value.ndim:
            return copy(value.item(), depth)
        if isinstance(value, (*_HOLD_NO_TEXT, _Opaque)):
            return value
        # One with a text of its own, such as a table of pandas, is meant to be shown as that.
        if isinstance(value, np.ndarray) or (isinstance(value, Iterable) and type(value).__str__ is object.__str__):
            return (tuple if isinstance(value, tuple) else list)(copy(item, depth + 1) for item in value)
        return _Opaque(value, str)

    return copy(value, 0)


def edit_strings(value: Any, edit: Callable[[str], str]) -> Any:
    """Applies `edit` to every string in a value that `plain_data` gave."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, dict):
        return {edit_strings(key, edit): edit_strings(item, edit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(edit_strings(item, edit) for item in value)
    return _Opaque(value._value, edit) if isinstance(value, _Opaque) else value


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Of a dict, or of an object that stands for one."""
    if isinstance(value, dict | Mapping):
        return value
    if isinstance(value, list | tuple | type | _Opaque):
        return None
    if callable(getattr(value, "model_dump", None)):  # pydantic, which OpenAI's client uses
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, types.SimpleNamespace) else None


class _Opaque:
    """Any other object, such as a path or a function. All the text that a template gets out of it is edited too."""

    def __init__(self, value: Any, edit: Callable[[str], str]) -> None:
        self._value, self._edit = value, edit

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._edited(getattr(self._value, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._edited(self._value(*args, **kwargs))

    def __bool__(self) -> bool:
        return bool(self._value)

    def __str__(self) -> str:
        return self._edit(str(self._value))

    def __repr__(self) -> str:
        return self._edit(repr(self._value))

    def _edited(self, value: Any) -> Any:
        return edit_strings(plain_data("A template argument", value), self._edit)


def as_function(value: Any) -> Callable[..., Any] | None:
    """The function that `plain_data` made this of, if it was one."""
    return value._value if isinstance(value, _Opaque) and callable(value._value) else None
