"""Turns what users pass as prompts into checked lists of token ids."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.checkpoint.tokenizer import Tokenizer
from jaxinfer.quoting import quoted
from jaxinfer.validation import is_integer


def encode_prompts(prompts: Any, tokenizer: Tokenizer | None) -> list[list[int]]:
    """`prompts` is a string or a list of token ids, or a list of those."""
    return [_encode(prompt, f"Prompt {index}", tokenizer) for index, prompt in enumerate(_each(prompts))]


def encode_pairs(contexts: Any, continuations: Any, tokenizer: Tokenizer | None) -> list[tuple[list[int], list[int]]]:
    """Both are like `prompts`. One context serves any number of continuations."""
    contexts, continuations = _each(contexts), _each(continuations)
    if len(contexts) == 1:
        contexts *= len(continuations)
    if len(contexts) != len(continuations):
        raise ValueError(
            f"There are {len(contexts)} contexts for {len(continuations)} continuations. Give one, or one each."
        )
    return [
        _encode_pair(*pair, index, tokenizer) for index, pair in enumerate(zip(contexts, continuations, strict=True))
    ]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def check_prompt(prompt: list[int], index: int, vocab_size: int, max_model_len: int, model_limit: int) -> None:
    if not prompt:
        raise ValueError(f"Prompt {index} is empty. A model needs at least one token to continue from.")
    if len(prompt) >= max_model_len:
        way_out = f", or raise max_model_len (up to {model_limit})" if len(prompt) < model_limit else ""
        raise ValueError(
            f"Prompt {index} has {len(prompt)} tokens, which leaves no room to generate within "
            f"max_model_len={max_model_len}. Shorten it{way_out}."
        )
    check_vocabulary(prompt, f"Prompt {index}", vocab_size)


def check_vocabulary(tokens: list[int], what: str, vocab_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise ValueError(f"{what} has the token id {token}, outside the vocabulary, 0 to {vocab_size - 1}.")


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(f"{purpose} needs a tokenizer. Pass tokenizer=..., or work with token ids.")
    return tokenizer


def _each(prompts: Any) -> list[Any]:
    prompts = _as_list(prompts)
    if not isinstance(prompts, list) or (prompts and is_integer(prompts[0])):
        return [prompts]
    return [_as_list(prompt) for prompt in prompts]


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value


def _encode_pair(
    context: Any, continuation: Any, index: int, tokenizer: Tokenizer | None
) -> tuple[list[int], list[int]]:
    if isinstance(context, str):  # an empty one may still have a BOS token
        before = require_tokenizer(tokenizer, "A text context").encode(context)
    else:
        before = _encode(context, f"Context {index}", tokenizer)
    if not isinstance(continuation, str):
        return before, _encode(continuation, f"Continuation {index}", tokenizer)
    tokenizer = require_tokenizer(tokenizer, "A text continuation")
    # Encoded alone, a text may gain a leading space. Encoded together, a token may span the two.
    if isinstance(context, str) and (joined := tokenizer.encode(context + continuation))[: len(before)] == before:
        return before, joined[len(before) :]
    return before, tokenizer.encode(continuation, add_special_tokens=False)


def _encode(prompt: Any, what: str, tokenizer: Tokenizer | None) -> list[int]:
    if isinstance(prompt, str):
        return require_tokenizer(tokenizer, "A text prompt").encode(prompt) if prompt else []
    # One token of each type is checked: the check is slow, and prompts are long.
    if isinstance(prompt, list) and all(map(is_integer, dict(zip(map(type, prompt), prompt, strict=True)).values())):
        return list(map(int, prompt))
    raise ValueError(f"{what} must be a string or a list of token ids, not {quoted(prompt)}. For messages, use `chat`.")
