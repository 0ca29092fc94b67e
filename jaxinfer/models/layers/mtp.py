"""The multi-token prediction (MTP) head: one more layer, which shares the model's embedding and output matrix.

Slot i pairs the hidden state of position i, after the final norm, with token i + 1, and predicts token i + 2. What
comes out can stand in for the next hidden state, so one layer drafts any number of tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import DraftAttentionSpec
from jaxinfer.models.config import ModelConfig, MTPConfig
from jaxinfer.models.layers.decoder_layer import Layer
from jaxinfer.models.layers.linear import OutputProjection, Residual, RMSNorm
from jaxinfer.models.weights import WeightScope


@struct.dataclass
class MTPHead:
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    join: OutputProjection  # from the embedding, followed by the hidden state
    layer: Layer
    final_norm: RMSNorm
    residual: float = struct.field(pytree_node=False)

    @staticmethod
    def specs(scope: WeightScope, head: MTPConfig, model: ModelConfig) -> "MTPHead":
        norm, size = model.norm, scope.hidden_size
        return MTPHead(
            embedding_norm=norm.specs(scope, "pre_fc_norm_embedding", size),
            hidden_norm=norm.specs(scope, "pre_fc_norm_hidden", size),
            join=OutputProjection.specs(scope, "fc", 2 * size, scope.mesh.split("draft inputs", 2 * size)),
            layer=Layer.specs(scope.child("layers.0"), head.attention, head.feed_forward, norm),
            final_norm=norm.specs(scope, "norm", size),
            residual=model.multipliers.residual,
        )

    def __call__(
        self,
        hidden: Float[Array, "tiles width hidden"],
        next_embeddings: Float[Array, "tiles width hidden"],
        positions: Int[Array, "tiles width"],
        cache: Any,
    ) -> tuple[jax.Array, Any]:
        """`cache` is whatever the layer's mixer takes."""
        pair = jnp.concatenate([self.embedding_norm(next_embeddings), self.hidden_norm(hidden)], axis=-1)
        pair = jnp.where(positions[..., None] >= 0, pair, 0)  # padding stays finite
        joined = self.join(self.join.inputs.own(pair, axis=-1), cache.kernels)
        x, cache, _ = self.layer(Residual.start(joined, self.residual), positions, cache)
        return x.read(self.final_norm, cache.kernels)[1], cache


def mtp_cache_spec(head: MTPConfig, options: StepOptions) -> DraftAttentionSpec:
    like = head.attention.cache_spec(options)
    return DraftAttentionSpec(like.heads, like.head_dim, options, like.dcp_size)
