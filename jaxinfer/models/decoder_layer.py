"""A mixer and a feed-forward, each behind a norm and added to the residual stream."""

import jax
from flax import struct

from jaxinfer.cache.view import LayerCache, kernels_of
from jaxinfer.models.config import Mixer, MixerConfig
from jaxinfer.models.layers import NormConfig, Residual, RMSNorm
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

    def __repr__(self) -> str:
        return f"{type(self.mixer).__name__} + {type(self.feed_forward).__name__}"

    @jax.jit  # so that layers of one kind are traced and lowered once
    def __call__(
        self, x: Residual, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[Residual, LayerCache | None, jax.Array | None]:
        """Returns the residual stream, the cache and, if there are experts, their load."""
        kernels = kernels_of(cache)
        stream, projected = x.project(self.mixer_norm, self.mixer.input, kernels)
        mixed, cache = self.mixer(projected, positions, cache)
        x = Residual(stream, mixed, x.factor)
        if isinstance(self.feed_forward, MLP):
            stream, units = x.project(self.feed_forward_norm, self.feed_forward.gate_up, kernels, gated=True)
            return Residual(stream, self.feed_forward.down(units, kernels), x.factor), cache, None
        stream, normed = x.read(self.feed_forward_norm, kernels)
        fed, load = self.feed_forward(normed, positions >= 0, kernels)
        return Residual(stream, fed, x.factor), cache, load
