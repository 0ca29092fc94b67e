"""A model's architecture, as a hashable value. It holds nothing of devices or kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import GroupSpec
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.decoder_layer import LayerConfig, MixerConfig
from jaxinfer.models.layers.hyper_connection import HyperConnectionConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.mtp import MTPConfig
from jaxinfer.models.layers.ngram_embedding import NgramConfig
from jaxinfer.models.layers.norm import NormConfig
from jaxinfer.models.origin import Origin
from jaxinfer.models.weights import Schemes
from kernels_pallas.quantized.weight import Scheme

NO_HEAD_ON_STREAMS = "An MTP head is not implemented for a model with hyper-connections. Use drafter='ngram'."


@dataclasses.dataclass(frozen=True)
class Multipliers:
    """Constant factors, such as Granite's."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    logit_cap: float | None = None  # the bound that a tanh then gives them

    def of_logits(self, logits: jax.Array) -> jax.Array:
        logits *= self.logits
        return jnp.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    max_model_len: int
    mixers: tuple[MixerConfig | None, ...] = dataclasses.field(repr=False)  # one per layer
    feed_forwards: tuple[MLPConfig | MoEConfig | None, ...] = dataclasses.field(repr=False)
    norm: NormConfig
    tied_head: bool
    multipliers: Multipliers = dataclasses.field(default_factory=Multipliers)
    post_norms: bool = False
    pre_norms: bool = True
    learned_positions: bool = False  # whether a table with a row for each position adds to the embeddings
    layer_embedding_size: int = 0
    scaled_layers: bool = False
    stop_token_ids: tuple[int, ...] = ()
    # The sampling entries of generation_config.json, as JSON text. Here so that `jit` tells apart checkpoints that
    # differ in nothing else, since all origins compare equal.
    generation_config: tuple[tuple[str, str], ...] | None = None
    mtp: MTPConfig | None = dataclasses.field(default=None, repr=False)
    schemes: Schemes = dataclasses.field(default=(), repr=False)  # but for the MTP head's
    connection: HyperConnectionConfig | None = None  # in the place of each norm that reads the residual
    ngrams: tuple[tuple[int, NgramConfig], ...] = dataclasses.field(default=(), repr=False)  # by layer
    # Last, so that it is compared only once all else is equal.
    origin: Origin = dataclasses.field(default_factory=Origin, repr=False)

    def layer(self, index: int) -> LayerConfig:
        shape = self.post_norms, self.pre_norms, self.layer_embedding_size, self.scaled_layers
        return LayerConfig(self.mixers[index], self.feed_forwards[index], self.norm, *shape, self.connection)

    def cache_specs(self, options: StepOptions) -> list[GroupSpec | None]:
        """One for each layer."""
        specs: list[Any] = [mixer.cache_spec(options) if mixer else None for mixer in self.mixers]
        for layer, ngrams in self.ngrams:
            specs[layer] = ngrams.cache_spec(specs[layer], self.hidden_size)
        return specs

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (self.connection.streams if self.connection else 1)

    @property
    def borrowing_layers(self) -> tuple[int, ...]:
        """The layers that read an earlier layer's keys and values."""
        return tuple(index for index in range(len(self.mixers)) if self.layer(index).kv_source is not None)

    @property
    def last_feed_forward(self) -> MLPConfig | MoEConfig:
        """That of the last layer that has one or, in a model with none, an MLP of the usual size."""
        return next(filter(None, reversed(self.feed_forwards)), MLPConfig(4 * self.hidden_size))

    def with_mtp(self, mlp_size: int | None = None) -> "ModelConfig":
        """With an MTP head shaped like the model's last layers, or with a dense MLP of `mlp_size` in it."""
        if self.connection:
            raise ValueError(NO_HEAD_ON_STREAMS)
        if not self.attentions:
            raise ValueError("An MTP head takes its shape from the model's full attention, and this model has none.")
        feed_forward = self.last_feed_forward
        if mlp_size is not None:
            feed_forward = MLPConfig(mlp_size, bias=isinstance(feed_forward, MLPConfig) and feed_forward.bias)
        attention = dataclasses.replace(
            self.attentions[-1], window=None, sinks=False, kv_source=None, is_kv_source=False
        )
        return dataclasses.replace(self, mtp=MTPConfig(attention, feed_forward))

    def with_schemes(self, schemes: Schemes, of_mtp: Schemes = ()) -> "ModelConfig":
        return dataclasses.replace(
            self, schemes=schemes, mtp=self.mtp and dataclasses.replace(self.mtp, schemes=of_mtp)
        )

    @property
    def all_schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self.schemes + (self.mtp.schemes if self.mtp else ())}

    @property
    def quantization(self) -> str:
        """Such as "int4 + int8". Empty for a wide model."""
        return " + ".join(sorted({scheme.kind for scheme in self.all_schemes}))

    @property
    def attentions(self) -> list[AttentionConfig]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AttentionConfig)]

    @property
    def mixtures(self) -> list[MoEConfig]:
        return [layer for layer in self.feed_forwards if isinstance(layer, MoEConfig)]
