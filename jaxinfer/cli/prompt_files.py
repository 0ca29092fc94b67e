"""Reads prompts from text, JSON or a table."""

import contextlib
import dataclasses
import enum
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.cli.console import standard_input
from jaxinfer.cli.prompt_tables import delimiter_of, table_records
from jaxinfer.core.limits import (
    MAX_CHARACTERS,
    MAX_PROMPTS_FILE_BYTES,
    MAX_REQUESTS,
    check_depth,
    check_limit,
    too_deep,
)
from jaxinfer.core.quoting import excerpt
from jaxinfer.sampling.params import SamplingParams

STANDARD_INPUT = "-"
_LINE_BREAK = re.compile("(\r\n?|\n)\ufeff?")  # str.splitlines also breaks at characters that a prompt may hold
_NOT_SPACE = re.compile(r"\S")
# As against a sentence that has the word "prompt" between commas: where spaces follow those, each name is one word.
_HEADER = re.compile(r'(?!.*, )[\w\s,;|"-]{,1000}|[\w"-]{1,99}(, [\w"-]{1,99}){1,99}')
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_TABLE_SUFFIXES, _JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
# Not a prompt such as `[INST] Hello`, `[] is empty` or `["a" is quoted`.
_ARRAY = re.compile(r'\s*\[\s*({|]\s*\Z|"([^"\\]|\\.)*+"\s*(,|]\s*(\[|\Z)))')
_INDENTED_OBJECT = re.compile(r"\s*{\s*\n")
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes NaN for a gap
_CHUNK_BYTES = 2**24


class Format(enum.StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"


@dataclasses.dataclass(frozen=True)
class Line:
    source: str
    number: int  # of its first line, or of its place in a JSON array
    unit: str
    record: dict[str, Any]  # has "prompt" or "messages"

    @property
    def sampling(self) -> dict[str, Any]:
        given = {name: value for name, value in self.record.items() if name in _SAMPLING_FIELDS and value is not None}
        # A table's column of integers turns into floats where it has gaps.
        return {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in given.items()}


def read_prompts(path: str, kind: Format) -> list[Line]:
    source = "standard input" if path == STANDARD_INPUT else excerpt(path)
    text = _decode(_read_bytes(path, source), source)
    if kind == Format.AUTO:
        kind = _guess_format(path, text)
    is_array = kind == Format.JSONL and bool(_ARRAY.match(text))
    unit, lines = "Item" if is_array else "Line", list[Line]()
    for number, value in _values(text, kind, source):
        check_limit(source, len(lines) + 1, MAX_REQUESTS, "prompts", "Split it.")
        with blaming(source, number, unit):
            lines.append(Line(source, number, unit, _record(value)))
            SamplingParams(**lines[-1].sampling)
    if not lines:
        raise ValueError(f"There are no prompts in {source}.")
    return lines


@contextlib.contextmanager
def blaming(source: str, number: int, unit: str = "Line") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{unit} {number} of {source}: {str(error).replace('Prompt 0', 'The prompt')}") from error


def _read_bytes(path: str, source: str) -> bytearray:
    data = bytearray()
    try:
        with contextlib.ExitStack() as stack:
            if path == STANDARD_INPUT:
                file, size = standard_input().buffer, 0
            else:
                file = stack.enter_context(open(os.path.expanduser(path), "rb"))
                size = os.fstat(file.fileno()).st_size
            while size <= MAX_PROMPTS_FILE_BYTES and (chunk := file.read(_CHUNK_BYTES)):  # a pipe may never end
                data += chunk
                size = max(size, len(data))
    except OSError as error:
        raise ValueError(f"Cannot read {source}: {error.strerror}.") from error
    check_limit(source, size, MAX_PROMPTS_FILE_BYTES, "bytes", "Split it.")
    return data


def _decode(data: bytearray, source: str) -> str:
    """With a line feed at the end of each line, and no byte-order marks: joined files have one in the middle."""
    encoding = json.detect_encoding(bytes(data[:4]))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding, "replace") + "\0"
    text = _LINE_BREAK.sub("\n", text)
    if "\0" in text:  # also UTF-16 after a start in UTF-8
        number = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"Line {number} of {source} is not {encoding.upper()} text. Save the file as UTF-8.")
    longest = max(map(len, io.StringIO(text)), default=0)
    check_limit(f"A line of {source}", longest, MAX_CHARACTERS, "characters", "Put each prompt on a line of its own.")
    return text


def _guess_format(path: str, text: str) -> Format:
    suffix, first_line = Path(path).suffix.lower(), next((line for _, line in _lines(text)), "")
    if suffix == ".txt":
        return Format.TEXT
    if suffix in _TABLE_SUFFIXES:
        return Format.CSV
    if suffix in _JSON_SUFFIXES or first_line.lstrip().startswith("{") or _ARRAY.match(text):
        return Format.JSONL
    return Format.CSV if _HEADER.fullmatch(first_line) and delimiter_of(first_line) else Format.TEXT


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    return ((number, line.removesuffix("\n")) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


def _values(text: str, kind: Format, source: str) -> Iterator[tuple[int, Any]]:
    if kind == Format.TEXT:
        yield from _lines(text)
    elif kind == Format.CSV:
        yield from table_records(text, source, _SAMPLING_FIELDS)
    elif _ARRAY.match(text):
        yield from enumerate((item for _, items in _documents(text, source) for item in _as_array(items)), start=1)
    elif _INDENTED_OBJECT.match(text):  # as jq prints them
        yield from _documents(text, source)
    else:
        for number, line in _lines(text):
            with blaming(source, number):
                if line.lstrip().startswith("["):
                    raise ValueError("It starts a JSON array. Write one string or object on each line instead.")
            yield from _documents(line, source, number)


def _as_array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _documents(text: str, source: str, number: int = 1) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, each with the number of its first line. The text starts on line `number`."""
    end, first = 0, number
    while found := _NOT_SPACE.search(text, end):
        number += text.count("\n", end, start := found.start())
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {first + error.lineno - 1} of {source}: It is not JSON ({error.msg}, column {error.colno}). "
                "For plain text, give --format text."
            ) from error
        except RecursionError:
            raise too_deep(f"Line {number} of {source}") from None
        yield number, value
        number += text.count("\n", start, end)


def _record(value: Any) -> dict[str, Any]:
    record = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(record, dict) or (record.get("prompt") is None) == (record.get("messages") is None):
        raise ValueError('It must be a string, or an object with either "prompt" or "messages".')
    if isinstance(prompt := record.get("prompt"), str) and not prompt.strip():
        raise ValueError("The prompt is empty.")
    check_depth("It", record)
    return record
