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
    output: Float[Array, "... heads dim"],
    lse: Float[Array, "... heads"],
    ranks: Split,
    heads: Split,
    sinks: Float[Array, " heads"] | None = None,
) -> jax.Array:
    """Joins the ranks' partial attention, and leaves each with the heads that `heads` gives it.

    A sink is a score with no value, and so one more part, whose output is 0.
    """
    if not ranks.axes and sinks is None:
        return output
    lses = lax.all_gather(lse, ranks.axes) if ranks.axes else lse[None]
    if sinks is not None:
        lses = jnp.concatenate([lses, jnp.broadcast_to(sinks, lse.shape)[None]])
    weights, _ = part_weights(lses)
    share = output.astype(jnp.float32) * weights[ranks.index()][..., None]
    if heads.axes:
        return lax.psum_scatter(share, ranks.axes, scatter_dimension=share.ndim - 2, tiled=True)
    return ranks.sum(share)
