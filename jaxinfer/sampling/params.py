"""Sampling settings as the user writes them."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import (
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
    bounded_list,
    check_depth,
    check_limit,
)
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count, is_integer, is_traced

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
    """How to choose tokens and when to stop. Penalties apply first, then temperature, top-k, top-p and min-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int | None = None  # None: to a stop or the maximum length
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()  # in addition to the model's own
    ignore_eos: bool = False  # sets aside the model's own stop tokens, but not those above
    seed: int | None = None
    n: int = 1  # samples per prompt
    logprobs: int | None = None  # how many of the likeliest tokens to report at each position

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            check_depth(field.name, value)
            if is_traced(value):
                raise RequestError(
                    f"{field.name} is traced, and SamplingParams holds plain numbers. "
                    f"Pass ji.pack_sampling(params, batch=...).replace({field.name}=...) instead."
                )
            if isinstance(value, np.ndarray | np.generic | jax.Array):
                check_limit(field.name, value.size, MAX_STOP_TOKENS, "entries")
                object.__setattr__(self, field.name, value.tolist())
        self._check_numbers()
        object.__setattr__(self, "stop", _as_tuple("stop", self.stop, MAX_STOP_STRINGS))
        object.__setattr__(self, "stop_token_ids", _as_tuple("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS))
        if not all(isinstance(text, str) and text for text in self.stop or ()):
            raise RequestError(f"stop={quoted(self.stop)} must be a string or a list of strings, none of them empty.")
        check_limit("A stop string", max(map(len, self.stop or [""])), MAX_STOP_LENGTH, "characters", "Shorten it.")
        if not all(is_integer(token) and 0 <= token < 2**31 for token in self.stop_token_ids or ()):
            raise RequestError(f"stop_token_ids={quoted(self.stop_token_ids)} must be a list of token ids.")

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
        if self.logprobs is not None:
            check_count("logprobs", self.logprobs, minimum=0)
        check_seed(self.seed)
        if not isinstance(self.ignore_eos, bool):
            raise RequestError(f"ignore_eos={quoted(self.ignore_eos)} must be True or False.")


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


def _as_tuple(name: str, value: Any, limit: int) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    return tuple(bounded_list(name, value, limit, "entries", "Give fewer."))
