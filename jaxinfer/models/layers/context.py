"""What every layer knows of the step that it is a part of. Layers reach their kernels through it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxinfer.cache.tiles import Tiles
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.hyper_connection import HyperConnection
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import Norm, Residual, RMSNorm
from jaxinfer.models.layers.prefetch import upcoming
from kernels_pallas.add_norm import add_norm
from kernels_pallas.backend import Backend
from kernels_pallas.numerics import GATES

ACTIVATIONS = {**GATES, "relu2": lambda x: jnp.square(jax.nn.relu(x))}


@struct.dataclass
class StepContext:
    dtype: jnp.dtype = struct.field(pytree_node=False)  # of the activations
    kernels: KernelReport | None = struct.field(pytree_node=False, default=None)  # None: plain JAX, with gradients
    positions: Any = None  # [tiles, width]; -1 marks padding
    tiles: Any = None  # the Tiles, where there is a cache
    hooks: Any = None  # the user's, which may change the output of each of the model's layers
    is_real: Any = None  # [tiles, width], where rows with no cache were padded. Only the hooks are told
    remat: bool = struct.field(pytree_node=False, default=False)  # whether a gradient runs each layer again
    # Whether a row with no cache holds several sequences. Each then starts where its position is 0.
    packed: bool = struct.field(pytree_node=False, default=False)
    layer_embedding: Any = None  # [tiles, width, size], in a model that has one for each layer
    tokens: Any = None  # [tiles, width], in a model with n-gram embeddings
    read_order: tuple[Any, ...] = ()  # this layer's weights in the order of their use; see `prefetch`

    def over(self, tiles: Tiles) -> "StepContext":
        return dataclasses.replace(self, positions=tiles.positions, tiles=tiles)

    def at(self, positions: Int[Array, "batch length"]) -> "StepContext":
        """For whole sequences, with no cache."""
        return dataclasses.replace(self, positions=positions)

    @property
    def seqs(self) -> Int[Array, " tiles"] | None:
        return None if self.tiles is None else self.tiles.seq

    def backend(self, op: str) -> Backend:
        return self.kernels[op].backend if self.kernels and op in self.kernels else "plain"

    def linear(self, x: jax.Array, linear: Linear, dtype: DTypeLike | None = None) -> jax.Array:
        return linear(x, dtype or self.dtype, self.backend, self.seqs, upcoming=upcoming(self, linear))

    @or_fused(fusion.gated_linear)
    def gated_linear(self, x: jax.Array, linear: Linear, activation: str) -> jax.Array:
        return gated(linear(x, self.dtype, self.backend, self.seqs), activation)

    def norm(self, x: Residual, norm: Norm | HyperConnection) -> tuple[Residual, jax.Array]:
        """The stream, and its norm."""
        if isinstance(norm, HyperConnection):
            return norm(x, self)
        if not isinstance(norm, RMSNorm):
            return Residual(stream := x.total(), x.factor), norm(stream) if norm else stream
        options: Any = dataclasses.asdict(norm.config) | {"factor": x.factor, "backend": self.backend("add_norm")}
        stream, normed = add_norm(x.stream, x.update, norm.weight, **options)
        return Residual(stream, x.factor), normed

    @or_fused(fusion.post_norm)
    def post_norm(self, update: jax.Array, norm: Norm) -> jax.Array:
        """The norm of a mixer's or a feed-forward's result, in a model that normalises those."""
        return norm(update) if norm else update

    @or_fused(fusion.norm_linear)
    def norm_linear(
        self, x: Residual, norm: Norm, linear: Linear, activation: str | None = None
    ) -> tuple[Residual, jax.Array]:
        """The stream, and the projection of its norm, which is gated if there is an activation."""
        x, normed = self.norm(x, norm)
        if activation:
            return x, self.gated_linear(normed, linear, activation)
        return x, linear(normed, self.dtype, self.backend, self.seqs)


def gated(gate_and_up: jax.Array, activation: str) -> jax.Array:
    """activation(the first half) * the second half, in f32."""
    gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up
