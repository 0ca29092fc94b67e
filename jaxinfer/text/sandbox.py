"""Runs a Jinja template as transformers does, and stops one that takes too long or makes too much text.

Jinja's own sandbox keeps a template away from Python, but limits neither its time nor its memory. So here each loop,
call, filter and operator looks at the clock, and one whose result can far outgrow its input first works out its size.
"""

import contextlib
import contextvars
import datetime
import functools
import inspect
import json
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_CHARACTERS, MAX_TEMPLATE_LENGTH, MAX_TEMPLATE_SECONDS, MAX_VALUES, check_limit
from jaxinfer.core.quoting import excerpt

_MAX_INTEGER_BITS = 2**16
# By the wall's clock, which is quick to read, and by the thread's, which a busy machine does not advance.
_deadlines: contextvars.ContextVar[tuple[float, float]] = contextvars.ContextVar("deadlines")


class Refused(RequestError):
    """The template raised an error, which another conversation may not meet."""


class _OverLimit(RequestError):
    pass


class Template:
    def __init__(self, source: str) -> None:
        check_limit("The chat template", len(source), MAX_TEMPLATE_LENGTH, "characters", "Use another.")
        with _running("is not valid"):
            tree = _SANDBOX.parse(source)
            texts = [node.data for node in tree.find_all(nodes.TemplateData)]
            texts += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self.literal_text = "\0".join(texts)
            self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self.keys = {*texts, *(node.attr for node in tree.find_all(nodes.Getattr))}  # all that it may look up
            self._compiled = _SANDBOX.from_string(_Metering().visit(tree).set_environment(_SANDBOX))

    def render(self, variables: Mapping[str, Any]) -> str:
        with _running("refused the conversation"):
            return self._compiled.render(variables)


@contextlib.contextmanager
def _running(failure: str) -> Iterator[None]:
    _deadlines.set((time.monotonic() + MAX_TEMPLATE_SECONDS, time.thread_time() + MAX_TEMPLATE_SECONDS))
    try:
        yield
    except _OverLimit:
        raise
    except Exception as error:  # a template can raise anything
        kind = "" if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: "
        raise Refused(f"The chat template {failure}: {kind}{excerpt(str(error))}") from error


def _check(size: int = 0) -> None:
    if size > MAX_CHARACTERS:
        problem = f"makes more than {MAX_CHARACTERS:,} characters"
    elif time.monotonic() > _deadlines.get()[0] and time.thread_time() > _deadlines.get()[1]:
        problem = f"runs for more than {MAX_TEMPLATE_SECONDS} seconds"
    else:
        return
    raise _OverLimit(f"The chat template {problem}, which is the limit. Use another, or a shorter conversation.")


def _size(value: Any) -> int:
    """Roughly the length of its text. A list may hold another many times over, so this may take long too."""
    if isinstance(value, dict | list | tuple):
        _check()
        return sum(map(_size, value.items() if isinstance(value, dict) else value), len(value))
    return len(value) if isinstance(value, str) else 1


def _size_of_call(name: str, subject: Any, arguments: list[Any]) -> int:
    """The size of what a filter or a method is about to make, for those that can multiply their input."""
    widest = max((each if isinstance(each, int) else operator.length_hint(each) for each in arguments), default=0)
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"):
        return widest
    if name in ("indent", "expandtabs", "wordwrap"):
        return widest * (1 + sum(map(str(subject).count, "\n\t")))
    if name == "tojson":
        return widest * (len(subject) if isinstance(subject, dict | list) else 1)
    if name == "replace" and len(arguments) > 1:
        return str(subject).count(str(arguments[0])) * len(str(arguments[1]))
    if name == "join" and arguments:
        items, separator = (arguments[0], subject) if isinstance(subject, str) else (subject, arguments[0])
        return _size(items) + operator.length_hint(items) * len(str(separator))
    if name == "format" and isinstance(subject, str):
        return max(map(int, re.findall(r"[%:]\W{0,3}(\d{1,20})", subject)), default=0)
    return 0


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # some take their context first

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        subject, *rest = args[skipped:]
        if name == "join":
            subject, rest = list(subject), rest or [kwargs.pop("d", "")]
        _check(_size_of_call(name, subject, [*rest, *kwargs.values()]) if rest or kwargs else 0)
        result = function(*args[:skipped], subject, *rest, **kwargs)
        _check(len(result) if isinstance(result, str) else 0)
        return result

    return metered


def _metered_loop(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


def _metered_literal(value: Any) -> Any:
    _check(_size(value))
    return value


class _Metering(jinja2.visitor.NodeTransformer):
    """Sends through a filter what Jinja has no hook for: loops, `~`, and lists and dicts that are written out."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_loop")
        elif isinstance(node, nodes.Concat):
            return _filtered(nodes.List(node.nodes), "join")
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _filtered(node, "_literal")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and here only yields its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(str(message))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Templates are written for transformers, so they get its whitespace rules and its helpers."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        self.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        self.filters = {name: _metered_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {"_loop": _metered_loop, "_literal": _metered_literal}
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda form: datetime.datetime.now().strftime(form)
        )
        del self.globals["lipsum"]  # filler text of any length

    def concat(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            _check(size := size + len(piece))
        return "".join(kept)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if inspect.isbuiltin(method := getattr(function, "__dict__", {}).get("__wrapped__", function)):
            _check(_size_of_call(method.__name__, method.__self__, list(args)))
        _check()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check(MAX_CHARACTERS + 1 if bits > _MAX_INTEGER_BITS else 0)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _check(0 if isinstance(repeated, float) else count * _size(repeated))
        elif operator == "+" and isinstance(left, str | list | tuple) and isinstance(right, type(left)):
            weight = 1 if isinstance(left, str) else MAX_CHARACTERS // MAX_VALUES
            _check(weight * (len(left) + len(right)))
        elif operator == "%":
            _check(_size_of_call("format", left, []))
        return super().call_binop(context, operator, left, right)


_SANDBOX = _Sandbox()
