"""Gemma 4's experts, which run beside a dense MLP. Each of the two has its own norms, and so has the router."""

import dataclasses
import functools

import jax
from flax import struct
from jaxtyping import Array, Float

from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.mlp import MLP, MLPConfig
from jaxinfer.models.layers.moe import MoE, MoEConfig
from jaxinfer.models.layers.norm import Norm, NormConfig, Residual, RMSNorm
from jaxinfer.models.scope import WeightScope


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelMoEConfig(MoEConfig):
    dense: MLPConfig
    norm: NormConfig

    def specs(self, scope: WeightScope) -> "ParallelMoE":
        norm = functools.partial(self.norm.specs, scope, size=scope.hidden_size)
        return ParallelMoE(
            **vars(super().specs(scope)),
            dense=self.dense.specs(scope),
            dense_post_norm=norm("mlp.post_norm"),
            router_norm=norm("router.norm"),
            expert_scales=scope.tensor("experts.scales", self.num_experts, float32=True, random_mean=1.0),
            experts_norm=norm("experts.norm"),
            experts_post_norm=norm("experts.post_norm"),
        )


@struct.dataclass
class ParallelMoE(MoE):
    dense: MLP
    dense_post_norm: RMSNorm
    router_norm: RMSNorm
    expert_scales: Float[Array, " experts"]
    experts_norm: RMSNorm
    experts_post_norm: RMSNorm

    def __call__(self, x: Residual, norm: Norm, ctx: StepContext) -> tuple[Residual, jax.Array, jax.Array]:
        x, dense, _ = self.dense(x, norm, ctx)
        mixed, load = self.mix(x.stream, ctx)
        return x, self.dense_post_norm(dense) + self.experts_post_norm(mixed), load

    def inputs(self, x: Residual, norm: Norm, ctx: StepContext) -> tuple[Residual, jax.Array]:
        return ctx.norm(x, None)  # the layer's norm is the dense MLP's

    def route(self, tokens: Float[Array, "tokens hidden"], ctx: StepContext) -> tuple[jax.Array, jax.Array]:
        weights, ids = super().route(self.router_norm(tokens) * tokens.shape[1] ** -0.5, ctx)
        return weights * self.expert_scales[ids], ids

    def _run_experts(
        self, tokens: jax.Array, weights: jax.Array, ids: jax.Array, real: jax.Array, ctx: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        return super()._run_experts(self.experts_norm(tokens), weights, ids, real, ctx)
