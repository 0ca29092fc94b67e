"""RMS normalisation, and the residual stream that it reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.models.scope import WeightScope
from kernels_pallas.add_norm import rms_norm


@dataclasses.dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0.0  # Qwen3.5 scales by 1 + weight

    def specs(self, scope: WeightScope, role: str, size: int) -> "RMSNorm":
        return RMSNorm(scope.tensor(role, size, float32=True, random_mean=1 - self.offset), self)


@struct.dataclass
class RMSNorm:
    weight: Float[Array, " size"]
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight, self.config.eps, self.config.offset)


@struct.dataclass
class Residual:
    """The residual stream is `stream + factor * update`. The addition waits for the next norm, which does both."""

    stream: Float[Array, "tiles width hidden"]
    factor: float = struct.field(pytree_node=False)
    update: Any = None

    @staticmethod
    def start(x: jax.Array, factor: float) -> "Residual":
        return Residual(x, factor, jnp.zeros_like(x))

    def total(self) -> jax.Array:
        return self.stream + self.update * self.factor

    def add(self, update: jax.Array, norm: RMSNorm | None = None) -> "Residual":
        assert self.update is None, "A norm must read the stream between two additions."
        return Residual(self.stream, self.factor, norm(update) if norm else update)
