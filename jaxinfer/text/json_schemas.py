"""Narrows a JSON schema to one that the grammar libraries enforce exactly. Whatever fits the result fits the schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import quoted

Schema = dict[str, Any]

_EXACT = 2**53 - 1  # the libraries hold numbers as doubles
_OF_ONE = ("items", "additionalProperties", "additionalItems")
_OF_MANY = ("properties", "patternProperties", "$defs", "definitions", "prefixItems", "anyOf", "oneOf", "allOf")
# One space at most after a comma or a colon: with more, a model can write spaces to no end.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def as_lark(schema: Schema) -> str:
    """With no Unicode escapes, a property cannot be repeated in another spelling. Only control characters need them."""
    needs_escapes = re.search(r"\\u00([01]|7f)|\x7f", json.dumps(schema))
    style = _STYLE if needs_escapes else _STYLE | {"json_allowed_escapes": 'nrbtf\\"'}
    return "%json " + json.dumps(schema | {"x-guidance": style}, allow_nan=False)


def narrowed(schema: Schema, *, reads_nullable: bool = False) -> Schema:
    """A copy. `nullable` is no part of JSON Schema, but it is how the schema of a function marks an optional hint."""
    schema = json.loads(json.dumps(schema, allow_nan=False))
    parts = list(_parts(schema))
    # Where several parts describe one object, closing one would change what they mean together.
    may_close = not any(each.keys() & {"allOf", "oneOf"} or _is_mixed(each) for each in parts)
    for part in parts:
        _check(part)
        _narrow_bounds(part)
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if may_close and _lists_its_properties(part):
            part.setdefault("additionalProperties", False)
        if reads_nullable and part.pop("nullable", None) is True:
            rest = {key: part.pop(key) for key in list(part) if key not in ("$defs", "definitions")}
            part["anyOf"] = [rest, {"type": "null"}]
    return schema


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key in schema.keys() & {*_OF_ONE, *_OF_MANY}:
            is_by_name = key in _OF_MANY and isinstance(schema[key], dict)
            yield from _parts([*schema[key].values()] if is_by_name else schema[key])


def _is_mixed(part: Schema) -> bool:
    return bool(part.keys() & {"anyOf", "$ref"} and part.keys() & {"properties", "required", "minProperties"})


def _lists_its_properties(part: Schema) -> bool:
    names, required = part.get("properties"), part.get("required", [])
    if not isinstance(names, dict) or not isinstance(required, list) or part.keys() & {"enum", "const"}:
        return False
    return bool(names) and "patternProperties" not in part and all(name in [*names] for name in required)


def _check(part: Schema) -> None:
    for key in ("anyOf", "oneOf", "allOf", "type"):
        if part.get(key) == []:
            raise RequestError(f"The schema is invalid: it has an empty {key}.")
    least = part.get("minProperties", 0)
    if isinstance(least, int) and least > 1 and part.get("additionalProperties") is not False:
        raise RequestError("The schema cannot be enforced: a model could meet its minProperties by repeating a name.")
    json.loads(json.dumps([part.get("enum"), part.get("const")]), parse_int=_exact, parse_float=_exact)


def _exact(text: str) -> None:
    number = json.loads(text)
    if abs(number) > _EXACT or (isinstance(number, float) and float(f"{number:.15g}") != number):
        raise RequestError(f"The schema cannot be enforced: {quoted(number)} has too many digits. Make it a string.")


def _narrow_bounds(part: Schema) -> None:
    """llguidance can let an exclusive bound itself through, so that becomes an inclusive one just inside it."""
    for name, sign in (("minimum", 1), ("maximum", -1)):
        bounds = []
        for key in (name, f"exclusive{name.title()}"):
            if type(part.get(key)) in (int, float):
                bound = max(sign * part.pop(key), -_EXACT)
                if bound > _EXACT:
                    raise RequestError(f"The schema cannot be enforced: its {key} has too many digits.")
                bounds.append(bound if key == name else round(bound + 1e-9 * max(1, abs(bound) / 1e5), 12))
        if bounds:
            part[name] = sign * max(bounds)
