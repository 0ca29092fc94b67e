"""Reads prompts from a table, as a spreadsheet or pandas writes one."""

import collections
import contextlib
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxinfer.core.limits import MAX_CHARACTERS
from jaxinfer.core.quoting import quoted

_DELIMITERS = ",;\t|"
_PROMPT = "prompt"
_MARKDOWN_RULE = re.compile(r"[-:\s]+|```\w*")


def delimiter_of(header: str) -> str | None:
    """The one under which this line has a column of prompts."""
    with contextlib.suppress(csv.Error):
        for delimiter in _DELIMITERS:
            if _PROMPT in map(_name, next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])):
                return delimiter
    return None


def table_records(text: str, source: str, settings: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its first line's number. The columns named in `settings` hold numbers, and the others text."""
    lines = io.StringIO(text)
    for above, line in enumerate(lines, start=1):  # noqa: B007 (a title may stand above the header)
        if delimiter := delimiter_of(line):
            break
    else:
        raise ValueError(f'{source} has no column named "{_PROMPT}". Add a header, or give --format text.')
    csv.field_size_limit(MAX_CHARACTERS)
    dialect: Any = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
    header = next(csv.reader([line], **dialect))
    names = [_name(cell) if _name(cell) in (_PROMPT, *settings) else cell.strip() for cell in header]
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise ValueError(f"{source} has two columns named {quoted(twice[0])}. Rename one.")
    rows, number = csv.reader(lines, strict=True, **dialect), above + 1
    try:
        for row in rows:
            if any(map(str.strip, row[len(names) :])):
                raise csv.Error(f"it has {len(row)} cells for {len(names)} columns")
            is_rule = delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(row))
            if any(map(str.strip, row)) and not is_rule and row != header:  # joined files repeat the header
                yield number, _record(names, row, settings)
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {number} of {source} is not a row of the table: {error}. "
            f"Put a cell that holds {delimiter!r} or a quote in double quotes, and double the quotes inside it. "
            "For plain text, give --format text."
        ) from error


def _record(names: list[str], row: list[str], settings: Collection[str]) -> dict[str, Any]:
    record: dict[str, Any] = {_PROMPT: ""}
    for place, (name, cell) in enumerate(zip(names, row, strict=False), 1):
        if cell or name not in ("", "messages"):
            record[name or f"column {place}"] = _setting(name, cell) if name in settings else cell
    return record


def _name(cell: str) -> str:
    return re.sub("[ -]", "_", cell.strip().lower())


def _setting(name: str, cell: str) -> Any:
    """A cell that is no number stays text, for SamplingParams to refuse."""
    if name in ("stop", "bad_words") and not re.fullmatch(r'\[".*"\]', cell):
        return cell or None
    text = cell.strip() if cell.lstrip().startswith(("[", "{")) else cell.strip().lower()
    if re.fullmatch(r"-?(0,\d+|\d+,\d\d?)", text):  # a decimal comma; 1,000 could be either
        text = text.replace(",", ".")
    try:
        return (
            float(text)
            if re.fullmatch(r"[-+]?\d*\.\d+", text)
            else json.loads(text or "null", parse_constant=lambda _: None)
        )
    except (ValueError, RecursionError):
        return cell
