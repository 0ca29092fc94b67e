"""A mixer and a feed-forward, each behind a norm and added to the residual stream. A layer may lack one of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
from flax import struct

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import GroupSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.hyper_connection import HyperConnectionConfig
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.mlp import MLP, MLPConfig
from jaxinfer.models.layers.moe import MoE, MoEConfig
from jaxinfer.models.layers.norm import Norm, NormConfig, Residual
from jaxinfer.models.layers.per_layer import EmbeddingGate
from jaxinfer.models.scope import WeightScope


class Mixer(Protocol):
    """The weights of the part of a layer that looks at earlier tokens."""

    @property
    def input(self) -> Linear: ...

    @property
    def output(self) -> Linear: ...

    def __call__(self, projected: jax.Array, cache: Any, ctx: StepContext) -> tuple[jax.Array, Any]:
        """All that lies between the `input` and `output` projections, on `[tiles, width, ...]`.

        `cache` is a LayerCache, or None where each tile is a whole sequence. Then gradients work.
        """

    def commit(self, cache: LayerCache, ctx: StepContext) -> LayerCache:
        """Given the cache that a call on tentative tiles returned, and the tiles to keep, makes those stay."""


class MixerConfig(Protocol):
    def specs(self, scope: WeightScope, norm: NormConfig) -> Mixer:
        """Its weights, with a WeightSpec in the place of each array."""

    def cache_spec(self, options: StepOptions) -> GroupSpec:
        """What it keeps between steps."""

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        """How to choose the back end of each of its hot ops."""


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig | None
    feed_forward: MLPConfig | MoEConfig | None
    norm: NormConfig
    post_norms: bool = False  # whether each part's result is normalised too, before it is added
    pre_norms: bool = True  # whether each part's input is
    embedding_size: int = 0  # of the layer's own embedding of each token
    scaled: bool = False  # whether a stored factor multiplies the stream after the layer
    connection: HyperConnectionConfig | None = None  # in the place of the norms before its parts

    def specs(self, scope: WeightScope) -> "Layer":
        norm = functools.partial(self.norm.specs, scope, size=scope.hidden_size)
        post_norms = [norm("mixer_post_norm"), norm("feed_forward_post_norm")] if self.post_norms else []
        mixer = self.mixer.specs(scope, self.norm) if self.mixer else None
        feed_forward = self.feed_forward.specs(scope) if self.feed_forward else None
        before = functools.partial((self.connection or self.norm).specs, scope, size=scope.hidden_size)
        first = before("mixer_norm") if mixer and self.pre_norms else None
        second = before("feed_forward_norm") if feed_forward and self.pre_norms else None
        layer = Layer(first, mixer, second, feed_forward, *post_norms)
        return dataclasses.replace(
            layer,
            gate=EmbeddingGate.specs(scope, self.embedding_size, self.norm) if self.embedding_size else None,
            scale=scope.tensor("layer_scale", 1, random_mean=1.0) if self.scaled else None,
            kv_source=self.kv_source,
        )

    @property
    def kv_source(self) -> int | None:
        """The earlier layer whose cache it reads, if it keeps none itself."""
        return getattr(self.mixer, "kv_source", None)


@struct.dataclass
class Layer:
    mixer_norm: Norm
    mixer: Mixer | None
    feed_forward_norm: Norm
    feed_forward: MLP | MoE | None
    mixer_post_norm: Norm = None
    feed_forward_post_norm: Norm = None
    gate: EmbeddingGate | None = None
    scale: jax.Array | None = None
    kv_source: int | None = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        return " + ".join(type(part).__name__ for part in (self.mixer, self.feed_forward) if part)

    def __call__(self, x: Residual, cache: Any, ctx: StepContext) -> tuple[Residual, Any, jax.Array | None]:
        """Returns the residual stream, the cache and, if there are experts, their load."""
        updated = load = None
        if self.mixer:
            x, h = ctx.norm_linear(x, self.mixer_norm, self.mixer.input)
            h, updated = self.mixer(h, cache, ctx)
            x = x.add(ctx.post_norm(ctx.linear(h, self.mixer.output), self.mixer_post_norm))
        if self.feed_forward:
            x, h, load = self.feed_forward(x, self.feed_forward_norm, ctx)
            x = x.add(ctx.post_norm(h, self.feed_forward_post_norm))
        if self.gate:
            x = self.gate(x, ctx.layer_embedding, ctx)
        if self.scale is not None:
            x = Residual.start(x.total() * self.scale.astype(ctx.dtype), x.factor)
        return x, updated, load

    def commit(self, cache: LayerCache, ctx: StepContext) -> LayerCache:
        """Makes `ctx.tiles` stay, of the tentative ones for which a call returned this cache."""
        return self.mixer.commit(cache.cut_to(ctx.tiles), ctx) if self.mixer else cache

    def with_mixers(self, wrap: Callable[[Any], Any]) -> "Layer":
        """With `wrap(part)` in the place of each part that looks at earlier tokens."""
        return dataclasses.replace(self, mixer=self.mixer and wrap(self.mixer))
