"""Says whether outlines-core enforces all of a schema. It passes over keywords that it does not know."""

import json
from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"$schema", "$defs", "definitions"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    **{name: set[str]() for name in ("integer", "number", "boolean", "null")},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def obstacle(schema: dict[str, Any]) -> str | None:
    """The first thing in a valid schema that a table would not enforce."""
    verdicts: dict[str, str | None] = {}

    def through(reference: str) -> str | None:
        section, _, name = reference.removeprefix("#/").partition("/")
        if reference not in verdicts:
            verdicts[reference] = "it is recursive"
            if section in ("$defs", "definitions") and name in schema.get(section, ()):
                verdicts[reference] = within(schema[section][name])
        return verdicts[reference]

    def within(part: Any) -> str | None:
        if not isinstance(part, dict) or not (keywords := part.keys() - _ANNOTATIONS):
            return "it allows any value somewhere"
        if keywords == {"$ref"}:
            return through(part["$ref"])
        if keywords == {"anyOf"}:
            return next(filter(None, map(within, part["anyOf"])), None)
        if keywords - {"type"} in ({"enum"}, {"const"}):
            types = {_TYPES.get(type(each)) for each in part.get("enum", [part.get("const")])}
            named = part.get("type", [*_KEYWORDS])
            allowed = {named} if isinstance(named, str) else {*named}
            is_plain = types and types <= ({"integer"} if "number" in allowed else set()) | allowed
            return None if is_plain else "its enum holds more than plain values of its type"
        kinds = part.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if unknown := keywords - {"type"}.union(*map(_KEYWORDS.__getitem__, kinds)):
            return f"it uses {min(unknown)}"
        parts = [part.get("items")] if "array" in kinds else []
        if "object" in kinds:
            names = part.get("properties", {})
            is_open = part.get("additionalProperties", not names) is not False
            if is_open or len(kinds) > 1 or not names.keys() >= {*part.get("required", ())}:
                return "it allows properties that it does not list"
            if any(json.dumps(name, ensure_ascii=False) != f'"{name}"' for name in names):
                return "a property's name needs escaping"
            parts += names.values()
        return next(filter(None, map(within, parts)), None)

    return within(schema)
