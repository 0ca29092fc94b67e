"""Checks of arguments, made on the host before anything compiles. Traced values are left to `Status`."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import (
    MAX_CALL_TOKENS,
    MAX_INTEGER,
    MAX_ROWS,
    MAX_TOKENS,
    bounded_list,
    check_depth,
    check_limit,
)
from jaxinfer.core.quoting import quoted


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_donated(tree: Any) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return any(not isinstance(array, jax.core.Tracer) and array.is_deleted() for array in arrays)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_list(value: Any) -> bool:
    """Or anything else that has items in order, such as an array or a generator."""
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and getattr(value, "ndim", 1) > 0
    )


def check_count(name: str, value: Any, *, minimum: int = 1, maximum: int = MAX_INTEGER) -> int:
    if not is_integer(value) or value < minimum:
        raise RequestError(f"{name}={quoted(value)} must be an integer of at least {minimum}.")
    if value > maximum:
        raise RequestError(f"{name}={quoted(value)} is more than the limit, {maximum:,}. Lower it.")
    return int(value)


def integer_array(name: str, value: Any, axes: tuple[str, ...]) -> Any:
    """`value` as a tracer or, if it is concrete, as a NumPy array."""
    expected = f"{name} must be integers of shape [{', '.join(axes)}]"
    if isinstance(value, range):
        value = bounded_list(name, value, MAX_TOKENS, "entries")
    elif isinstance(value, list | tuple):
        check_limit(name, max(map(operator.length_hint, value), default=0), MAX_TOKENS, "columns", "Shorten it.")
        check_limit(name, sum(map(operator.length_hint, value)), MAX_CALL_TOKENS, "entries", "Split it.")
        check_depth(name, value)
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except ValueError as error:
        raise RequestError(f"{expected}: pad its rows on the right to one length.") from error
    if array.ndim != len(axes) or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise RequestError(f"{expected}, not {array.dtype} of shape {list(array.shape)}.")
    check_limit(name, array.size, MAX_CALL_TOKENS, "entries", "Split it.")
    return array


def check_token_ids(tokens: Any, vocab_size: int, *, used: Any) -> None:
    """Checks the ids where `used` is set."""
    if is_traced((tokens, used)):
        return
    tokens = np.asarray(tokens)
    bad = np.argwhere(((tokens < 0) | (tokens >= vocab_size)) & used)
    if len(bad):
        raise RequestError(
            f"Token id {tokens[tuple(bad[0])]} at tokens{bad[0].tolist()} is outside the vocabulary, "
            f"0 to {vocab_size - 1}. Use the tokenizer that belongs to this model."
        )


def as_token_ids(tokens: Any, vocab_size: int) -> Any:
    """As int32. A wider id that is out of range stays out of range, where a bare cast could wrap it into range."""
    if tokens.dtype.itemsize < 8:
        return tokens.astype(np.int32)
    return tokens.astype(np.int64).clip(-1, vocab_size).astype(np.int32)


def padded_tokens(tokens: Any, lengths: Any, *, vocab_size: int, max_length: int) -> tuple[Any, Any]:
    """Checks right-padded `[batch, length]` tokens with their lengths, and returns both as int32.

    Rows of different lengths are padded here.
    """
    own = different_lengths(tokens)
    tokens = integer_array("tokens", pad_rows("tokens", tokens, own) if own else tokens, ("batch", "length"))
    batch, width = tokens.shape
    check_limit("tokens", batch, MAX_ROWS, "rows", "Split it, or use ji.LLM, which queues its requests.")
    check_limit("tokens", width, MAX_TOKENS, "columns", "Shorten it.")
    if width == 0:
        raise RequestError("The prompts are empty: tokens needs at least one column.")
    given = own or [width] * batch
    lengths = integer_array("lengths", given if lengths is None else lengths, ("batch",))
    if len(lengths) != batch:
        raise RequestError(f"lengths has {len(lengths)} entries for {batch} rows of tokens.")
    if not is_traced(lengths):
        for row, length in enumerate(lengths.tolist()):
            if not 0 <= length <= given[row]:
                raise RequestError(f"lengths[{row}]={length} must be from 0 to {given[row]}, the width of tokens.")
            if length > max_length:
                raise RequestError(f"Row {row} has {length} tokens, and at most {max_length} fit. Shorten it.")
        check_token_ids(tokens, vocab_size, used=np.arange(width) < lengths[:, None])
    return as_token_ids(tokens, vocab_size), lengths.astype(np.int32)


def different_lengths(rows: Any) -> list[int]:
    """Empty unless these are rows, and not all of one length."""
    if not isinstance(rows, list | tuple) or len(rows) > MAX_ROWS:
        return []
    lengths = [len(row) for row in rows if is_list(row) and isinstance(row, Sized)]
    return lengths if len(lengths) == len(rows) and len(set(lengths)) > 1 else []


def pad_rows(name: str, rows: Any, lengths: list[int]) -> Any:
    """Pads with -1, so that a traced length that reaches into the padding meets an invalid token."""
    check_limit(name, width := max(lengths), MAX_TOKENS, "columns", "Shorten it.")
    check_limit(f"{name}, once padded,", len(rows) * width, MAX_CALL_TOKENS, "entries", "Split it.")
    arrays = [integer_array(f"{name}[{index}]", row, ("length",)) for index, row in enumerate(rows)]
    xp: Any = jnp if is_traced(arrays) else np
    return xp.stack([xp.pad(row.astype(int), (0, width - len(row)), constant_values=-1) for row in arrays])
