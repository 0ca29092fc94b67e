import enum
import functools
import json
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from jaxinfer.core.errors import RequestError
from jaxinfer.text.tools import tool_schemas
from tests.text.designs import their_chat, user


class Unit(enum.Enum):
    METRES = "m"
    FEET = 1


def tide(port: str, days: int | None = None, unit: Unit = Unit.FEET, kind: Literal["high", "low"] = "low") -> float:
    """The height of the tide.

    It is measured at the quay.

    Args:
        port (str): Where, such as
            note: Brest. (choices: ["Brest ", "Cádiz"])

        days:
            How far ahead.
        unit: The unit.
        kind: Which one.

    Returns:
        The height,
        above the datum.

    Raises:
        KeyError: For another port.
    """


class Chart:
    def draw(self, a: list[list[float]], b: dict[str, bool], c: tuple[int, str], d: str | int, *, e: Any) -> "Chart":
        """Draws.

        Args:
            a: A.
            b: B.
            c: C.
            d: D.
            e: E.
        """

    def clear(self, a: "list[int] | str | None", b: list | tuple, c: dict) -> None:
        """Args:
        a: A.
        b: B.
        c: C.
        """

    clear.__doc__ = "Clears.\n" + clear.__doc__


def now():
    """The time."""


@pytest.mark.parametrize("function", [tide, Chart().draw, Chart.draw, Chart().clear, now])
def test_a_function_gets_the_schema_that_transformers_gives_it(function):
    assert json.dumps(tool_schemas([function])) == json.dumps([get_json_schema(function)])  # in the same order


def test_dicts_stay_as_they_are_and_functions_reach_the_template(design, design_folder):
    dicts = [{"parameters": {}, "name": "a", "strict": True}, {"function": {"name": "b"}, "type": "function"}]
    assert json.dumps(tool_schemas(tuple(dicts))) == json.dumps(dicts)
    expected = their_chat(design_folder("byte_level"), [user("a")], tools=[*dicts, tide])
    assert design("byte_level").encode_chat([user("a")], tools=[*dicts, tide]) == expected


def function_with(doc, **hints):
    def f(a): ...

    f.__doc__, f.__annotations__ = doc, hints
    return f


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ({"name": "a"}, "must be a list"),
        (["a"], "Tool 0 must be"),
        ([now, {"type": "function", "function": {}}], "Tool 1 has no name"),
        ([now, {"name": "now"}], "Two tools are named 'now'"),
        ([{"name": "a", "parameters": "{}"}], "must be a JSON schema"),
        ([functools.partial(now)], "no __name__"),
        ([function_with(None, a=int)], "no docstring"),
        ([function_with("F.\nArgs:\n a: A.")], "'a' has no type hint"),
        ([function_with("F.", a=int)], "no line for 'a'"),
        ([function_with("F.\nArgs:\n a: A.", a=Chart)], "Chart.*has no JSON type"),
        ([function_with("F.\nArgs:\n a: A.", a="Missing")], "'Missing' is not defined"),
        ([function_with("F.\nArgs:\n a: A. (choices: x, y)", a=str)], "not a JSON list"),
    ],
)
def test_bad_tools_are_refused_with_the_cause(tools, message):
    with pytest.raises(RequestError, match=message):
        tool_schemas(tools)
