"""Attention to the tokens that an indexer picks. While those are all the tokens, it is full attention."""

import dataclasses
import functools
from typing import Any, cast

import jax
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import SparseAttentionSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers.attention import Attention, AttentionConfig, Lent
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.indexer import Indexer, IndexerConfig
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import NormConfig
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights
from jaxinfer.parallel.dcp import merge_ranks
from kernels_pallas import paged_attention, sparse_attention


@dataclasses.dataclass(frozen=True)
class SparseAttentionConfig(AttentionConfig):
    indexer: IndexerConfig = dataclasses.field(kw_only=True)

    def specs(self, scope: WeightScope, norm: NormConfig) -> "SparseAttention":
        full = super().specs(scope, norm)
        # Every device has the whole indexer, since all heads must make the same choice.
        of_indexer = scope.tensor("attention.indexer", self.indexer.outputs, scope.hidden_size)
        weight = FusedWeights.of([*cast(FusedWeights, full.input.weight).arrays, of_indexer])
        full = dataclasses.replace(full, input=Linear(weight))
        return SparseAttention(**vars(full), indexer=self.indexer.specs(scope, norm))

    def cache_spec(self, options: StepOptions) -> SparseAttentionSpec:
        sizes = self.indexer.head_dim, self.indexer.block_size, self.indexer.reach
        return SparseAttentionSpec(self._cached_heads(options.mesh), self.head_dim, options, options.mesh.dcp, *sizes)

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        select = functools.partial(sparse_attention.select, reach=self.indexer.reach)
        return super().kernel_selectors(options) | {"sparse_attention": select}


@struct.dataclass
class SparseAttention(Attention):
    """Its input also projects to the indexer's queries and key, which come last."""

    indexer: Indexer

    def __call__(self, projected: jax.Array, cache: LayerCache | Lent, ctx: StepContext) -> tuple[jax.Array, Any]:
        projected, of_indexer = self._apart(projected)
        if isinstance(cache, LayerCache):
            return self._with_cache(projected, of_indexer, cache, ctx)
        if projected.shape[1] <= self.indexer.config.reach:
            return super().__call__(projected, None, ctx)
        columns = self.indexer.choose_in_rows(of_indexer, ctx.positions)
        mixed = sparse_attention.attend_in_rows(*self.split_heads(projected, ctx.positions), columns, self.config.scale)
        return self.join_heads(self.heads.own(mixed, axis=2), projected), None

    def probabilities(
        self, projected: jax.Array, lent: Lent, ctx: StepContext
    ) -> Float[Array, "batch queries heads keys"]:
        projected, of_indexer = self._apart(projected)
        queries, keys, _ = self.split_heads(projected, ctx.positions)
        weigh = functools.partial(sparse_attention.weights_in_rows, keys=keys, scale=self.config.scale)
        weights = jax.vmap(weigh, 1, 1)(queries, self.indexer.choose_in_rows(of_indexer, ctx.positions))
        return self.cached.heads.gather(weights.reshape(*queries.shape[:3], -1), axis=2)

    def _apart(self, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        return projected[..., : -self.indexer.config.outputs], projected[..., -self.indexer.config.outputs :]

    def _with_cache(
        self, projected: jax.Array, of_indexer: jax.Array, cache: LayerCache, ctx: StepContext
    ) -> tuple[jax.Array, LayerCache]:
        spec, table, positions = cast(SparseAttentionSpec, cache.spec), cache.table, ctx.positions
        queries, pages = self._write_pages(projected, cache, ctx)
        # The ops take pages of one half and one head. Stored with those two axes, the pool would be copied by XLA.
        index_pages = cache.pool["index_pages"][:, None, None]
        index_pages = self.indexer.write_keys(of_indexer, index_pages, table, positions, spec)
        options: Any = spec.place() | {"scale": self.config.scale}

        def to_all() -> tuple[jax.Array, jax.Array]:
            backend = ctx.backend(self.config.op)
            return paged_attention.paged_attention(queries, pages, table, positions, backend=backend, **options)

        def to_chosen() -> tuple[jax.Array, jax.Array]:
            tokens = self.indexer.choose_in_pages(of_indexer, index_pages, table, positions, spec)
            return sparse_attention.attend_in_pages(queries, pages, table, tokens, **options)

        may_outgrow = table.shape[1] * spec.block_tokens > spec.reach
        mixed, lse = lax.cond(positions.max() < spec.reach, to_all, to_chosen) if may_outgrow else to_all()
        mixed = merge_ranks(mixed, lse, spec.ranks, self.heads)
        return self.join_heads(mixed, projected), cache.updated(pages=pages, index_pages=index_pages.squeeze((1, 2)))
