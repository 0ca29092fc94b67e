"""The tools of a chat as JSON schemas. A Python function is described by its type hints and its docstring."""

import contextlib
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.text.conversation import as_function, plain_data
from jaxinfer.text.json_schemas import Schema

JSON_TYPES: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
JSON_TYPES |= {list: "array", tuple: "array", dict: "object"}
_ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")


def tool_schemas(tools: Any) -> list[Schema]:
    """A checked copy. A dict keeps its form, bare or wrapped as OpenAI's, since templates print it as it is."""
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list of JSON schemas or functions, not {quoted(tools)}.")
    schemas, names = described(plain_data("The list of tools", tools)), set()
    for index, tool in enumerate(schemas):
        if not isinstance(tool, dict):
            raise RequestError(f"Tool {index} must be a JSON schema, as a dict, or a function, not {quoted(tool)}.")
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            raise RequestError(f"Tool {index} has no name. Give it as {{'name': ..., 'parameters': ...}}.")
        if name in names:
            raise RequestError(f"Two tools are named {quoted(name)}.")
        if not isinstance(function.get("parameters"), dict | None):
            raise RequestError(f"The parameters of the tool {quoted(name)} must be a JSON schema, as a dict.")
        names.add(name)
    return schemas


def described(tools: Iterable[Any]) -> list[Any]:
    """What `plain_data` gave, with a schema in the place of each function."""
    return [tool if (function := as_function(tool)) is None else _of_function(function) for tool in tools]


def parameters_by_name(tools: Any) -> dict[str, Schema]:
    functions = (tool.get("function", tool) for tool in tool_schemas(tools))
    return {function["name"]: function.get("parameters") or {} for function in functions}


def _of_function(function: Callable[..., Any]) -> Schema:
    name = getattr(function, "__name__", None)
    try:
        if name is None:
            raise ValueError("it has no __name__")
        return {"type": "function", "function": {"name": name} | _describe(function)}
    except (ValueError, TypeError, NameError, AttributeError, SyntaxError) as error:  # a hint may be any expression
        cause = excerpt(str(error))
        raise RequestError(f"{quoted(name or function)} cannot be a tool: {cause}. Or give its JSON schema.") from error


def _describe(function: Callable[..., Any]) -> Schema:
    summary, *rest = re.split(r"^\s*(Args|Returns|Raises):", inspect.getdoc(function) or "", flags=re.MULTILINE)
    if not summary and not rest:
        raise ValueError("it has no docstring")
    sections, hints = dict(zip(rest[::2], rest[1::2], strict=True)), typing.get_type_hints(function)
    notes, properties, required = _notes(sections.get("Args", "")), {}, []
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if name not in hints:
            if place == 0 and name in ("self", "cls"):
                continue
            raise ValueError(f"its argument {name!r} has no type hint")
        if name not in notes:
            raise ValueError(f"its docstring has no line for {name!r} under 'Args:'")
        properties[name] = _of_hint(hints[name]) | _of_note(name, notes[name])
        if parameter.default is parameter.empty:
            required.append(name)
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    schema = {"description": summary.strip(), "parameters": parameters}
    with contextlib.suppress(KeyError, ValueError):  # the model never writes the result, so any hint will do
        note = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        schema["return"] = _of_hint(hints["return"]) | note
    return schema


def _notes(section: str) -> dict[str, str]:
    """By argument. A line that is indented further goes on with the one before, even if it has a colon."""
    notes, name, indent = {}, "", len(section)
    for line in filter(str.strip, section.split("\n")):
        if (found := _ARGUMENT.match(line)) and len(found[1]) <= indent:
            name, indent = found[2], len(found[1])
            notes[name] = found[3].strip()
        elif name:
            notes[name] = f"{notes[name]} {line.strip()}".lstrip()
    return notes


def _of_note(name: str, note: str) -> Schema:
    if not (found := re.fullmatch(r"(.*?)\(choices:(.*)\)", note, re.IGNORECASE)):
        return {"description": note}
    with contextlib.suppress(ValueError):
        if isinstance(choices := json.loads(found[2]), list):
            choices = [each.strip() if isinstance(each, str) else each for each in choices]
            return {"enum": choices, "description": found[1].strip()}
    raise ValueError(f"the choices of {name!r} are not a JSON list")


def _of_hint(hint: Any) -> Schema:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin in (typing.Union, types.UnionType):
        options = [_of_hint(each) for each in inner if each is not type(None)]
        nullable = {"nullable": True} if len(options) < len(inner) else {}
        if len(options) > 1 and all([*each] == ["type"] and isinstance(each["type"], str) for each in options):
            return _of_types(sorted(each["type"] for each in options)) | nullable
        return (options[0] if len(options) == 1 else {"anyOf": options}) | nullable
    if origin is typing.Literal or isinstance(hint, enum.EnumMeta):
        values = list(inner) if inner else [member.value for member in hint]
        if values and all(type(each) in (str, int, float, bool, type(None)) for each in values):
            return _of_types(JSON_TYPES[type(each)] for each in values) | {"enum": values}
    elif origin in JSON_TYPES and not inner:
        return {"type": JSON_TYPES[origin]}
    elif origin is list:
        return {"type": "array", "items": _of_hint(inner[0])}
    elif origin is dict:
        return {"type": "object", "additionalProperties": _of_hint(inner[-1])}
    elif origin is tuple and ... not in inner:
        return {"type": "array", "prefixItems": list(map(_of_hint, inner))}
    raise ValueError(f"the type hint {hint!r} has no JSON type")


def _of_types(names: Iterable[str]) -> Schema:
    distinct = list(dict.fromkeys(names))
    return {"type": distinct if len(distinct) > 1 else distinct[0]}
