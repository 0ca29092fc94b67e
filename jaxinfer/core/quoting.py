"""Other people's values and text, made fit for an error message or a terminal."""

import itertools
import re
import reprlib
from collections.abc import Iterable
from typing import Any

MAX_QUOTED = 80
MAX_LISTED = 10

# A terminal takes these as commands, which can set its title, write to the clipboard or hide earlier output.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# It reads only as much of a value as it shows, however long or deep the value is.
_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxstring, _REPR.maxother, _REPR.maxlong = 4, 4 * MAX_QUOTED, 4 * MAX_QUOTED, 4 * MAX_QUOTED


def harmless(text: str) -> str:
    """With its control characters spelled out, such as `\\x1b`. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def excerpt(text: str, length: int = 4 * MAX_QUOTED) -> str:
    """The start of a text that is shown without quotes, such as a name or another library's message."""
    return harmless(text[:length]) + "..." * (len(text) > length)


def quoted(value: Any) -> str:
    """The start of its `repr`."""
    return excerpt(_REPR.repr(value), MAX_QUOTED)


def listed(names: Iterable[Any]) -> str:
    first = [excerpt(str(name), MAX_QUOTED) for name in itertools.islice(names, MAX_LISTED + 1)]
    return ", ".join(first[:MAX_LISTED]) + " and more" * (len(first) > MAX_LISTED)
