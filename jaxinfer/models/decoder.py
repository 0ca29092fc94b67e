"""The model pytree, and the one decoder that runs it with or without a cache."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.cache.view import LayerCache
from jaxinfer.models.config import Mixer, ModelConfig
from jaxinfer.models.layers import MLP, RMSNorm, project
from jaxinfer.models.weights import count_parameters, tensor

MaybeCache = TypeVar("MaybeCache", LayerCache, None)


@struct.dataclass
class Layer:
    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: MLP


@struct.dataclass
class Model:
    """A pytree whose leaves are the weights. Get one from `load` or `random_model`."""

    embedding: Float[Array, "vocab hidden"]
    layers: tuple[Layer, ...]  # unrolled: stacked under a loop, they are copied out on every step
    final_norm: RMSNorm
    head: Float[Array, "vocab hidden"] | None  # None when tied to the embedding
    config: ModelConfig = struct.field(pytree_node=False)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def num_parameters(self) -> int:
        return count_parameters(self)

    def __repr__(self) -> str:
        return f"Model({self.config.family}, {len(self.layers)} layers, hidden size {self.config.hidden_size})"


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from ji.load or ji.random_model, not be a {type(model).__name__}.")


def model_specs(config: ModelConfig, prefix: str = "model") -> Model:
    """The model with a WeightSpec in the place of each array."""
    hidden, norm = config.hidden_size, config.norm

    def layer(index: int) -> Layer:
        name = f"{prefix}.layers.{index}"
        return Layer(
            mixer_norm=norm.specs(f"{name}.input_layernorm", hidden),
            mixer=config.mixers[index].specs(name, hidden, norm),
            feed_forward_norm=norm.specs(f"{name}.post_attention_layernorm", hidden),
            feed_forward=config.feed_forward.specs(name, hidden),
        )

    return Model(
        embedding=tensor(f"{prefix}.embed_tokens.weight", config.vocab_size, hidden),
        layers=tuple(map(layer, range(len(config.mixers)))),
        final_norm=norm.specs(f"{prefix}.norm", hidden),
        head=None if config.tied_head else tensor("lm_head.weight", config.vocab_size, hidden),
        config=config,
    )


def run_decoder(
    model: Model, tokens: Int[Array, "tiles width"], positions: Int[Array, "tiles width"], caches: Sequence[MaybeCache]
) -> tuple[Float[Array, "tiles width hidden"], list[MaybeCache]]:
    """Returns the hidden states after the final norm, and each layer's updated cache."""
    x = jnp.where(positions[..., None] >= 0, model.embedding.at[tokens].get(mode="clip"), 0)  # padding stays finite
    updated = []
    for layer, cache in zip(model.layers, caches, strict=True):
        x, cache = _run_layer(layer, x, positions, cache)
        updated.append(cache)
    return model.final_norm(x), updated


@jax.jit  # so that layers of one kind are traced and lowered once
def _run_layer(
    layer: Layer, x: jax.Array, positions: jax.Array, cache: LayerCache | None
) -> tuple[jax.Array, LayerCache | None]:
    mixed, cache = layer.mixer(layer.mixer_norm(x), positions, cache)
    x += mixed
    return x + layer.feed_forward(layer.feed_forward_norm(x)), cache


def compute_logits(model: Model, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
    return project(hidden, model.embedding if model.head is None else model.head)
