"""A mixer and a feed-forward, each behind a norm and added to the residual stream."""

import jax
from flax import struct

from jaxinfer.cache.view import LayerCache, kernels_of
from jaxinfer.models.config import Mixer, MixerConfig
from jaxinfer.models.layers.linear import NormConfig, Residual, RMSNorm
from jaxinfer.models.layers.mlp import MLP, MLPConfig
from jaxinfer.models.layers.moe import MoE, MoEConfig
from jaxinfer.models.weights import WeightScope


@struct.dataclass
class Layer:
    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: MLP | MoE

    @staticmethod
    def specs(scope: WeightScope, mixer: MixerConfig, feed_forward: MLPConfig | MoEConfig, norm: NormConfig) -> "Layer":
        return Layer(
            mixer_norm=norm.specs(scope, "input_layernorm", scope.hidden_size),
            mixer=mixer.specs(scope, norm),
            feed_forward_norm=norm.specs(scope, "post_attention_layernorm", scope.hidden_size),
            feed_forward=feed_forward.specs(scope),
        )

    def __repr__(self) -> str:
        return f"{type(self.mixer).__name__} + {type(self.feed_forward).__name__}"

    @jax.jit  # so that layers of one kind are traced and lowered once
    def __call__(
        self, x: Residual, positions: jax.Array, cache: LayerCache | None, upcoming: jax.Array | None = None
    ) -> tuple[Residual, LayerCache | None, jax.Array | None]:
        """Returns the residual stream, the cache and, if there are experts, their load.

        A product's kernel may prefetch the weight of the next. `upcoming` is the first one after this layer.
        """
        kernels, mixer, feed_forward = kernels_of(cache), self.mixer, self.feed_forward
        stream, projected = x.project(self.mixer_norm, mixer.input, kernels, upcoming=mixer.output.weight)
        mixed, cache = mixer(projected, positions, cache)
        if isinstance(feed_forward, MoE):
            x = Residual(stream, mixer.output(mixed, kernels), x.factor)
            stream, normed = x.read(self.feed_forward_norm, kernels)
            fed, load = feed_forward(normed, positions >= 0, kernels)
            return Residual(stream, fed, x.factor), cache, load
        gate_up, down = feed_forward.gate_up, feed_forward.down
        x = Residual(stream, mixer.output(mixed, kernels, gate_up.first_weight), x.factor)
        stream, units = x.project(self.feed_forward_norm, gate_up, kernels, upcoming=down.weight, gated=True)
        return Residual(stream, down(units, kernels, upcoming), x.factor), cache, None
