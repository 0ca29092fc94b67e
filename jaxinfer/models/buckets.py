"""Rounds sizes up, such as the width of a batch of tokens, so that a few compiled programs serve them all."""

from typing import Any

import jax
import numpy as np

from jaxinfer.core.validation import is_traced

_HOST_BYTES = 2**26  # a larger array is quicker cut on the device, though each width compiles a slice there


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << (int(size) - 1).bit_length()


def length_bucket(length: int) -> int:
    """Powers of two from 16 to 1024, then multiples of 1024."""
    return max(16, power_of_two(length)) if length <= 1024 else -(-length // 1024) * 1024


def pad_to_bucket(tokens: Any, lengths: Any = None) -> Any:
    """Under the caller's jit a new width compiles anyway, so only concrete tokens are padded.

    The padding repeats a row's last token, which cannot bring a NaN into a row that had none.
    """
    if is_traced((tokens, lengths)):
        return tokens
    return np.pad(tokens, ((0, 0), (0, length_bucket(tokens.shape[1]) - tokens.shape[1])), "edge")


def first_columns(array: jax.Array, count: int) -> jax.Array:
    """Takes the padding off a result."""
    if count == array.shape[1]:
        return array
    if is_traced(array) or array.nbytes > _HOST_BYTES:
        return array[:, :count]
    return jax.device_put(np.asarray(array)[:, :count], array.sharding if array.committed else None)
