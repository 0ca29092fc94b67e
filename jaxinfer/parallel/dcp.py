"""Decode context parallelism: each rank attends to the tokens that it holds, and the results are merged.

Cached keys and values never cross devices. What travels is the new tokens' queries and outputs, whatever the context.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.parallel.rules import Split
from kernels_pallas.paged_attention import part_weights


def merge_ranks(
    output: Float[Array, "... heads dim"], lse: Float[Array, "... heads"], ranks: Split, heads: Split
) -> jax.Array:
    """Joins the ranks' partial attention, and leaves each with the heads that `heads` gives it."""
    if not ranks.axes:
        return output
    weights, _ = part_weights(lax.all_gather(lse, ranks.axes))
    share = output.astype(jnp.float32) * weights[ranks.index()][..., None]
    if heads.axes:
        return lax.psum_scatter(share, ranks.axes, scatter_dimension=share.ndim - 2, tiled=True)
    return ranks.sum(share)
