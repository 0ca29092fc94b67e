"""Products of a few rows on a CPU, as one vectorised loop that reads each weight where it lies.

XLA's own products are library calls. They repack the matrix, and need a copy of one that is sliced or widened.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

MAX_ROWS = 4  # with more, the library is quicker
MAX_FLOAT32_ROWS = 2  # of a whole f32 matrix, which the library takes as it is


def multiply(rows: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "rows outputs"]:
    """rows @ weight.T in f32. The outputs are the outer loop, so the weight leaves the memory once."""
    return dot(rows, weight[:, None]).T


def dot(small: Float[Array, "*#batch inputs"], large: Float[Array, "*#batch inputs"]) -> Float[Array, " *batch"]:
    """(small * large).sum(-1) in f32. Whatever slices or widens `large` joins the loop."""
    # What computes `small` would join it too, and be repeated for each result. XLA does not repeat a division.
    small = small.astype(jnp.float32) / lax.optimization_barrier(jnp.ones(small.shape, jnp.float32))
    terms, zero = large.astype(jnp.float32) * small, jnp.float32(0)
    # XLA would write out the terms of a plain sum, for the library. A reduction of two arrays it compiles itself, and
    # vectorises if a step is a single addition. So zeros are passed along, and then added so that they are not dropped.
    total, zeros = lax.reduce(
        (terms, jnp.zeros_like(terms)), (zero, zero), lambda a, b: (a[0] + b[0], b[1]), (terms.ndim - 1,)
    )
    return total + zeros
