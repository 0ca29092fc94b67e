"""What a tool's schema says of one argument. Some formats write every value as bare text, which has no type."""

import contextlib
import json
import math
from typing import Any

from jaxinfer.text.tools import JSON_TYPES, Schema

_MAX_BRANCHES = 1000  # references may be circular, or double at each step


def properties_of(parameters: Schema) -> Schema:
    return properties if isinstance(properties := parameters.get("properties"), dict) else {}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of at most one type each, whose union this is. A `oneOf` leaves its key behind, as it asks for more."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return found
        each = waiting.pop()
        if (branches := _branches(each, root) if isinstance(each, dict) else None) is not None:
            waiting += reversed(branches)
        elif each is not False:
            found.append(each if isinstance(each, dict) else {})
    return [schema]


def _merged(outer: Schema, inner: Schema) -> Schema:
    """Where both set one bound, a dict cannot hold the two. The mark makes a grammar refuse it."""
    shared = (outer.keys() & inner.keys()) - {"title", "description", "default", "examples"}
    return outer | inner | ({"allOf": None} if any(outer[key] != inner[key] for key in shared) else {})


def _branches(schema: Schema, root: Schema) -> list[Schema] | None:
    def split(key: str, options: list[Any]) -> list[Schema]:
        rest = {name: value for name, value in schema.items() if name != key}
        mark = {key: None} if key == "oneOf" else {}
        return [mark | _merged(rest, option) for option in options if isinstance(option, dict)]

    if isinstance(path := schema.get("$ref"), str) and path.startswith("#/"):
        target: Any = root
        for key in path.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return split("$ref", [target])
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := schema.get(key), list) and (key != "allOf" or len(options) == 1):
            return split(key, options)
    if isinstance(kind := schema.get("type"), list):
        return split("type", [{"type": each} for each in kind])
    if isinstance(values := schema.get("enum"), list) and values:
        groups = _by_type(schema, values)
        return None if groups == [schema] else groups
    return split("const", [{"enum": [schema["const"]]}]) if "const" in schema else None


def _by_type(schema: Schema, values: list[Any]) -> list[Schema]:
    groups: dict[str, list[Any]] = {}
    for value in values:
        kind = JSON_TYPES.get(type(value), "string")
        groups.setdefault("number" if kind == "integer" and schema.get("type") == "number" else kind, []).append(value)
    return [
        schema | {"type": kind, "enum": group} for kind, group in groups.items() if schema.get("type", kind) == kind
    ]


def typed_arguments(arguments: dict[str, Any], parameters: Schema, *, quoted: bool) -> dict[str, Any]:
    """Text becomes what the schema asks for, if it can. What was `quoted` stays text wherever text is allowed."""
    properties = properties_of(parameters)

    def typed(value: Any, schema: Any) -> Any:
        if not isinstance(value, str) or not isinstance(schema, dict):
            return value
        options = alternatives(schema, parameters)
        kinds = [each.get("type") for each in options] + ["null" for each in options if each.get("nullable")]
        is_listed = any(isinstance(each.get("enum"), list) and value in each["enum"] for each in options)
        for kind in () if is_listed or (quoted and "string" in kinds) else kinds:
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                return _cast(value.strip(), kind)
        return value

    return {key: typed(value, properties.get(key)) for key, value in arguments.items()}


def _cast(text: str, kind: Any) -> Any:
    """Templates write Python's True and None, so models do too."""
    if kind == "boolean":
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if kind == "null":
        return {"null": None, "None": None}[text]
    if kind in ("integer", "number"):
        with contextlib.suppress(ValueError):
            return int(text)
        if (number := float(text)).is_integer() and (kind == "integer" or "." not in text):
            return int(number)
        if kind == "number" and math.isfinite(number):
            return number
    if kind in ("array", "object") and JSON_TYPES[type(value := json.loads(text))] == kind:
        return value
    raise ValueError(text)
