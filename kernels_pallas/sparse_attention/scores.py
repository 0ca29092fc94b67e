"""How an indexer ranks blocks of tokens."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.numerics import product

NONE = -1  # in the place of a block or a token, where a query has fewer than there is room for


def block_scores(
    queries: Float[Array, "rows queries heads dim"], keys: Float[Array, "rows blocks dim"]
) -> Float[Array, "rows queries blocks"]:
    """Only their order matters, so they have no scale."""
    return jax.nn.relu(product("rqhd,rbd->rqhb", queries, keys)).sum(axis=2)


def best_of(scores: Float[Array, "... blocks"], ids: Int[Array, "... blocks"], count: int) -> tuple[Array, Array]:
    """The highest scores and their ids. Of equal ones the first wins, and a score of -inf is no block."""
    scores, places = lax.top_k(scores, count)
    return scores, jnp.where(scores == -jnp.inf, NONE, jnp.take_along_axis(ids, places, axis=-1))
