"""The grammar, in llguidance's Lark, that makes a model call a tool.

A caller's text enters it only as a JSON string, as the JSON of `%json`, or as a checked and escaped pattern.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import excerpt, listed, quoted
from jaxinfer.text.control_tokens import any_of
from jaxinfer.text.json_schemas import as_lark, narrowed
from jaxinfer.text.tool_arguments import alternatives, properties_of
from jaxinfer.text.tools import Schema

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment", *_DEFINITIONS}
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", *_NOTES}
_END = "\n</parameter>\n"
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # as JSON Schema means them
_ANY = "(?s:.*)"
_BARE_TEXT = rf"BARE_TEXT: /{_ANY}/ & ~/{_ANY}<\/(parameter|function|tool_call)>{_ANY}/"


def forced_grammar(family: str | None, tools: dict[str, Schema], choice: Any, special: Mapping[str, int]) -> str:
    names = _chosen(tools, choice)
    if family is None:
        raise RequestError("tool_choice cannot be enforced: jaxinfer does not know this model's format of tool calls.")
    if family == "gemma4":
        raise RequestError(
            "tool_choice cannot be enforced: a schema's grammar is for JSON, and Gemma 4's calls are not."
        )

    def marker(text: str) -> str:
        parts = filter(None, re.split(f"({any_of(special)})", text))
        return " ".join(f"<[{special[part]}]>" if part in special else _literal(part) for part in parts)

    rules, calls = [_BARE_TEXT] if family == "xml" else [], []
    for name in names:
        try:
            schema = narrowed(tools[name], reads_nullable=True)
            if family == "harmony":
                header = f"{_recipient(name)} {marker(' <|constrain|>json<|message|>')}"
                calls.append(f"{header} {_json_arguments(schema)}")
            else:
                calls.append(_xml_call(name, schema, rules) if family == "xml" else _json_call(name, schema, family))
        except (ValueError, TypeError, re.error) as error:
            raise RequestError(
                f"A call of {quoted(name)} cannot be enforced: {excerpt(str(error)).rstrip('.')}."
            ) from error
    several, call = choice == "required", "tool_function"
    if family == "llama":  # its template takes one call a turn
        answer = call
    elif family == "harmony":  # a call ends the turn, and reasoning is a message before it
        reasoning = f"{marker('<|channel|>analysis<|message|>')} /{_ANY}/ {marker('<|end|><|start|>assistant')}"
        answer = f"({reasoning})? {marker('<|channel|>commentary')} {call}"
    elif family == "granite":
        answer = f'{marker("<|tool_call|>")} "[" {call}' + f' (", " {call})*' * several + ' "]"'
    else:
        call = rf'{marker("<tool_call>")} "\n" {call} "\n" {marker("</tool_call>")}'
        answer = call + rf' ("\n" {call})*' * several
    return "\n".join([f"answer: {answer}", f"tool_function: {' | '.join(calls)}", *rules, ""])


def _chosen(tools: dict[str, Schema], choice: Any) -> list[str]:
    if not tools:
        raise RequestError("tool_choice needs tools to choose from.")
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else getattr(choice, "__name__", choice)
    if choice != "required" and not (isinstance(name, str) and name in tools):
        raise RequestError(f"tool_choice={quoted(choice)} is not 'required', nor one of the tools: {listed(tools)}.")
    return list(tools) if choice == "required" else [str(name)]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _json_call(name: str, parameters: Schema, family: str) -> str:
    key = "parameters" if family == "llama" else "arguments"
    head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
    return f'{_literal(head)} {_json_arguments(parameters)} "}}"'


def _json_arguments(parameters: Schema) -> str:
    schema = parameters | {"type": "object"}
    if schema.keys() <= _OF_AN_OBJECT and properties_of(schema).keys() >= {*schema.get("required", ())}:
        schema.setdefault("additionalProperties", False)  # a function takes no arguments but its own
    return as_lark(schema)


def _recipient(name: str) -> str:
    if not re.fullmatch(r"[^\s<]+", name):
        raise ValueError(f"this model's format cannot hold the name {quoted(name)}")
    return _literal(f" to=functions.{name}")


def _xml_call(name: str, parameters: Schema, rules: list[str]) -> str:
    _check_keywords(parameters, _OF_AN_OBJECT)
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(parameters)):
        raise ValueError("in this model's format a $ref must point into $defs")
    properties, required = properties_of(parameters), parameters.get("required", ())
    others = {key: parameters.get("additionalProperties", {}) for key in required if key not in properties}
    parts = [_tag("function", name)]
    for key, schema in (properties | others).items():
        values = _bare_values({} if schema is True else schema, parameters, rules)
        parts.append(f"({_tag('parameter', key)} ({' | '.join(values)}))" + "?" * (key not in required))
    return " ".join([*parts, _literal("</function>")])


def _tag(kind: str, name: str) -> str:
    if not re.fullmatch(r"[^>\n]+", name):
        raise ValueError(f"this model's format cannot hold the name {quoted(name)}")
    return _literal(f"<{kind}={name}>\n")


def _bare_values(schema: Any, root: Schema, rules: list[str]) -> list[str]:
    """The ways to write an argument and its end. A string has no quotes here, so `%json` cannot check it."""
    if not (options := alternatives(schema, root)):
        raise ValueError(f"no value fits {quoted(schema)}")
    texts = [each for each in options if each.get("type", "string") == "string"]
    others = [each for each in options if each not in texts]
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    values = [f"{as_lark(definitions | each)} {_literal(_END)}" for each in (others if texts else [schema])]
    bounded = [each["type"] for each in others if each.keys() - {"type", *_NOTES}]
    if "boolean" not in bounded and any(each["type"] == "boolean" for each in others):
        # The chat template writes Python's True and False.
        values += [_literal(f"{each}{_END}") for each in (True, False)]
    for each in texts:
        if "enum" in each:
            _check_keywords(each, {"type", "enum", "oneOf", *_NOTES})
            values += [_literal(text + _END) for text in each["enum"] if isinstance(text, str)]
            continue
        _check_keywords(each, {"type", "minLength", "maxLength", "pattern", *_NOTES})
        conditions = ["BARE_TEXT", *_conditions(each)]
        if {*bounded} - {"null", "boolean"}:  # such a text would be read as a value of another type, past its bounds
            conditions.append(rf"~/\s*([\[{{]{_ANY}|[-+.\d][-+.\d_eE]*\s*)/")
        # The end is part of the terminal, since the lexer never gives back what it has taken.
        values.append(f"BARE_TEXT_{len(rules)}")
        rules.append(f"{values[-1]}: ({' & '.join(conditions)}) {_literal(_END)}")
    return values


def _conditions(schema: Schema) -> list[str]:
    conditions = []
    if schema.keys() & {"minLength", "maxLength"}:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if "pattern" in schema:
        re.compile(schema["pattern"])  # its brackets must be balanced, to stay inside ours
        parts = re.findall(r"\\.|.", schema["pattern"], re.DOTALL)
        first, last = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = parts[first : len(parts) - last]
        inner = [rf"\x{{{ord(part[-1]):x}}}" if part[-1] in "/\n\r" else part for part in inner]
        body = "".join(_ASCII_CLASSES.get(part, part) for part in inner)
        conditions.append(f"/{'' if first else _ANY}(?:{body}){'' if last else _ANY}/")
    return conditions


def _check_keywords(schema: Schema, known: set[str]) -> None:
    for keyword in sorted(schema.keys() - known):
        raise ValueError(f"this model's format has no way to check {quoted(keyword)} there")
