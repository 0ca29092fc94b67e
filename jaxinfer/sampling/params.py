"""Sampling settings as the user writes them."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import (
    MAX_BAD_WORDS,
    MAX_LISTED_TOKENS,
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
    MAX_TOKENS,
    bounded_list,
    check_depth,
    check_limit,
)
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count, is_integer, is_traced
from jaxinfer.sampling.structured_outputs import checked_structure

_LARGEST = float(np.finfo(np.float32).max)

# Each test works on a Python number and on a traced array alike, and fails NaN.
RANGES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "temperature": (lambda x: (x >= 0) & (x <= _LARGEST), "0 (greedy) or more"),
    "top_k": (lambda x: x >= -1, "a positive integer, or 0 for no limit"),
    "top_p": (lambda x: (x > 0) & (x <= 1), "above 0 and at most 1"),
    "min_p": (lambda x: (x >= 0) & (x <= 1), "from 0 to 1"),
    "repetition_penalty": (lambda x: (x >= 1e-6) & (x <= 1e6), "from 1e-6 to 1e6, with 1 for no penalty"),
    "presence_penalty": (lambda x: (x >= -2) & (x <= 2), "from -2 to 2"),
    "frequency_penalty": (lambda x: (x >= -2) & (x <= 2), "from -2 to 2"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. The names are those of vLLM.

    Biases and constraints apply first, and then penalties, temperature, top-k, top-p and min-p, in that order. Tokens
    that tie with the last one that a filter keeps stay too. Reported log-probabilities are float32, and are taken
    before all of these.

    Changing a value compiles nothing new, with these exceptions: `logprobs`, `n` in `ji.generate`, more than 16
    `stop_token_ids`, and a kind of constraint that was not in use, or one twice as large. The object is frozen, and
    holds plain numbers. For traced ones, use `ji.pack_sampling`. Each argument is also an attribute.

    Args:
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Keeps only so many of the likeliest tokens. 0 keeps all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this. 1 keeps all.
        min_p: Drops tokens that are less likely than this share of the likeliest one's probability.
        repetition_penalty: Above 1, it discourages the tokens that are in the prompt or have been generated.
        presence_penalty: From -2 to 2. It is subtracted from the logit of each token that has been generated.
        frequency_penalty: From -2 to 2. It is subtracted once for each time that the token has been generated.
        max_tokens: The most tokens to generate. None runs to a stop or the maximum length, or in `ji.generate` to
            `max_new_tokens`.
        stop: A string, or a list of strings, at which the text ends. They may spell out special tokens. Only `LLM`
            takes them.
        stop_token_ids: Tokens that end the completion, in addition to those of the checkpoint's config, generation
            config and tokenizer.
        ignore_eos: Sets aside the checkpoint's stop tokens, but not your `stop_token_ids`.
        seed: Makes a draw depend on the seed, the sample's index and the position alone. A seeded request draws the
            same random numbers in any batch, though another batch size can round the logits differently. In
            `ji.generate` a seed overrules the key, with a warning.
        n: The number of samples for each prompt. They share its prefill, unless the prefix cache of an `LLM` is off.
        logprobs: How many of the likeliest tokens to report at each position. The chosen token's log-probability is
            always reported.
        prompt_logprobs: The same for the positions of the prompt. Only `LLM` takes it, and does not serve such a prompt
            from the prefix cache.
        min_tokens: Rules out stop tokens, and passes over stop strings, for so many tokens.
        logit_bias: A dict from token ids to numbers from -100 to 100, which are added to their logits.
        allowed_token_ids: Rules out all other tokens, stop tokens included.
        bad_words: Rules out the token that would finish one of these words, with or without a space before it.
        structured_outputs: Holds the text to a grammar: `{"json": schema}`, `{"json_object": True}`,
            `{"regex": pattern}` or `{"choice": [strings]}`. It needs the `structured` extra, and does not go with
            `stop`.
        skip_special_tokens: Leaves special tokens out of the text that `LLM` returns.
        include_stop_str_in_output: Keeps the stop string, or the stop token, in that text.

    Raises:
        RequestError: A value is out of range, or two settings do not go together.

    Example:
        >>> params = ji.SamplingParams(temperature=0.7, top_p=0.9, max_tokens=8, stop=".")
        >>> (completion,) = llm.generate("The sky is", params)
        >>> params
        SamplingParams(temperature=0.7, top_p=0.9, max_tokens=8, stop=('.',))
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    seed: int | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int = 0
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = ()
    structured_outputs: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        if self.structured_outputs is not None:
            object.__setattr__(self, "structured_outputs", checked_structure(self.structured_outputs))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            check_depth(field.name, value)
            if is_traced(value):
                raise RequestError(
                    f"{field.name} is traced, and SamplingParams holds plain numbers. "
                    f"Pass ji.pack_sampling(params, batch=...).replace({field.name}=...) instead."
                )
            if isinstance(value, np.ndarray | np.generic | jax.Array):
                check_limit(field.name, value.size, MAX_LISTED_TOKENS, "entries")
                object.__setattr__(self, field.name, value.tolist())
        self._check_numbers()
        object.__setattr__(self, "stop", _as_tuple("stop", self.stop, MAX_STOP_STRINGS))
        object.__setattr__(self, "stop_token_ids", _as_tuple("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS))
        if not all(isinstance(text, str) and text for text in self.stop or ()):
            raise RequestError(f"stop={quoted(self.stop)} must be a string or a list of strings, none of them empty.")
        check_limit("A stop string", max(map(len, self.stop or [""])), MAX_STOP_LENGTH, "characters", "Shorten it.")
        if not all(is_integer(token) and 0 <= token < 2**31 for token in self.stop_token_ids or ()):
            raise RequestError(f"stop_token_ids={quoted(self.stop_token_ids)} must be a list of token ids.")
        self._check_constraints()

    @property
    def _is_constrained(self) -> bool:
        return any((self.min_tokens, self.logit_bias, self.allowed_token_ids, self.bad_words, self.structured_outputs))

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        changed = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"SamplingParams({', '.join(changed)})"

    def _check_numbers(self) -> None:
        for name, (holds, allowed) in RANGES.items():
            value = getattr(self, name)
            kind = numbers.Integral if name == "top_k" else numbers.Real
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                raise RequestError(f"{name}={quoted(value)} must be {allowed}.")
        check_count("n", self.n, maximum=MAX_SAMPLES)
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum=0)
        if check_count("min_tokens", self.min_tokens, minimum=0) > (self.max_tokens or self.min_tokens):
            raise RequestError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}.")
        check_seed(self.seed)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name}={quoted(getattr(self, name))} must be True or False.")

    def _check_constraints(self) -> None:
        if self.allowed_token_ids is not None:
            allowed = _as_tuple("allowed_token_ids", self.allowed_token_ids, MAX_LISTED_TOKENS)
            if not allowed or not all(map(_is_token_id, allowed)):
                raise RequestError(f"allowed_token_ids={quoted(allowed)} must be a list of one or more token ids.")
            object.__setattr__(self, "allowed_token_ids", allowed)
        object.__setattr__(self, "bad_words", words := _as_tuple("bad_words", self.bad_words, MAX_BAD_WORDS))
        if not all(isinstance(word, str) and word.strip() for word in words):
            raise RequestError(f"bad_words={quoted(words)} must be a list of strings, none of them blank.")
        check_limit("A bad word", max(map(len, words), default=0), MAX_STOP_LENGTH, "characters", "Shorten it.")
        if self.structured_outputs and self.stop:
            raise RequestError("A stop string could cut structured_outputs short, so the two do not go together.")
        if self.structured_outputs and self.ignore_eos and not self.stop_token_ids:
            raise RequestError("structured_outputs ends on a stop token, so with ignore_eos it needs stop_token_ids.")


def check_seed(seed: Any) -> None:
    if seed is not None and not (is_integer(seed) and 0 <= seed < 2**63):
        raise RequestError(f"seed={quoted(seed)} must be None or an integer from 0 to 2**63 - 1.")


def one_per_prompt(params: SamplingParams | Sequence[SamplingParams], num_prompts: int) -> list[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * num_prompts
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError(f"Expected a SamplingParams or a list of them, not {quoted(params)}.")
    if len(params) != num_prompts:
        raise RequestError(f"There are {len(params)} SamplingParams for {num_prompts} prompts. Give one, or one each.")
    return list(params)


def _is_token_id(value: Any) -> bool:
    return is_integer(value) and 0 <= value < MAX_TOKENS


def _checked_bias(given: Any) -> dict[int, float]:
    """JSON has only strings as keys."""
    if isinstance(given, Mapping):
        check_limit("logit_bias", len(given), MAX_LISTED_TOKENS, "entries")
        ids = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key for key in given]
        if all(map(_is_token_id, ids)) and all(map(_is_bias, given.values())):
            return dict(zip(map(int, ids), map(float, given.values()), strict=True))
    raise RequestError(f"logit_bias={quoted(given)} must be a dict from token ids to numbers from -100 to 100.")


def _is_bias(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) <= 100  # type: ignore[operator]


def _as_tuple(name: str, value: Any, limit: int) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    return tuple(bounded_list(name, value, limit, "entries", "Give fewer."))
