"""A model's architecture, as a hashable value. It holds nothing of devices or kernels."""

import dataclasses
from typing import Any, Protocol

import jax

from jaxinfer.cache.specs import CacheOptions, GroupSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.models.layers import MLPConfig, NormConfig
from kernels_pallas.backend import Choice


class Mixer(Protocol):
    """The weights of the part of a layer that looks at earlier tokens."""

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """`x` is `[tiles, width, hidden]`. With no cache each tile is a whole sequence, and gradients work."""


class MixerConfig(Protocol):
    @property
    def kernel_op(self) -> str:
        """The name of its hot op."""

    def specs(self, layer: str, hidden_size: int, norm: NormConfig) -> Mixer:
        """Its weights, with a WeightSpec in the place of each array."""

    def cache_spec(self, options: CacheOptions) -> GroupSpec:
        """What it keeps between steps."""

    def select_kernel(self, request: str, device: Any, options: CacheOptions) -> Choice:
        """The back end of its hot op."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    max_model_len: int
    mixers: tuple[MixerConfig, ...] = dataclasses.field(repr=False)  # one per layer
    feed_forward: MLPConfig
    norm: NormConfig
    tied_head: bool
    stop_token_ids: tuple[int, ...] = ()
    # The sampling entries of generation_config.json, with each value as JSON text. None if there is no such file.
    generation_config: tuple[tuple[str, str], ...] | None = None
