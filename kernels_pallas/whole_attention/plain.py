"""Attention with no cache in plain JAX, a block of queries at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.numerics import product

QUERY_BLOCK = 256  # queries whose scores exist at once


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    scale: float,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """See `api.whole_attention`."""

    @jax.checkpoint  # or the gradient would keep every score
    def attend_column(column: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        weights = attention_weights(*column, keys, scale, sinks).astype(values.dtype)
        return product("bhgt,bthd->bhgd", weights, values).reshape(column[0].shape)

    length = keys.shape[1]
    columns = queries.swapaxes(0, 1), jnp.arange(length), positions.T
    return lax.map(attend_column, columns, batch_size=min(QUERY_BLOCK, length)).swapaxes(0, 1).astype(queries.dtype)


def attention_weights(
    query: Float[Array, "batch heads dim"],
    column: Int[Array, ""],
    position: Int[Array, " batch"],
    keys: Float[Array, "batch length kv_heads dim"],
    scale: float,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch kv_heads group length"]:
    batch, length, kv_heads, dim = keys.shape
    scores = product("bhgd,bthd->bhgt", query.reshape(batch, kv_heads, -1, dim), keys) * scale
    scores = jnp.where(is_visible(column, position[:, None, None, None], length), scores, -jnp.inf)
    if sinks is None:
        return jax.nn.softmax(scores)
    return jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), sinks.reshape(kv_heads, -1))[..., None])


def within(window: int | None, positions: Int[Array, "..."]) -> Int[Array, "..."]:
    """To the mask, a query in a full window is like the last one of a sequence of that length."""
    return jnp.minimum(positions, window - 1) if window else positions


def is_visible(column: Int[Array, "..."], position: Int[Array, "..."], length: int) -> Bool[Array, "... length"]:
    """A query sees itself and the `position` columns before it, which are those of its own sequence."""
    distance = column - jnp.arange(length)
    return (distance >= 0) & (distance <= position)
