"""Full attention with grouped queries."""

import dataclasses
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.specs import CacheOptions, PagedAttentionSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.models.layers import Linear, NormConfig, RMSNorm
from jaxinfer.models.rotary import Rotary
from kernels_pallas import paged_attention
from kernels_pallas.backend import Choice
from kernels_pallas.numerics import product

QUERY_BLOCK = 256  # queries whose scores exist at once when there is no cache


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    kernel_op: ClassVar[str] = "paged_attention"
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # each head's query is followed by a gate on its output

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim * (2 if self.gated else 1)

    def specs(self, layer: str, hidden_size: int, norm: NormConfig) -> "Attention":
        name, kv_size = f"{layer}.self_attn", self.kv_heads * self.head_dim
        sizes = {f"{name}.q_proj": self.query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        return Attention(
            qkv=Linear.specs(sizes, hidden_size, bias=self.qkv_bias),
            output=Linear.specs({f"{name}.o_proj": hidden_size}, self.heads * self.head_dim, bias=self.output_bias),
            query_norm=norm.specs(f"{name}.q_norm", self.head_dim) if self.qk_norm else None,
            key_norm=norm.specs(f"{name}.k_norm", self.head_dim) if self.qk_norm else None,
            config=self,
        )

    def cache_spec(self, options: CacheOptions) -> PagedAttentionSpec:
        return PagedAttentionSpec(self.kv_heads, self.head_dim, options)

    def select_kernel(self, request: str, device: Any, options: CacheOptions) -> Choice:
        return paged_attention.select(
            request, device, dtype=options.dtype, head_dim=self.head_dim, page_size=options.page_size
        )


@struct.dataclass
class Attention:
    qkv: Linear
    output: Linear
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    config: AttentionConfig = struct.field(pytree_node=False)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        config, tokens = self.config, positions.shape
        queries, keys_values = jnp.split(self.qkv(x), [config.query_size], axis=-1)
        queries, gate = jnp.split(queries.reshape(*tokens, config.heads, -1), [config.head_dim], axis=-1)
        keys, values = jnp.split(keys_values.reshape(*tokens, -1, config.head_dim), 2, axis=-2)
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = config.rotary(queries, positions), config.rotary(keys, positions)

        if cache is None:
            mixed = _attend_whole(queries, keys, values)
        else:
            mixed, cache = _attend_paged(queries, keys, values, positions, cache)
        if config.gated:
            mixed = mixed * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.output(mixed.reshape(*tokens, -1)), cache


def _attend_paged(
    queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, cache: LayerCache
) -> tuple[jax.Array, LayerCache]:
    split = cast(PagedAttentionSpec, cache.spec).options.split
    backend = cache.kernels[AttentionConfig.kernel_op].backend
    # Writing before reading lets XLA update the pool in place.
    pages = paged_attention.write_pages(cache.pool["pages"], keys, values, cache.table, positions, split=split)
    mixed, _ = paged_attention.paged_attention(queries, pages, cache.table, positions, split=split, backend=backend)
    return mixed, cache.updated(pages=pages)


def _attend_whole(
    queries: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
) -> Float[Array, "batch length heads dim"]:
    batch, length, kv_heads, dim = keys.shape

    @jax.checkpoint  # or the gradient would keep every score
    def attend(query_at: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, position = query_at
        scores = product("bhgd,bthd->bhgt", query.reshape(batch, kv_heads, -1, dim), keys) * dim**-0.5
        weights = jax.nn.softmax(jnp.where(jnp.arange(length) <= position, scores, -jnp.inf))
        return product("bhgt,bthd->bhgd", weights.astype(values.dtype), values).reshape(query.shape)

    mixed = lax.map(attend, (queries.swapaxes(0, 1), jnp.arange(length)), batch_size=min(QUERY_BLOCK, length))
    return mixed.swapaxes(0, 1).astype(queries.dtype)
