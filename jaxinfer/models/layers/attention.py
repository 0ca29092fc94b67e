"""Attention with grouped queries, over all earlier tokens or over a sliding window."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import PagedAttentionSpec, SlidingAttentionSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import JointNorm, NormConfig
from jaxinfer.models.layers.rotary import Rotary
from jaxinfer.models.scope import WeightScope
from jaxinfer.parallel.dcp import merge_ranks
from jaxinfer.parallel.rules import HeadSplit, MeshShape, Split
from kernels_pallas import paged_attention
from kernels_pallas.add_norm import rms_norm
from kernels_pallas.paged_attention.inputs import Sections
from kernels_pallas.whole_attention import attention_weights, whole_attention, within

Lent = tuple[jax.Array, jax.Array] | None  # with no cache, the keys and values that a layer hands to later ones


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary  # the encoding of positions
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    joint_norm: bool = False  # whether that spans all the heads, and not each by itself
    gated: bool = False  # each head's query is followed by a gate on its output
    window: int | None = None  # the tokens that a query sees, its own included
    sinks: bool = False  # whether each head has a learned score that joins the softmax, and has no value
    value_norm: bool = False  # an RMS norm of each head, with no weight
    keys_as_values: bool = False  # whether the keys' projection gives the values too
    kv_source: int | None = None  # an earlier layer whose keys and values it reads, having none of its own
    is_kv_source: bool = False

    @property
    def op(self) -> str:
        return "sliding_attention" if self.window else "paged_attention"

    @property
    def sections(self) -> Sections:
        return "q" if self.kv_source is not None else "qk" if self.keys_as_values else "qkv"

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def query_dim(self) -> int:
        return self.head_dim * (2 if self.gated else 1)

    def specs(self, scope: WeightScope, norm: NormConfig) -> "Attention":
        cached = self._cached_heads(scope.mesh)
        heads, kv_heads = (scope.mesh.refine(split, "attention heads") for split in (cached.heads, cached.keys))
        sections = {"attention.query": (self.heads * self.query_dim, heads)}
        has_keys = self.kv_source is None
        roles = ["attention.key", *["attention.value"] * (not self.keys_as_values)] * has_keys
        sections |= dict.fromkeys(roles, (self.kv_heads * self.head_dim, kv_heads))

        def head_norm(role: str, split: Split) -> Any:
            if self.joint_norm:
                return JointNorm.over(split, self.head_dim, scope, role, norm)
            return norm.specs(scope, role, self.head_dim)

        return Attention(
            input=Linear.from_hidden(scope, sections, bias=self.qkv_bias),
            output=Linear.to_hidden(
                scope, "attention.output", self.heads * self.head_dim, heads, bias=self.output_bias
            ),
            query_norm=head_norm("attention.query_norm", heads) if self.qk_norm else None,
            key_norm=head_norm("attention.key_norm", kv_heads) if self.qk_norm and has_keys else None,
            sinks=scope.tensor("attention.sinks", self.heads, float32=True).split(0, cached.heads)
            if self.sinks
            else None,
            config=self,
            cached=cached,
            heads=heads.within(cached.heads),
            kv_heads=kv_heads.within(cached.keys),
        )

    def cache_spec(self, options: StepOptions) -> PagedAttentionSpec:
        heads = self._cached_heads(options.mesh)
        if self.window:
            return SlidingAttentionSpec(heads, self.head_dim, options, 1, self.window)
        return PagedAttentionSpec(heads, self.head_dim, options, options.mesh.dcp)

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        shapes: Any = {"dtype": options.dtype, "head_dim": self.head_dim, "fp8": options.has_fp8_pages}
        cached = self._cached_heads(options.mesh)
        own_heads = options.mesh.dcp == 1 and cached.uses_all_its_keys
        inputs = {"own_heads": own_heads, "rotary_dim": self.rotary_dim, "unusual": self._unusual_inputs(cached)}
        select_inputs = functools.partial(paged_attention.select_inputs, **shapes | inputs)
        shapes["page_size"] = self.cache_spec(options).page_tokens
        select = paged_attention.select_sliding if self.window else paged_attention.select
        return {"attention_inputs": select_inputs, self.op: functools.partial(select, **shapes)}

    def _unusual_inputs(self, cached: HeadSplit) -> str | None:
        """What it does to its heads that the kernel of `attention_inputs` does not."""
        if self.joint_norm and (cached.heads.axes or self.gated):
            return "a norm over heads that are gated, or lie on several devices"
        return None

    def _cached_heads(self, mesh: MeshShape) -> HeadSplit:
        return mesh.split_heads("attention heads" if self.window else "cached heads", self.heads, self.kv_heads)


@struct.dataclass
class Attention:
    input: Linear  # to the queries, keys and values
    output: Linear
    query_norm: Any  # an RMSNorm, a JointNorm or None
    key_norm: Any
    sinks: Float[Array, " heads"] | None
    config: AttentionConfig = struct.field(pytree_node=False)
    # A group of DCP ranks attends with the `cached` heads. Where they divide, each rank projects a share of them.
    cached: HeadSplit = struct.field(pytree_node=False)
    heads: Split = struct.field(pytree_node=False)
    kv_heads: Split = struct.field(pytree_node=False)

    def __call__(self, projected: jax.Array, cache: LayerCache | Lent, ctx: StepContext) -> tuple[jax.Array, Any]:
        """A layer with a `kv_source` takes what that layer returned as its cache."""
        options: Any = {"scale": self.config.scale, "window": self.config.window, "sinks": self.sinks}
        if not isinstance(cache, LayerCache):
            queries, keys, values = self.split_heads(projected, ctx.positions, cache)
            mixed = whole_attention(queries, keys, values, ctx.positions, packed=ctx.packed, **options)
            lent = (keys, values) if self.config.is_kv_source else None
            return self.join_heads(self.heads.own(mixed, axis=2), projected), lent
        spec = cast(PagedAttentionSpec, cache.spec)
        queries, pages = self._write_pages(projected, cache, ctx)  # before they are read, so that XLA does it in place
        options |= spec.place() | {"backend": ctx.backend(self.config.op)}
        mixed, lse = paged_attention.paged_attention(queries, pages, cache.table, ctx.positions, **options)
        mixed = merge_ranks(mixed, lse, spec.ranks, self.heads)
        return self.join_heads(mixed, projected), cache.updated(pages=pages)

    def commit(self, cache: LayerCache, ctx: StepContext) -> LayerCache:
        """The rejected tokens lie past the sequence's length, where nothing reads them."""
        return cache

    def probabilities(
        self, projected: jax.Array, lent: Lent, ctx: StepContext
    ) -> Float[Array, "batch queries heads keys"]:
        """The attention weights of all heads, for whole sequences with no cache."""
        queries, keys, _ = self.split_heads(projected, ctx.positions, lent)
        weigh = functools.partial(attention_weights, keys=keys, scale=self.config.scale, sinks=self.sinks)
        positions = within(self.config.window, ctx.positions)
        weights = jax.vmap(weigh, (1, 0, 1), 1)(queries, jnp.arange(keys.shape[1]), positions)
        return self.cached.heads.gather(weights.reshape(*queries.shape[:3], -1), axis=2)

    def split_heads(
        self, projected: jax.Array, positions: jax.Array, lent: Lent = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values of the `cached` heads."""
        if lent:
            return self._only_queries(projected, positions), *lent
        queries, _, keys, values = self._sections(projected)
        if self.config.value_norm:
            values = rms_norm(values, jnp.ones(()), self.key_norm.config.eps, 0.0)
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = self.config.rotary(queries, positions), self.config.rotary(keys, positions)
        keys, values = (self.cached.keys_in_use(self.kv_heads.gather(x, axis=2), axis=2) for x in (keys, values))
        return self.heads.gather(queries, axis=2), keys, values

    def join_heads(self, mixed: Float[Array, "tiles width heads dim"], projected: jax.Array) -> jax.Array:
        if self.config.gated:
            mixed = mixed * jax.nn.sigmoid(self._sections(projected)[1].astype(jnp.float32))
        return mixed.reshape(*mixed.shape[:2], -1)

    def _sections(self, projected: Float[Array, "tiles width outputs"]) -> tuple[jax.Array, ...]:
        """This device's own queries, gates, keys and values, by head."""
        config, tokens = self.config, projected.shape[:2]
        queries, keys_values = jnp.split(projected, [self.heads.local * config.query_dim], axis=-1)
        queries, gate = jnp.split(queries.reshape(*tokens, -1, config.query_dim), [config.head_dim], axis=-1)
        by_head = keys_values.reshape(*tokens, keys_values.shape[-1] // config.head_dim, config.head_dim)
        return queries, gate, *([by_head] * 2 if config.keys_as_values else jnp.split(by_head, 2, axis=-2))

    def _only_queries(self, projected: jax.Array, positions: jax.Array) -> jax.Array:
        queries = self._sections(projected)[0]
        return self.heads.gather(self.config.rotary(self.query_norm(queries), positions), axis=2)

    @or_fused(fusion.attention_inputs)
    def _write_pages(self, projected: jax.Array, cache: LayerCache, ctx: StepContext) -> tuple[jax.Array, jax.Array]:
        """Returns the queries, and the pages with the new keys and values."""
        if self.config.kv_source is not None:
            return self._only_queries(projected, ctx.positions), cache.pool["pages"]
        queries, keys, values = self.split_heads(projected, ctx.positions)
        pages, place = cache.pool["pages"], cast(PagedAttentionSpec, cache.spec).place()
        return queries, paged_attention.write_pages(pages, keys, values, cache.table, ctx.positions, **place)
