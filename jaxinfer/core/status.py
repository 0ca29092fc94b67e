"""Errors that only the device can see, reported per row."""

import enum

import jax
import jax.numpy as jnp


class Status(enum.IntEnum):
    """The values in a `status` array. Anything but OK means that the row did not advance."""

    OK = 0
    INVALID_TOKEN = 1  # an id outside the vocabulary
    INVALID_LENGTH = 2  # negative, or more than the tokens given
    INVALID_SAMPLING = 3  # a sampling value out of range
    TOO_LONG = 4  # past the maximum length
    OUT_OF_BLOCKS = 5  # the cache has too few free pages or state slots
    NON_FINITE_LOGITS = 6
    NO_TOKEN_LEFT = 7  # the constraints and the processors together allow none


def first_failure(*checks: tuple[jax.Array, Status | jax.Array]) -> jax.Array:
    """Per row, the status of the first check whose mask is set, or OK."""
    status = jnp.zeros((), jnp.int32)
    for failed, code in reversed(checks):
        status = jnp.where(failed, jnp.asarray(code, jnp.int32), status)
    return status
