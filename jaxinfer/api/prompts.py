"""Turns what users pass as prompts into checked lists of token ids."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import (
    MAX_CALL_CHARACTERS,
    MAX_CALL_TOKENS,
    MAX_REQUESTS,
    MAX_TOKENS,
    bounded_list,
    check_limit,
)
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_integer, is_list
from jaxinfer.text.conversation import is_message
from jaxinfer.text.pairs import encode_following, encode_texts
from jaxinfer.text.tokenizer import Tokenizer, TooLong

Item = TypeVar("Item")


def encode_prompts(prompts: Any, tokenizer: Tokenizer | None, max_tokens: int | None = None) -> list[list[int]]:
    """`prompts` is a string or a list of token ids, or a list of those. One far past `max_tokens` is refused early."""
    return within_a_call(
        _encode(prompt, f"Prompt {index}", tokenizer, max_tokens) for index, prompt in enumerate(_each(prompts))
    )


def encode_pairs(
    contexts: Any, continuations: Any, tokenizer: Tokenizer | None, max_tokens: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Both are like `prompts`, and a context may also be a conversation. One serves any number of continuations."""
    contexts, continuations = [contexts] if is_conversation(contexts) else _each(contexts), _each(continuations)
    if len(contexts) == 1:
        contexts *= len(continuations)
    if len(contexts) != len(continuations):
        raise RequestError(
            f"There are {len(contexts)} contexts for {len(continuations)} continuations. Give one, or one each."
        )
    for index, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
        with refusing_if_long(f"Context {index} with its continuation", max_tokens):
            yield _encode_pair(context, continuation, index, tokenizer, max_tokens)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def within_a_call(items: Iterable[Item], size: Callable[[Any], int] = len) -> list[Item]:
    """Stops as soon as they have too many tokens together."""
    kept, total = [], 0
    for item in items:
        kept.append(item)
        check_limit("The call", total := total + size(item), MAX_CALL_TOKENS, "prompt tokens", "Split it.")
    return kept


@contextlib.contextmanager
def refusing_if_long(what: str, max_tokens: int | None) -> Iterator[None]:
    try:
        yield
    except TooLong:
        raise RequestError(f"{what} has far more tokens than max_model_len={max_tokens}. Shorten it.") from None


def check_prompt(prompt: list[int], index: int, vocab_size: int, max_model_len: int, model_limit: int) -> None:
    if not prompt:
        raise RequestError(f"Prompt {index} is empty. A model needs at least one token to continue from.")
    if len(prompt) >= max_model_len:
        way_out = f", or raise max_model_len (up to {model_limit})" if len(prompt) < model_limit else ""
        raise RequestError(
            f"Prompt {index} has {len(prompt)} tokens, which leaves no room to generate within "
            f"max_model_len={max_model_len}. Shorten it{way_out}."
        )
    check_vocabulary(prompt, f"Prompt {index}", vocab_size)


def check_vocabulary(tokens: list[int], what: str, vocab_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{what} has the token id {quoted(token)}, outside the vocabulary, 0 to {vocab_size - 1}."
            )


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"{purpose} needs a tokenizer. Pass tokenizer=..., or work with token ids.")
    return tokenizer


def _each(prompts: Any) -> list[Any]:
    if not is_list(prompts):
        return [prompts.item() if isinstance(prompts, np.ndarray) else prompts]
    if _ndim(prompts) == 1:
        return [prompts]
    if _ndim(prompts):
        check_limit("The call", prompts.size, MAX_CALL_TOKENS, "tokens", "Split it.")
    # Whether these are prompts or the tokens of one shows only in the first.
    listed = bounded_list(
        "The list", np.asarray(prompts) if _ndim(prompts) else prompts, MAX_TOKENS, "entries", "Split it."
    )
    if listed and is_integer(listed[0]):
        return [listed]
    check_limit("The call", len(listed), MAX_REQUESTS, "prompts", "Split it.")
    characters = sum(len(each) for each in listed if isinstance(each, str))
    check_limit("The call", characters, MAX_CALL_CHARACTERS, "characters", "Split it.")
    check_limit("The call", sum(map(operator.length_hint, listed)) - characters, MAX_CALL_TOKENS, "tokens", "Split it.")
    return listed


def _ndim(value: Any) -> int | None:
    """The rank of an array of numbers that is not empty, and None for anything else."""
    return (
        value.ndim
        if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind not in "OUT" and value.size
        else None
    )


def _encode_pair(
    context: Any, continuation: Any, index: int, tokenizer: Tokenizer | None, max_tokens: int
) -> tuple[list[int], list[int]]:
    for text in (context, continuation):
        if isinstance(text, str):
            require_tokenizer(tokenizer, "A text to score")._check_text(text, max_tokens)
    if tokenizer and isinstance(context, str) and isinstance(continuation, str):
        return encode_texts(tokenizer, context, continuation)
    if is_conversation(context):
        before = require_tokenizer(tokenizer, "A conversation")._encode_chat(context, {}, max_tokens)
    elif tokenizer and isinstance(context, str):  # an empty one may still have a BOS token
        before = tokenizer.encode(context)
    else:
        before = _token_ids(context, f"Context {index}", "")
    if tokenizer and isinstance(continuation, str):
        check_vocabulary(before, f"Context {index}", 2**32)  # more than this the tokenizer cannot look up
        return before, encode_following(tokenizer, before, continuation)
    advice = " To score a reply, give the messages before it as the context, and its text here."
    return before, _token_ids(continuation, f"Continuation {index}", advice)


def _encode(prompt: Any, what: str, tokenizer: Tokenizer | None, max_tokens: int | None) -> list[int]:
    with refusing_if_long(what, max_tokens):
        if not isinstance(prompt, str):
            return _token_ids(prompt, what, " For messages, use `chat`.")
        if not prompt:
            return []
        tokenizer = require_tokenizer(tokenizer, "A text prompt")
        tokenizer._check_text(prompt, max_tokens)
        return tokenizer.encode(prompt)


def _token_ids(prompt: Any, what: str, advice_on_messages: str) -> list[int]:
    if is_list(prompt):
        check_limit(what, operator.length_hint(prompt), MAX_TOKENS, "tokens", "Shorten it.")
        prompt = bounded_list(what, np.asarray(prompt).tolist() if _ndim(prompt) == 1 else prompt, MAX_TOKENS, "tokens")
        # One token of each type is checked: the check is slow, and prompts are long.
        if all(map(is_integer, dict(zip(map(type, prompt), prompt, strict=True)).values())):
            return list(map(int, prompt))
    advice = advice_on_messages if is_message(prompt) or is_conversation(prompt) else ""
    raise RequestError(f"{what} must be a string or a list of token ids, not {quoted(prompt)}.{advice}")
