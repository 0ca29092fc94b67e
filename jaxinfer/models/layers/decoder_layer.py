"""A mixer and a feed-forward, each behind a norm and added to the residual stream."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
from flax import struct

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import GroupSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.mlp import MLP, MLPConfig
from jaxinfer.models.layers.moe import MoE, MoEConfig
from jaxinfer.models.layers.norm import Norm, NormConfig, Residual
from jaxinfer.models.scope import WeightScope


class Mixer(Protocol):
    """The weights of the part of a layer that looks at earlier tokens."""

    @property
    def input(self) -> Linear: ...

    @property
    def output(self) -> Linear: ...

    def __call__(self, projected: jax.Array, cache: Any, ctx: StepContext) -> tuple[jax.Array, Any]:
        """All that lies between those two, `[tiles, width, ...]`.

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
    mixer: MixerConfig
    feed_forward: MLPConfig | MoEConfig
    norm: NormConfig
    post_norms: bool = False  # whether each part's result is normalised too, before it is added
    pre_norms: bool = True  # whether each part's input is

    def specs(self, scope: WeightScope) -> "Layer":
        norm = functools.partial(self.norm.specs, scope, size=scope.hidden_size)
        post_norms = [norm("mixer_post_norm"), norm("feed_forward_post_norm")] if self.post_norms else []
        mixer, feed_forward = self.mixer.specs(scope, self.norm), self.feed_forward.specs(scope)
        first, second = (norm(role) if self.pre_norms else None for role in ("mixer_norm", "feed_forward_norm"))
        return Layer(first, mixer, second, feed_forward, *post_norms)


@struct.dataclass
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: MLP | MoE
    mixer_post_norm: Norm = None
    feed_forward_post_norm: Norm = None

    def __repr__(self) -> str:
        return f"{type(self.mixer).__name__} + {type(self.feed_forward).__name__}"

    def __call__(self, x: Residual, cache: Any, ctx: StepContext) -> tuple[Residual, Any, jax.Array | None]:
        """Returns the residual stream, the cache and, if there are experts, their load."""
        x, h = ctx.norm_linear(x, self.mixer_norm, self.mixer.input)
        h, cache = self.mixer(h, cache, ctx)
        x = x.add(ctx.linear(h, self.mixer.output), self.mixer_post_norm)
        x, h, load = self.feed_forward(x, self.feed_forward_norm, ctx)
        return x.add(h, self.feed_forward_post_norm), cache, load
