"""How objects show themselves: a line for the terminal, and a card of HTML for a notebook.

An array is shown by its shape unless it is a short vector, and the leaves of a pytree may be anything: tracers, donated
buffers, or whatever `jax.tree.map` put there. The HTML is built as a tree, so no text can become markup.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import jax
import numpy as np

from jaxinfer.core.status import Status
from jaxinfer.core.validation import is_donated, is_traced

MAX_VALUES, MAX_ROWS, MAX_CHARACTERS = 8, 20, 60
MAX_UNBROKEN = 24  # a shorter cell stays on one line

# Only greys that are partly transparent, so that light and dark themes both work.
_CARD = "display:inline-block;max-width:100%;border:1px solid #8885;border-radius:6px;padding:8px 12px;font-size:13px"
_CELL = "text-align:left;vertical-align:top;padding:2px 14px 2px 0;border:0"
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;margin:0;padding:0;background:none;max-height:24em;overflow:auto"


class Text(NamedTuple):
    """A prompt or a model's answer. Its white space is kept, and a notebook does not typeset its dollar signs."""

    content: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[object]]  # read only as far as it is shown
    num_rows: int


def has_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def readable(*arrays: Any, ndim: int) -> bool:
    """Whether all have values on this host, and the rank that they had before any `vmap` or `scan`."""

    def on_host(array: Any) -> bool:
        if not isinstance(array, jax.Array):
            return isinstance(array, np.ndarray)
        return not (is_traced(array) or is_donated(array)) and (array.is_fully_addressable or array.is_fully_replicated)

    return all(on_host(array) and array.ndim == ndim for array in arrays)


def brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {brief(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return first_values([brief(each) for each in value[: MAX_VALUES + 1]])
    if not has_shape(value):
        return shorten(value) if isinstance(value, str) else repr(value)
    if readable(value, ndim=1) and len(value) <= MAX_VALUES:
        return first_values(np.asarray(value).tolist())
    return f"{value.dtype}{list(value.shape)}"


def first_values(values: Sequence[Any]) -> str:
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values[:MAX_VALUES]]
    return "[" + ", ".join(shown + ["..."] * (len(values) > MAX_VALUES)) + "]"


def shorten(text: str) -> str:
    return repr(text[:MAX_CHARACTERS]) + "..." * (len(text) > MAX_CHARACTERS)


def status_names(status: Any) -> str:
    """Such as "OK", or "3 OK, 1 TOO_LONG"."""
    if not readable(status, ndim=1) or not len(status) or not np.isin(status, list(Status)).all():
        return brief(status)
    codes, counts = np.unique(status, return_counts=True)
    if len(codes) == 1:
        return Status(codes[0]).name
    return ", ".join(f"{count} {Status(code).name}" for code, count in zip(codes, counts, strict=True))


def fields_of(instance: object, *names: str) -> dict[str, str]:
    return {name: (status_names if name == "status" else brief)(getattr(instance, name)) for name in names}


def line(instance: object, *names: str) -> str:
    """A repr of the named attributes."""
    fields = ", ".join(f"{name}={value}" for name, value in fields_of(instance, *names).items())
    return f"{type(instance).__name__}({fields})"


def card(title: str, facts: Mapping[str, object], *parts: Table | Element | None) -> str:
    # The classes ask MathJax 2 and 3 to pass over the card.
    root = Element("div", {"style": _CARD, "class": "tex2jax_ignore mathjax_ignore"})
    SubElement(root, "b").text = title
    listed = Table((), facts.items(), len(facts)) if facts else None
    for part in (listed, *parts):
        if part is not None:
            root.append(_table(part) if isinstance(part, Table) else part)
    return tostring(root, encoding="unicode", method="html")


def text_element(content: str = "") -> Element:
    element = Element("pre", style=_TEXT)
    element.text = "\n" + content  # a parser drops the first line break of a <pre>
    return element


def _table(table: Table) -> Element:
    root = Element("table", style="border-collapse:collapse;margin:6px 0 0;table-layout:auto;font-size:inherit")
    if table.header:
        _add_row(root, "th", table.header)
    for row in itertools.islice(table.rows, MAX_ROWS):
        _add_row(root, "td", row)
    if table.num_rows > MAX_ROWS:
        _add_row(root, "td", [f"and {table.num_rows - MAX_ROWS:,} more"]).set("colspan", str(len(table.header)))
    return root


def _add_row(table: Element, tag: str, values: Sequence[object]) -> Element:
    """Returns the last cell."""
    row = SubElement(table, "tr")
    for value in values:
        cell = SubElement(row, tag, style=_CELL)
        if isinstance(value, Text):
            cell.append(text_element(value.content))
        else:
            cell.text = str(value)
            cell.set("style", _CELL + ";white-space:nowrap" * (len(cell.text) < MAX_UNBROKEN))
    return cell
