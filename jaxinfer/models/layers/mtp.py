"""The multi-token prediction (MTP) head: one more layer, which shares the model's embedding and output matrix.

Slot i pairs the hidden state of position i, after the final norm, with token i + 1, and predicts token i + 2. What
comes out can stand in for the next hidden state, so one layer drafts any number of tokens.
"""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import DraftAttentionSpec
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.decoder_layer import Layer, LayerConfig
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.norm import NormConfig, Residual, RMSNorm
from jaxinfer.models.layers.stack import run_layers
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import Schemes
from jaxinfer.parallel.rules import Split


@dataclasses.dataclass(frozen=True)
class MTPConfig:
    attention: AttentionConfig
    feed_forward: MLPConfig | MoEConfig
    schemes: Schemes = ()

    def specs(self, scope: WeightScope, norm: NormConfig, residual: float) -> "MTPHead":
        scope, size = dataclasses.replace(scope, schemes=dict(self.schemes)), scope.hidden_size
        return MTPHead(
            embedding_norm=norm.specs(scope, "mtp.embedding_norm", size),
            hidden_norm=norm.specs(scope, "mtp.hidden_norm", size),
            join=Linear.to_hidden(scope, "mtp.join", 2 * size, scope.mesh.split("draft inputs", 2 * size)),
            layer=LayerConfig(self.attention, self.feed_forward, norm).specs(scope.layer(0)),
            final_norm=norm.specs(scope, "final_norm", size),
            residual=residual,
        )

    def cache_spec(self, options: StepOptions) -> DraftAttentionSpec:
        return DraftAttentionSpec(**vars(self.attention.cache_spec(options)))


@struct.dataclass
class MTPHead:
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    join: Linear  # from the embedding, followed by the hidden state
    layer: Layer
    final_norm: RMSNorm
    residual: float = struct.field(pytree_node=False)

    def __call__(
        self, hidden: Float[Array, "tiles width hidden"], next_embeddings: jax.Array, cache: Any, ctx: StepContext
    ) -> tuple[jax.Array, Any]:
        """`cache` is whatever the layer's mixer takes."""
        pair = jnp.concatenate([self.embedding_norm(next_embeddings), self.hidden_norm(hidden)], axis=-1)
        pair = jnp.where(ctx.positions[..., None] >= 0, pair, 0)  # padding stays finite
        joined = ctx.linear(cast(Split, self.join.inputs).own(pair, axis=-1), self.join)
        x, (cache,), _ = run_layers([self.layer], Residual.start(joined, self.residual), [cache], ctx)
        return ctx.norm(x, self.final_norm)[1], cache
