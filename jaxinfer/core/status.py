"""Errors that only the device can see, reported per row."""

import enum

import jax
import jax.numpy as jnp


class Status(enum.IntEnum):
    """The values in a `status` array, which reports for each row an error that only the device can see.

    A traced value cannot raise an exception, so it ends its own row with one of these. A row whose status is not `OK`
    is left as it was, and the others go on.

    Attributes:
        OK: Nothing went wrong. It equals 0.
        INVALID_TOKEN: A token id is outside the vocabulary.
        INVALID_LENGTH: A length is negative, or more than the tokens given.
        INVALID_SAMPLING: A sampling value is out of range.
        TOO_LONG: The sequence would pass the maximum length.
        OUT_OF_BLOCKS: The cache has too few free pages or state slots. They go to the sequences in order, and each gets
            all that it lacks or none.
        NON_FINITE_LOGITS: The logits held NaN or infinity. `ji.generate` keeps the tokens before that step.
        NO_TOKEN_LEFT: The constraints and the logits processors together allow no token. The tokens before that step
            are kept too.

    Example:
        >>> plan = ji.plan_blocks(ji.init_cache(model, num_seqs=2, max_model_len=128), [100, 200])
        >>> [ji.Status(code).name for code in plan.status.tolist()]
        ['OK', 'TOO_LONG']
    """

    OK = 0
    INVALID_TOKEN = 1
    INVALID_LENGTH = 2
    INVALID_SAMPLING = 3
    TOO_LONG = 4
    OUT_OF_BLOCKS = 5
    NON_FINITE_LOGITS = 6
    NO_TOKEN_LEFT = 7


def first_failure(*checks: tuple[jax.Array, Status | jax.Array]) -> jax.Array:
    """Per row, the status of the first check whose mask is set, or OK."""
    status = jnp.zeros((), jnp.int32)
    for failed, code in reversed(checks):
        status = jnp.where(failed, jnp.asarray(code, jnp.int32), status)
    return status
