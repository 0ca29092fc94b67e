"""From the settings in a SamplingParams to a constraint on token ids."""

import dataclasses
import functools
import importlib.util
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_BAD_WORD_TOKENS, check_limit, too_deep
from jaxinfer.core.quoting import quoted
from jaxinfer.sampling.automata import DEAD, THINKING, Automaton, first_state
from jaxinfer.sampling.constraints import Constraint, Widths, bit_mask
from jaxinfer.sampling.packing import NO_LIMIT
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.structured import guided
from jaxinfer.structured.schemas import obstacle
from jaxinfer.structured.tables import NoTable, compile_table
from jaxinfer.structured.vocabulary import Vocabulary
from jaxinfer.text.json_schemas import narrowed
from jaxinfer.text.tokenizer import Tokenizer

CANNOT_END = "A grammar ends on a stop token, and there is none. Give stop_token_ids."


class HostGrammar(NamedTuple):
    rules: str  # see `guided.start_matcher`
    reason: str  # why no table holds it
    vocabulary: Vocabulary


class Compiled(NamedTuple):
    constraint: Constraint
    on_host: HostGrammar | None = None


def compile_settings(params: SamplingParams, tokenizer: Tokenizer | None, rules: str | None = None) -> Compiled | None:
    """None if they constrain nothing. `rules` take the place of `structured_outputs`."""
    if not params._is_constrained and rules is None:
        return None
    bias, allowed, words = params.logit_bias or {}, params.allowed_token_ids, _bad_words(params, tokenizer)
    if allowed is not None and not {*allowed} - {word[0] for word in words if len(word) == 1}:
        raise RequestError("bad_words leaves none of allowed_token_ids.")
    mask, largest = None if allowed is None else bit_mask(allowed), max([0, *bias, *(allowed or ())])
    constraint = Constraint(min(params.min_tokens, NO_LIMIT), bias, mask, words, largest_id=largest)
    if params.structured_outputs is None and rules is None:
        return Compiled(constraint)
    if not all(map(importlib.util.find_spec, ("outlines_core", "llguidance"))):
        raise RequestError('Structured output needs two more packages: pip install "jaxinfer[structured]".')
    vocabulary = Vocabulary.of(_needed(tokenizer, "structured_outputs"))
    if rules is not None:
        return Compiled(constraint, HostGrammar(rules, "it is a tool call", vocabulary))
    ((kind, value),) = (params.structured_outputs or {}).items()
    if isinstance(grammar := _grammar(kind, value, vocabulary), HostGrammar):
        return Compiled(constraint, grammar)
    return Compiled(dataclasses.replace(constraint, automaton=grammar, markers=vocabulary.markers))


def check_stop_tokens(params: SamplingParams, has_grammar: bool, stop_tokens: Collection[int]) -> None:
    if has_grammar and not stop_tokens:
        raise RequestError(CANNOT_END)
    if params.min_tokens and params.allowed_token_ids and {*params.allowed_token_ids} <= {*stop_tokens}:
        raise RequestError("allowed_token_ids holds only stop tokens, and min_tokens forbids those.")


class Cursor:
    """Where one sample is in its grammar. That follows from its tokens, so a preemption changes nothing."""

    def __init__(self, compiled: Compiled, prompt: Sequence[int], stop_tokens: Collection[int]) -> None:
        self._constraint, self.on_host = compiled
        self.markers = self.on_host.vocabulary.markers if self.on_host else self._constraint.markers
        self._state = int(first_state(np.array(prompt), np.array(len(prompt)), np.array(self.markers)))
        self.starts_thinking = self._state == THINKING
        self._position, self._stop_tokens = len(prompt), stop_tokens
        self._matcher: Any = None  # it can take megabytes, so a sample that waits has none
        if self.on_host:
            _first_matcher(self.on_host, self._state)

    @property
    def automaton(self) -> Automaton | None:
        return self._constraint.automaton

    @property
    def widths(self) -> Widths:
        """Widths that hold every constraint that `after` can give."""
        each = [self._constraint]
        if self.on_host:
            each.append(Constraint(mask=bit_mask([max([self.on_host.vocabulary.size, *self._stop_tokens])])))
        return Widths().fitting(each)

    def after(self, tokens: Sequence[int]) -> Constraint:
        """For the next token. Each call must bring the tokens of the last, and perhaps more."""
        new, self._position, constraint = tokens[self._position :], len(tokens), self._constraint
        if self.on_host:
            self._matcher = self._matcher or _first_matcher(self.on_host, self._state).deep_copy()
            mask = guided.next_mask(self._matcher, new, self._stop_tokens, self.on_host.vocabulary.size)
            if constraint.mask is not None:
                mask = mask[: len(constraint.mask)] & constraint.mask[: len(mask)]
            return dataclasses.replace(constraint, mask=mask, is_for_one_token=True)
        if (automaton := constraint.automaton) is None:
            return constraint
        for kind in automaton.classes.take(np.array(new, int), mode="clip"):
            self._state = int(automaton.transitions[self._state, kind])
        return dataclasses.replace(constraint, state=self._state)

    def release(self) -> None:
        self._matcher = None


@functools.lru_cache(maxsize=64)
def _first_matcher(grammar: HostGrammar, state: int) -> Any:
    return guided.start_matcher(grammar.rules, state, grammar.vocabulary)


@functools.lru_cache(maxsize=64)
def _grammar(kind: str, value: Any, vocabulary: Vocabulary) -> Automaton | HostGrammar:
    if kind == "choice":
        kind, value = "regex", "|".join(re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", each) for each in value)
    elif kind == "json_object":
        kind, value = "json", '{"type": "object"}'
    try:
        value.encode()
        if kind == "regex":
            rules = guided.rule_of_regex(value)
        else:
            guided.check_rules(rules := guided.rule_of_schema(schema := narrowed(json.loads(value))), "The schema")
            value = json.dumps(schema)
            if reason := obstacle(schema):
                raise NoTable(reason)
        automaton = compile_table(kind, value, vocabulary)
    except RecursionError:
        raise too_deep("The schema, with its references,") from None
    except UnicodeEncodeError:
        raise RequestError("structured_outputs holds text that is not valid Unicode.") from None
    except NoTable as error:
        return HostGrammar(rules, str(error), vocabulary)
    if not automaton.is_final[np.unique(automaton.transitions[DEAD + 1 :])].any():
        raise RequestError(f"This tokenizer can spell no text that matches {quoted(value)}.")
    return automaton


def _bad_words(params: SamplingParams, tokenizer: Tokenizer | None) -> list[tuple[int, ...]]:
    """A word has other tokens after a space."""
    spellings = [space + word.lstrip() for word in params.bad_words or () for space in ("", " ")]
    words = {tuple(_needed(tokenizer, "bad_words").encode(each, add_special_tokens=False)) for each in spellings}
    check_limit("A bad word", max(map(len, words), default=0), MAX_BAD_WORD_TOKENS, "tokens", "Shorten it.")
    return sorted(words - {()})


def _needed(tokenizer: Tokenizer | None, setting: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(
            f"{setting} needs a tokenizer. Give one to the LLM or, for ji.generate, pass "
            "sampling=ji.pack_sampling(params, tokenizer=...)."
        )
    return tokenizer
