"""Checks the form of `structured_outputs`. What it says is checked when it is compiled."""

import json
from collections.abc import Mapping
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_GRAMMAR_LENGTH, bounded_list, check_depth, check_limit, too_deep
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.validation import is_list

_FORMS = '{"json": schema}, {"json_object": True}, {"regex": pattern} or {"choice": [strings]}'


def checked_structure(given: Any) -> dict[str, Any]:
    """A copy whose value is hashable: a schema is its JSON text, and choices are a tuple."""
    value: Any
    kind, value = next(iter(given.items())) if isinstance(given, Mapping) and len(given) == 1 else (None, None)
    if kind == "json":
        value = _schema_text(value)
    elif kind == "choice":
        value = tuple(bounded_list("choice", value, MAX_GRAMMAR_LENGTH, "entries")) if is_list(value) else ()
        if not value or not all(isinstance(each, str) and each for each in value):
            raise RequestError(
                f"choice={quoted(given[kind])} must be a list of one or more strings, none of them empty."
            )
    elif not (kind == "regex" and isinstance(value, str)) and not (kind == "json_object" and value is True):
        raise RequestError(f"structured_outputs={quoted(given)} must be one of {_FORMS}.")
    texts: Any = value if kind == "choice" else [str(value)]
    check_limit(f"The {kind} of structured_outputs", sum(map(len, texts)), MAX_GRAMMAR_LENGTH, "characters")
    return {kind: value}


def _schema_text(schema: Any) -> str:
    try:
        if hasattr(schema, "model_json_schema"):  # a Pydantic model
            schema = _of_pydantic(schema)
        elif isinstance(schema, str):
            check_limit("The json of structured_outputs", len(schema), MAX_GRAMMAR_LENGTH, "characters")
            schema = json.loads(schema)
        check_depth("The schema", schema)
        if not isinstance(schema, dict):
            raise RequestError(f"A schema must be a dict, its JSON text or a Pydantic model, not {quoted(schema)}.")
        text = ""  # piece by piece, since a small dict can hold one part a great many times
        for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(schema):
            text += piece
            check_limit("The json of structured_outputs", len(text), MAX_GRAMMAR_LENGTH, "characters")
        return text
    except RecursionError:
        raise too_deep("The schema") from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"The schema is not JSON: {excerpt(str(error))}.") from None


def _of_pydantic(model: Any) -> Any:
    try:
        return model.model_json_schema()
    except Exception as error:  # its classes have no base in common
        raise RequestError(f"Pydantic cannot make a schema of {quoted(model)}: {excerpt(str(error))}") from error
