"""Sparse attention with no cache, over rows that may each hold several sequences. It has a gradient."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.numerics import product
from kernels_pallas.sparse_attention.scores import NONE, best_of, block_scores
from kernels_pallas.whole_attention.plain import QUERY_BLOCK


def block_ends(positions: Int[Array, "batch length"], block_size: int) -> Int[Array, "batch blocks"]:
    """The column of each whole block's last token, or NONE. So many columns in a row hold at most one of those."""
    batch, length = positions.shape
    ends = jnp.where(positions % block_size == block_size - 1, jnp.arange(length), NONE)
    ends = jnp.pad(ends, ((0, 0), (0, -length % block_size)), constant_values=NONE)
    return ends.reshape(batch, -1, block_size).max(axis=2)


def best_blocks_in_rows(
    queries: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch blocks dim"],
    ends: Int[Array, "batch blocks"],
    positions: Int[Array, "batch length"],
    *,
    block_size: int,
    count: int,
) -> Int[Array, "batch length count"]:
    """Each query's best whole blocks, numbered from the start of its own sequence."""

    def choose(inputs: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        query, column, position = inputs
        places = ends - (column - position)[:, None]  # in the query's sequence
        is_whole = (places >= 0) & (ends <= column)
        scores = jnp.where(is_whole, block_scores(query[:, None], keys)[:, 0], -jnp.inf)
        return best_of(scores, places // block_size, min(count, ends.shape[1]))[1]

    length = positions.shape[1]
    columns = queries.swapaxes(0, 1), jnp.arange(length), positions.T
    return lax.map(choose, columns, batch_size=min(QUERY_BLOCK, length)).swapaxes(0, 1)


def attend_in_rows(
    queries: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    columns: Int[Array, "batch length count"],
    scale: float,
) -> Float[Array, "batch length heads dim"]:
    """Each query attends to the tokens in its `columns`."""

    @jax.checkpoint  # or the gradient would keep every score
    def attend(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        weights = weights_in_rows(*inputs, keys, scale).astype(values.dtype)
        return product("bhgt,bthd->bhgd", weights, values).reshape(inputs[0].shape)

    inputs, batch_size = (queries.swapaxes(0, 1), columns.swapaxes(0, 1)), min(QUERY_BLOCK, keys.shape[1])
    return lax.map(attend, inputs, batch_size=batch_size).swapaxes(0, 1).astype(queries.dtype)


def weights_in_rows(
    query: Float[Array, "batch heads dim"],
    columns: Int[Array, "batch count"],
    keys: Float[Array, "batch length kv_heads dim"],
    scale: float,
) -> Float[Array, "batch kv_heads group length"]:
    batch, length, kv_heads, dim = keys.shape
    places = jnp.arange(batch)[:, None], jnp.where(columns < 0, length, columns)
    is_chosen = jnp.zeros((batch, length), bool).at[places].set(True, mode="drop")
    scores = product("bhgd,bthd->bhgt", query.reshape(batch, kv_heads, -1, dim), keys) * scale
    return jax.nn.softmax(jnp.where(is_chosen[:, None, None], scores, -jnp.inf))
