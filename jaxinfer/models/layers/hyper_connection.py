"""Hyper-connections: the residual is several streams side by side, `[..., streams * hidden]`.

A connection stands where a norm would. Its part of the layer reads a gated mean of the streams, and each stream takes
the result with a gain of its own.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import Norm, NormConfig, Residual
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights
from kernels_pallas.add_norm import rms_norm

if TYPE_CHECKING:
    from jaxinfer.models.layers.context import StepContext


@dataclasses.dataclass(frozen=True)
class HyperConnectionConfig:
    streams: int
    rank: int  # of the gates' projection
    norm: NormConfig

    def specs(self, scope: WeightScope, role: str, size: int, *, writes: bool = True) -> Any:
        """The model's last connection only reads."""
        outputs = {f"{role}.down": self.rank} | ({f"{role}.gains": self.streams} if writes else {})
        return HyperConnection(
            norm=self.stream_norm(scope, role),
            down=Linear(FusedWeights.of(scope.sections(outputs, self.streams * size))),
            up=Linear(scope.tensor(f"{role}.up", self.streams * size, self.rank)),
            rank=self.rank,
        )

    def stream_norm(self, scope: WeightScope, role: str) -> "StreamNorm":
        weight = self.norm.specs(scope, role, self.streams * scope.hidden_size).weight
        return StreamNorm(weight, self.streams, self.norm)


@struct.dataclass
class StreamNorm:
    """An RMS norm of each stream by itself."""

    weight: Float[Array, " streams*hidden"]
    streams: int = struct.field(pytree_node=False)
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "tiles width ..."]) -> Float[Array, "tiles width streams hidden"]:
        by_stream = x.reshape(*x.shape[:2], self.streams, -1)
        return rms_norm(by_stream, self.weight.reshape(self.streams, -1), self.config.eps, self.config.offset)


@struct.dataclass
class HyperConnection:
    norm: StreamNorm
    down: Linear  # to the gates' low rank, and then to the streams' gains
    up: Linear
    rank: int = struct.field(pytree_node=False)

    def __call__(self, x: Residual, ctx: "StepContext") -> tuple[Residual, Float[Array, "tiles width hidden"]]:
        normed = self.norm(stream := x.total())
        narrow = ctx.linear(normed.reshape(stream.shape), self.down, jnp.float32) / self.norm.streams
        narrow, gains = jnp.split(narrow, [self.rank], axis=-1)
        gates = jax.nn.sigmoid(ctx.linear(jax.nn.silu(narrow), self.up, jnp.float32)).reshape(normed.shape)
        mixed = (gates * normed).mean(axis=2).astype(ctx.dtype)
        return _Streams(stream, x.factor, gains=2 * jax.nn.sigmoid(gains)), mixed


@struct.dataclass
class _Streams(Residual):
    """The residual between a connection's reading and its part's result."""

    gains: Any = None  # [tiles, width, streams]

    def add(self, update: jax.Array, norm: Norm = None) -> Residual:
        spread = self.gains[..., None] * (norm(update) if norm else update)[:, :, None]
        return super().add(spread.reshape(self.stream.shape).astype(self.stream.dtype))
