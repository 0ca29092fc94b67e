"""Reads prompts, one to a line, from text or JSON Lines."""

import codecs
import contextlib
import dataclasses
import enum
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.decoding.params import SamplingParams

STANDARD_INPUT = "-"
_LINE_BREAK = re.compile("\r\n?|\n")  # str.splitlines also breaks at characters that a prompt may hold
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"} | dict.fromkeys(
    [codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"
)


class Format(enum.StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"


@dataclasses.dataclass(frozen=True)
class Line:
    source: str
    number: int
    record: dict[str, Any]  # has "prompt" or "messages"

    @property
    def sampling(self) -> dict[str, Any]:
        given = {name: value for name, value in self.record.items() if name in _SAMPLING_FIELDS and value is not None}
        # A table's column of integers turns into floats where it has gaps.
        return {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in given.items()}


def read_prompts(path: str, kind: Format) -> list[Line]:
    source = "standard input" if path == STANDARD_INPUT else path
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {source}: {error.strerror}.") from error
    # Files that were joined have a byte-order mark in the middle.
    texts = [text.removeprefix("\ufeff") for text in _LINE_BREAK.split(_decode(data, source))]
    numbered = [(number, text) for number, text in enumerate(texts, start=1) if text.strip()]
    if not numbered:
        raise ValueError(f"There are no prompts in {source}.")
    if kind == Format.AUTO:
        kind = _guess_format(path, numbered[0][1])
    lines = []
    for number, text in numbered:
        with blaming(source, number):
            lines.append(Line(source, number, _record(text) if kind == Format.JSONL else {"prompt": text}))
            SamplingParams(**lines[-1].sampling)
    return lines


@contextlib.contextmanager
def blaming(source: str, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Line {number} of {source}: {str(error).replace('Prompt 0', 'The prompt')}") from error


def _guess_format(path: str, first_line: str) -> Format:
    suffix = Path(path).suffix.lower()
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and first_line.lstrip().startswith("{"))
    return Format.JSONL if is_json else Format.TEXT


def _decode(data: bytes, source: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding, "replace") + "\0"
    if "\0" in text:  # also UTF-16 with no mark, which would pass for UTF-8
        number = len(_LINE_BREAK.split(text.partition("\0")[0]))
        raise ValueError(f"Line {number} of {source} is not {encoding.upper()} text. Save the file as UTF-8.")
    return text


def _record(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("["):
        raise ValueError("It starts a JSON array. Write one string or object on each line instead.")
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"It is not JSON ({error.msg}, column {error.colno}). For plain text, give --format text."
        ) from error
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict) or (record.get("prompt") is None) == (record.get("messages") is None):
        raise ValueError('It must be a string, or an object with either "prompt" or "messages".')
    if isinstance(prompt := record.get("prompt"), str) and not prompt.strip():
        raise ValueError("The prompt is empty.")
    return record
