"""A mixer and a feed-forward, each behind a norm and added to the residual stream."""

import functools

import jax
from flax import struct

from jaxinfer.cache.view import LayerCache
from jaxinfer.models.config import Mixer, MixerConfig
from jaxinfer.models.layers import NormConfig, RMSNorm
from jaxinfer.models.mlp import MLP, MLPConfig
from jaxinfer.models.moe import MoE, MoEConfig
from jaxinfer.models.weights import Site


@struct.dataclass
class Layer:
    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: MLP | MoE

    @staticmethod
    def specs(site: Site, mixer: MixerConfig, feed_forward: MLPConfig | MoEConfig, norm: NormConfig) -> "Layer":
        return Layer(
            mixer_norm=norm.specs(site, "input_layernorm", site.hidden_size),
            mixer=mixer.specs(site, norm),
            feed_forward_norm=norm.specs(site, "post_attention_layernorm", site.hidden_size),
            feed_forward=feed_forward.specs(site),
        )

    @functools.partial(jax.jit, static_argnames="residual")  # so that layers of one kind are traced and lowered once
    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None, residual: float
    ) -> tuple[jax.Array, LayerCache | None, jax.Array | None]:
        """Returns the residual stream, the cache and, if there are experts, their load."""
        mixed, cache = self.mixer(self.mixer_norm(x), positions, cache)
        x += mixed * residual
        fed, load = self.feed_forward(self.feed_forward_norm(x), positions >= 0, cache.kernels if cache else None)
        return x + fed * residual, cache, load
