"""Runs a grammar on the host with llguidance, a token at a time. It is for what a table cannot hold."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import excerpt
from jaxinfer.sampling.automata import START, THINKING
from jaxinfer.structured.vocabulary import Vocabulary
from jaxinfer.text.json_schemas import as_lark


def rule_of_schema(schema: dict[str, Any]) -> str:
    return f"answer: {as_lark(schema)}"


def rule_of_regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|[/\n\r]", lambda found: _escaped(found[0]), pattern, flags=re.DOTALL)
    return f"answer: /{escaped}/"


def _escaped(text: str) -> str:
    return rf"\x{ord(text[-1]):02x}" if text[-1] in "/\n\r" else text


def check_rules(rules: str, what: str) -> None:
    import llguidance

    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: answer\n{rules}")
    if is_error or messages:
        raise _refusal(what, messages[0])


def start_matcher(rules: str, state: int, vocabulary: Vocabulary) -> Any:
    """`rules` are in llguidance's Lark, with `answer` at their top. `state` is that in which a table would start."""
    import llguidance

    opening, closing = vocabulary.markers
    thought = f'THOUGHT <[{closing}]> ("\\n" | "\\n\\n")?'
    before = "" if opening < 0 or state == START else thought if state == THINKING else f"(<[{opening}]> {thought})?"
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: {before} answer\nTHOUGHT: /(?s:.*)/\n{rules}'
    matcher = llguidance.LLMatcher(vocabulary.for_llguidance, grammar, log_level=0)
    matcher.compute_bitmask()  # some limits show only now
    if matcher.is_error():
        raise _refusal("The grammar", matcher.get_error())
    return matcher


def next_mask(matcher: Any, tokens: Sequence[int], stop_tokens: Collection[int], size: int) -> np.ndarray:
    """Takes in the tokens. A matcher that has failed, as on a limit of its own, allows nothing."""
    matcher.consume_tokens(list(tokens))
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:size]
    bits = np.pad(bits, (0, (max([size, *stop_tokens]) // 32 + 1) * 32 - size))
    bits[list(stop_tokens)] = matcher.is_accepting()
    return np.packbits(bits * (not matcher.is_error()), bitorder="little").view("<u4")


def _refusal(what: str, message: str) -> RequestError:
    cause = re.sub(r"^at \d+\(\d+\): ", "", message.strip().partition("\n")[0])
    return RequestError(f"{what} is invalid, or cannot be enforced: {excerpt(cause)}")
