"""Numbers the pieces of ragged runs, so that a loop or a grid can visit just those that exist."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def count_pieces(lengths: Int[Array, " runs"], width: int) -> Int[Array, " runs"]:
    return (lengths + width - 1) // width


def locate_pieces(
    lengths: Int[Array, " runs"], width: int, indices: Int[Array, " pieces"]
) -> tuple[Int[Array, " pieces"], Int[Array, " pieces"]]:
    """Cuts each run into pieces of `width`, in order. Returns the run of each indexed piece, and its offset in it.

    An index past the last piece falls to the last run, at an offset past its end.
    """
    per_run = count_pieces(lengths, width)
    ends = jnp.cumsum(per_run)
    run = (indices[:, None] >= ends[:-1]).sum(axis=1, dtype=jnp.int32)
    return run, (indices - (ends - per_run)[run]) * width
