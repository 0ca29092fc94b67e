"""The norms, and the residual stream that they read."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.models.scope import WeightScope
from jaxinfer.parallel.rules import Split
from kernels_pallas.add_norm import rms_norm


@dataclasses.dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0.0  # Qwen3.5 scales by 1 + weight

    def specs(self, scope: WeightScope, role: str, size: int) -> Any:
        return RMSNorm(scope.tensor(role, size, float32=True, random_mean=1 - self.offset), self)


@struct.dataclass
class RMSNorm:
    weight: Float[Array, " size"]
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight, self.config.eps, self.config.offset)


@dataclasses.dataclass(frozen=True)
class LayerNormConfig(NormConfig):
    def specs(self, scope: WeightScope, role: str, size: int) -> "LayerNorm":
        return LayerNorm(
            super().specs(scope, role, size).weight, scope.tensor(role, size, bias=True, float32=True), self
        )


@struct.dataclass
class LayerNorm:
    weight: Float[Array, " size"]
    bias: Float[Array, " size"]
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = rms_norm(wide - wide.mean(axis=-1, keepdims=True), self.weight, self.config.eps, self.config.offset)
        return (normed + self.bias).astype(x.dtype)


@struct.dataclass
class JointNorm:
    """One RMS norm over all the heads of a projection, which may lie on several devices."""

    weight: Float[Array, " heads*dim"]
    config: NormConfig = struct.field(pytree_node=False)
    heads: Split = struct.field(pytree_node=False)

    @staticmethod
    def over(heads: Split, head_dim: int, scope: WeightScope, role: str, config: NormConfig) -> "JointNorm":
        return JointNorm(config.specs(scope, role, heads.count * head_dim).weight.split(0, heads), config, heads)

    def __call__(self, x: Float[Array, "... heads dim"]) -> jax.Array:
        wide = x.astype(jnp.float32)
        mean_square = self.heads.sum(jnp.mean(wide * wide, axis=(-2, -1), keepdims=True)) / self.heads.ways
        scale = self.config.offset + self.weight.reshape(x.shape[-2:])
        return (wide * jax.lax.rsqrt(mean_square + self.config.eps) * scale).astype(x.dtype)


Norm = RMSNorm | LayerNorm | None  # before a part of a layer. With None, the part reads the stream as it is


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

    def add(self, update: jax.Array, norm: Norm = None) -> "Residual":
        assert self.update is None, "A norm must read the stream between two additions."
        return Residual(self.stream, self.factor, norm(update) if norm else update)
