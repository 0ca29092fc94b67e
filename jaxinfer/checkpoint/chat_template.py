"""Checks a conversation and renders it with a checkpoint's Jinja template, in a sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jaxinfer.quoting import quoted

Conversation = Sequence[Mapping[str, Any]]


def text_messages(messages: Conversation) -> list[dict[str, Any]]:
    """The conversation with each content as one string. Anything but text is refused."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("A conversation is a non-empty list such as [{'role': 'user', 'content': 'Hello'}].")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"Message {index} must be a dict with a 'role' and a 'content', not {quoted(message)}.")
        for key in ("images", "image", "audio", "videos"):
            if message.get(key) is not None:
                raise ValueError(f"Message {index} has {key}, and jaxinfer takes text only.")
        content = "" if message.get("content") is None and message.get("tool_calls") else message.get("content")
        if isinstance(content, list | tuple):
            content = "".join(_part_text(part, index) for part in content)
        if not isinstance(content, str):
            raise ValueError(f"Message {index} needs a 'content' that is a string or a list of text parts.")
        checked.append({**message, "content": content})
    return checked


def _part_text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type", ", ".join(map(str, part))) if isinstance(part, Mapping) else type(part).__name__
    raise ValueError(f"Message {index} has {kind} content, and jaxinfer takes only {{'type': 'text', 'text': ...}}.")


def render(template: str, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render(variables)
    except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"The chat template refused the conversation: {error}") from error


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """Templates are written for transformers, so they get its whitespace rules and its helpers."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    return environment.from_string(template)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and here only yields its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
