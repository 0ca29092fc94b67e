"""Gemma 4's per-layer embeddings: each layer gates a narrow embedding of the token, and adds it at its end."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.models.layers.context import ACTIVATIONS, StepContext
from jaxinfer.models.layers.linear import Linear, embed
from jaxinfer.models.layers.norm import NormConfig, Residual, RMSNorm
from jaxinfer.models.scope import WeightScope
from jaxinfer.parallel.rules import Split


@struct.dataclass
class LayerEmbeddings:
    """The model's part: it gives those of all layers at once."""

    table: Float[Array, "vocab layers*size"]
    projection: Linear  # of the ordinary embedding, to the same shape
    norm: RMSNorm
    vocab: Split = struct.field(pytree_node=False)

    @staticmethod
    def specs(scope: WeightScope, layers: int, size: int, vocab: Split, norm: NormConfig) -> "LayerEmbeddings":
        return LayerEmbeddings(
            table=scope.tensor("per_layer.embedding", vocab.count, layers * size).split(0, vocab),
            projection=Linear(scope.tensor("per_layer.projection", layers * size, scope.hidden_size)),
            norm=norm.specs(scope, "per_layer.norm", size),
            vocab=vocab,
        )

    def __call__(
        self, tokens: Int[Array, "tiles width"], embeddings: Float[Array, "tiles width hidden"], ctx: StepContext
    ) -> Float[Array, "layers tiles width size"]:
        shape = *tokens.shape, -1, len(self.norm.weight)
        own = embed(self.table, tokens, self.vocab).reshape(shape).astype(ctx.dtype) * shape[-1] ** 0.5
        projected = ctx.linear(embeddings, self.projection).reshape(shape) * embeddings.shape[-1] ** -0.5
        return jnp.moveaxis((own + self.norm(projected)) * 0.5**0.5, 2, 0)


@struct.dataclass
class EmbeddingGate:
    """A layer's part."""

    gate: Linear
    output: Linear
    norm: RMSNorm

    @staticmethod
    def specs(scope: WeightScope, size: int, norm: NormConfig) -> "EmbeddingGate":
        hidden = scope.hidden_size
        return EmbeddingGate(
            gate=Linear(scope.tensor("per_layer.gate", size, hidden)),
            output=Linear(scope.tensor("per_layer.output", hidden, size)),
            norm=norm.specs(scope, "per_layer.post_norm", hidden),
        )

    def __call__(self, x: Residual, embedding: jax.Array, ctx: StepContext) -> Residual:
        x, gate = ctx.norm_linear(x, None, self.gate)
        return x.add(ctx.linear(ACTIVATIONS["gelu_tanh"](gate.astype(jnp.float32)) * embedding, self.output), self.norm)
