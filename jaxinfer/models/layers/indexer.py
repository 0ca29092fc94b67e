"""The indexer of sparse attention. It scores blocks of tokens by their mean key, and picks each query's tokens.

A query sees its best whole blocks, and the tokens after the last whole one. The choice has no gradient.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.cache.specs import SparseAttentionSpec
from jaxinfer.models.layers.norm import NormConfig, RMSNorm
from jaxinfer.models.layers.rotary import Rotary
from jaxinfer.models.scope import WeightScope
from kernels_pallas import paged_attention, sparse_attention

Projected = Float[Array, "tiles width (heads+1)*dim"]  # the heads' queries, and then their one key


@dataclasses.dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_dim: int
    block_size: int  # in tokens
    top_blocks: int
    rotary: Rotary

    @property
    def outputs(self) -> int:
        return (self.heads + 1) * self.head_dim

    @property
    def reach(self) -> int:
        """The most tokens that a query sees. In a sequence no longer than this, it sees them all."""
        return (self.top_blocks + 1) * self.block_size - 1

    def specs(self, scope: WeightScope, norm: NormConfig) -> "Indexer":
        query_norm, key_norm = (norm.specs(scope, f"indexer.{part}_norm", self.head_dim) for part in ("query", "key"))
        return Indexer(query_norm, key_norm, self)


@struct.dataclass
class Indexer:
    query_norm: RMSNorm
    key_norm: RMSNorm
    config: IndexerConfig = struct.field(pytree_node=False)

    def write_keys(
        self, projected: Projected, pages: jax.Array, table: jax.Array, positions: jax.Array, spec: SparseAttentionSpec
    ) -> jax.Array:
        """A token's slot gets its own key, or the block's if it is the last of one.

        So an unfinished block needs no state of its own, and a draft that is rejected has overwritten nothing.
        """
        size, place, (tiles, width) = self.config.block_size, spec.index_place(), positions.shape
        keys = projected[:, :, None, -self.config.head_dim :]
        pages = paged_attention.write_pages(pages, keys, None, table, positions, **place)

        starts = (positions[:, :1] // size + jnp.arange(-(-width // size))) * size  # of the blocks that may end here
        ends = jnp.where(starts + size - 1 <= positions.max(axis=1, keepdims=True), starts + size - 1, -1)
        members = (starts[..., None] + jnp.arange(size)).reshape(tiles, -1)
        keys, _ = sparse_attention.read_tokens(pages, table, members, keys.dtype, **place)
        if spec.page_tokens % size:  # then a block may lie on several ranks
            keys = spec.ranks.sum(keys)
        keys = self._block_keys(keys.reshape(*starts.shape, size, -1), starts)
        return paged_attention.write_pages(pages, keys[:, :, None], None, table, ends, **place)

    def choose_in_pages(
        self, projected: Projected, pages: jax.Array, table: jax.Array, positions: jax.Array, spec: SparseAttentionSpec
    ) -> Int[Array, "tiles width reach"]:
        """The positions that each query sees, with -1 in the places left over. They are the same on every rank."""
        queries, options = self._queries(projected, positions), self._sizes | spec.index_place()
        scores, blocks = sparse_attention.best_blocks_in_pages(queries, pages, table, positions, **options)
        if spec.ranks.axes:  # of equal scores the earlier block wins, as on one device
            _, blocks = lax.sort((-spec.ranks.gather(scores, -1), spec.ranks.gather(blocks, -1)), num_keys=2)
        return self._tokens(blocks[..., : self.config.top_blocks], positions)

    def choose_in_rows(self, projected: Projected, positions: jax.Array) -> Int[Array, "batch length reach"]:
        """With no cache: the columns that each query sees, with -1 in the places left over."""
        size = self.config.block_size
        rows, ends = jnp.arange(len(positions))[:, None], sparse_attention.block_ends(positions, size)
        members = jnp.maximum(ends[..., None] + jnp.arange(1 - size, 1), 0)  # [batch, blocks, size]
        keys = projected[..., -self.config.head_dim :][rows[..., None], members]
        keys, queries = self._block_keys(keys, positions[rows, members[..., 0]]), self._queries(projected, positions)
        queries, keys = lax.stop_gradient((queries, keys))
        blocks = sparse_attention.best_blocks_in_rows(queries, keys, ends, positions, **self._sizes)
        tokens, first_columns = self._tokens(blocks, positions), jnp.arange(positions.shape[1]) - positions
        return jnp.where(tokens < 0, -1, tokens + first_columns[..., None])

    @property
    def _sizes(self) -> dict[str, Any]:
        return {"block_size": self.config.block_size, "count": self.config.top_blocks}

    def _queries(self, projected: Projected, positions: jax.Array) -> Float[Array, "tiles width heads dim"]:
        heads = projected.reshape(*positions.shape, -1, self.config.head_dim)[:, :, :-1]
        return self.config.rotary(self.query_norm(heads), positions)

    def _block_keys(
        self, keys: Float[Array, "tiles blocks size dim"], starts: Int[Array, "tiles blocks"]
    ) -> Float[Array, "tiles blocks dim"]:
        means = keys.astype(jnp.float32).mean(axis=2, keepdims=True).astype(keys.dtype)
        return self.config.rotary(self.key_norm(means), starts)[:, :, 0]

    def _tokens(self, blocks: Int[Array, "tiles width count"], positions: jax.Array) -> jax.Array:
        size, positions = self.config.block_size, positions[..., None]
        of_blocks = jnp.where(blocks[..., None] < 0, -1, blocks[..., None] * size + jnp.arange(size))
        rest = (positions + 1) // size * size + jnp.arange(size - 1)
        return jnp.concatenate([of_blocks.reshape(*blocks.shape[:2], -1), jnp.where(rest <= positions, rest, -1)], -1)
