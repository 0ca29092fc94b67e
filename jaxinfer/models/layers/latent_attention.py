"""Multi-head latent attention (MLA), which caches one short vector for each token and none for each head.

A head's key and value are linear in the token's latent. So with a cache, the key's matrix is applied to the query and
the value's to the result, and attention runs on the latents themselves. With none, they are expanded for each head.
"""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import LatentAttentionSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.attention import Attention, AttentionConfig, Lent
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import NormConfig, RMSNorm
from jaxinfer.models.scope import WeightScope
from jaxinfer.parallel.dcp import merge_ranks
from jaxinfer.parallel.rules import Split
from kernels_pallas import paged_attention
from kernels_pallas.numerics import product
from kernels_pallas.quantized.plain import tied_together
from kernels_pallas.quantized.weight import widen

_NORM = NormConfig(1e-6)  # of the two latents, whatever the model's other norms have


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(AttentionConfig):
    """A query or a key has `head_dim` dimensions, of which the last are rotary. `kv_heads` is 1."""

    rank: int  # of the latent
    query_rank: int | None  # of a latent that the queries pass through, if they do
    value_dim: int
    interleaved: bool  # whether the rotary embedding pairs neighbouring dimensions

    @property
    def op(self) -> str:
        return "latent_attention"

    @property
    def content_dim(self) -> int:
        return self.head_dim - self.rotary_dim

    def specs(self, scope: WeightScope, norm: NormConfig) -> "LatentAttention":
        cached = self._cached_heads(scope.mesh)
        heads, whole = scope.mesh.refine(cached.heads, "attention heads"), Split("latents", 1)
        rank, size = self.query_rank, self.heads * self.head_dim
        first = {"latent.query_down": (rank, whole)} if rank else {"attention.query": (size, heads)}
        up = scope.tensor("latent.up", self.heads * (self.content_dim + self.value_dim), self.rank)
        return LatentAttention(
            input=Linear.from_hidden(
                scope, first | {"latent.down": (self.rank + self.rotary_dim, whole)}, bias=self.qkv_bias
            ),
            output=Linear.to_hidden(
                scope, "attention.output", self.heads * self.value_dim, heads, bias=self.output_bias
            ),
            query_norm=_NORM.specs(scope, "latent.query_norm", rank) if rank else None,
            key_norm=None,
            sinks=None,
            config=self,
            cached=cached,
            heads=heads.within(cached.heads),
            kv_heads=whole,
            query_up=Linear(scope.tensor("latent.query_up", size, rank).split(0, heads)) if rank else None,
            latent_norm=_NORM.specs(scope, "latent.norm", self.rank),
            up=Linear(up.split(0, heads)),
        )

    def cache_spec(self, options: StepOptions) -> LatentAttentionSpec:
        heads = self._cached_heads(options.mesh)
        return LatentAttentionSpec(heads, self.rank + self.rotary_dim, options, options.mesh.dcp, latent=True)

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        shapes: Any = {"dtype": options.dtype, "latent_dim": self.rank, "rotary_dim": self.rotary_dim}
        inputs = shapes | {"content_dim": self.content_dim, "own_heads": options.mesh.dcp == 1}
        return {
            "attention_inputs": functools.partial(paged_attention.select_latent_inputs, **inputs),
            self.op: functools.partial(paged_attention.select_latent, page_size=options.page_size, **shapes),
        }


@struct.dataclass
class LatentAttention(Attention):
    config: LatentAttentionConfig = struct.field(pytree_node=False)
    query_up: Linear | None
    latent_norm: RMSNorm
    up: Linear  # from the latent to each head's key, without its rotary part, and value

    def __call__(self, projected: jax.Array, cache: LayerCache | Lent, ctx: StepContext) -> tuple[jax.Array, Any]:
        if not isinstance(cache, LayerCache):
            return super().__call__(projected, cache, ctx)
        config, spec = self.config, cast(LatentAttentionSpec, cache.spec)
        queries, pages = self._write_pages(projected, cache, ctx)
        options = spec.place() | {"scale": config.scale, "value_dim": config.rank, "backend": ctx.backend(config.op)}
        mixed, lse = paged_attention.paged_attention(queries, pages, cache.table, ctx.positions, **options)
        mixed = merge_ranks(mixed, lse, spec.ranks, self.heads)[:, :, : self.heads.local].astype(ctx.dtype)
        return self.join_heads(self._values(mixed, ctx), projected), cache.updated(pages=pages)

    def split_heads(
        self, projected: jax.Array, positions: jax.Array, lent: Lent = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """With zeros after the keys or the values, so that all three have one size."""
        config, ctx = self.config, StepContext(projected.dtype).at(positions)
        content, rotary, latents, rotary_key = self._parts(projected, ctx)
        expanded = ctx.linear(latents, self.up).reshape(*content.shape[:3], -1)
        keys, values = jnp.split(expanded, [config.content_dim], axis=-1)

        def joined(*parts: jax.Array) -> jax.Array:
            heads = jnp.concatenate(parts, axis=-1)
            missing = max(config.head_dim, config.value_dim) - heads.shape[-1]
            return self.heads.gather(jnp.pad(heads, [(0, 0)] * 3 + [(0, missing)]), axis=2)

        return joined(content, rotary), joined(keys, jnp.broadcast_to(rotary_key, rotary.shape)), joined(values)

    def join_heads(self, mixed: Float[Array, "tiles width heads dim"], projected: jax.Array) -> jax.Array:
        return super().join_heads(mixed[..., : self.config.value_dim], projected)

    @or_fused(fusion.latent_queries)
    def project_queries(self, projected: jax.Array, ctx: StepContext) -> Float[Array, "tiles width heads head_dim"]:
        """The queries of this device's heads, before the rotary embedding."""
        queries = projected[..., : -self.config.rank - self.config.rotary_dim]
        if self.query_up:
            queries = ctx.linear(self.query_norm(queries), self.query_up)
        return queries.reshape(*queries.shape[:2], -1, self.config.head_dim)

    @or_fused(fusion.latent_inputs)
    def _write_pages(self, projected: jax.Array, cache: LayerCache, ctx: StepContext) -> tuple[jax.Array, jax.Array]:
        """Returns the queries, in the space of the entries, and the pages with the new entries."""
        config, place = self.config, cast(LatentAttentionSpec, cache.spec).place()
        content, rotary, latents, rotary_key = self._parts(projected, ctx)
        entries = jnp.concatenate([latents[:, :, None], rotary_key], axis=-1)
        pages = paged_attention.write_pages(cache.pool["pages"], entries, None, cache.table, ctx.positions, **place)

        to_keys = functools.partial(self._by_head, self._up_matrix(content), rows=slice(config.content_dim), ctx=ctx)
        _, transposed = jax.vjp(to_keys, jnp.zeros((*content.shape[:3], config.rank), ctx.dtype))  # it is linear
        (absorbed,) = transposed(content)
        return self.heads.gather(jnp.concatenate([absorbed, rotary], axis=-1), axis=2), pages

    def _parts(self, projected: Float[Array, "tiles width outputs"], ctx: StepContext) -> tuple[jax.Array, ...]:
        """The two parts of this device's queries, the latents, and the rotary key as one head."""
        config = self.config

        def turned(x: jax.Array) -> jax.Array:
            halves = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1) if config.interleaved else x
            return config.rotary(halves, ctx.positions)

        latents, rotary_key = jnp.split(projected[..., -config.rank - config.rotary_dim :], [config.rank], axis=-1)
        content, rotary = jnp.split(self.project_queries(projected, ctx), [config.content_dim], axis=-1)
        return content, turned(rotary), self.latent_norm(latents), turned(rotary_key[:, :, None])

    @or_fused(fusion.latent_values)
    def _values(self, mixed: Float[Array, "tiles width heads rank"], ctx: StepContext) -> jax.Array:
        return self._by_head(self._up_matrix(mixed), mixed, slice(self.config.content_dim, None), ctx)

    def _up_matrix(self, reader: jax.Array) -> Float[Array, "outputs rank"]:
        """A quantised one is tied to what it multiplies, or XLA would widen every layer's before the decoding loop."""
        return widen(tied_together(reader, *self.up.matrices)[1])

    def _by_head(
        self, matrix: jax.Array, latents: Float[Array, "tiles width heads rank"], rows: slice, ctx: StepContext
    ) -> Float[Array, "tiles width heads rows"]:
        """Each head's own latent through some of that head's rows of `up`."""

        def of_heads(outputs: jax.Array) -> jax.Array:
            return outputs.reshape(self.heads.local, -1, outputs.shape[-1])[:, rows]

        result = product("twhr,hor->twho", latents, of_heads(matrix))
        if lora := self.up.lora:
            update = jax.vmap(lambda b, x: dataclasses.replace(lora, b=b)(x, ctx.seqs), (0, 2), 2)
            result += update(of_heads(lora.b), latents)
        return result.astype(latents.dtype)
