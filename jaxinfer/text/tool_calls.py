"""Reads the calls behind one opening marker."""

import contextlib
import json
import re
from typing import Any

from jaxinfer.core.limits import MAX_TEMPLATE_SECONDS, check_depth
from jaxinfer.text.reply_formats import Field, Found
from jaxinfer.text.tool_arguments import typed_arguments
from jaxinfer.text.tools import Schema

ToolCall = dict[str, Any]
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_ONLY_CLOSING_TAGS = re.compile(r"(?:\s|</\w+>)*")
_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")


def read_calls(
    field: Field, text: str, opening: Found, tools: dict[str, Schema], final: bool
) -> tuple[list[ToolCall], int] | None:
    """The calls and where they end. There are none if they are malformed. None means that it is too early to say."""
    value, end = (None, opening.end) if field.tags or field.quotes else _json_at(text, opening.end)
    if field.close:  # sought behind the JSON, whose strings may spell it
        closing = field.close.find(text, end, final)
    else:
        closing = Found(len(text), len(text), {}, final) if value is None else Found(end, end, {}, True)
    if closing is None or not closing.settled:
        return ([], end) if final else None
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if field.tags:
            value = _tagged(field, text[end : closing.start])
        elif field.quotes:
            value = json.loads(_as_json(text[end : closing.start], *field.quotes))
        elif text[end : closing.start].strip():
            return [], end
        groups = {key: each for found in (opening, closing) for key, each in found.groups.items() if each is not None}
        if field.transform_each:
            value = [_filled(field.transform, groups | each) for each in value or ()]
        elif field.transform:
            value = _filled(field.transform, groups | {"content": value})
        return [_call(each, tools, field) for each in (value if isinstance(value, list) else [value])], closing.end
    return [], end


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value and its end, or None and how far the text is JSON."""
    try:
        return _DECODER.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
    except json.JSONDecodeError as error:
        return None, len(text) if error.msg.startswith("Unterminated") else error.pos
    except (ValueError, RecursionError):  # too many digits or levels
        return None, len(text)


def _as_json(body: str, opening: str, closing: str) -> str:
    def quoted(found: re.Match[str]) -> str:
        return found[0] if found.lastgroup is None else json.dumps(found[found.lastgroup])

    string, key = rf"{opening}(?P<text>.*?){closing}", r'(?<=[{,])\s*+(?P<key>[^\s"<{}\[\],:]++)\s*+(?=:)'
    return re.sub(rf'{string}|"(?:\\.|[^"\\])*+"|{key}', quoted, body, flags=re.DOTALL)


def _tagged(field: Field, body: str) -> dict[str, Any]:
    arguments, end, between = {}, 0, []
    for tag in field.tags.finditer(body, timeout=MAX_TEMPLATE_SECONDS):
        between.append(body[end : tag.start()])
        arguments[tag["key"]], end = tag["value"], tag.end()
        if field.json_values:
            with contextlib.suppress(ValueError):
                arguments[tag["key"]] = json.loads(tag["value"])
    if not _ONLY_CLOSING_TAGS.fullmatch("".join(between) + body[end:]):
        raise ValueError("text outside the arguments would be lost")
    return arguments


def _filled(shape: Any, scope: Any) -> Any:
    """A response_template's transform, in which "{content.name}" stands for scope["content"]["name"]."""
    if isinstance(shape, dict):
        return {key: _filled(each, scope) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_filled(each, scope) for each in shape]
    if not isinstance(shape, str) or not (path := _PLACEHOLDER.fullmatch(shape)):
        return shape
    for key in path[1].split("."):
        scope = scope[key]
    return scope


def _call(given: Any, tools: dict[str, Schema], field: Field) -> ToolCall:
    function = given["function"] if "function" in given else given  # noqa: SIM401
    name, key = function["name"], "arguments" if "arguments" in function else "parameters"
    if isinstance(arguments := function.get(key, {}), str):
        arguments = json.loads(arguments)
    unknown = {*function} - {"name", key, "type", "id"}
    if unknown or not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    arguments = typed_arguments(arguments, tools.get(name, {}), quoted=not field.tags)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    check_depth("A tool call", [{"tool_calls": [call]}])  # or it could not go back into the conversation
    return call
