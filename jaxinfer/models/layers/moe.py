"""The mixture-of-experts feed-forward layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.cache.options import StepOptions
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.context import ACTIVATIONS, StepContext, gated
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.mlp import MLP, MLPConfig
from jaxinfer.models.layers.norm import Norm, Residual
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights
from jaxinfer.parallel.experts import NO_EXPERT, capacity_for, combine, dispatch, experts_per_rank
from jaxinfer.parallel.rules import Split
from kernels_pallas import grouped_matmul, routing


@dataclasses.dataclass(frozen=True)
class SoftmaxRouter:
    renormalise: bool = True  # the chosen experts' weights, to a sum of 1

    def __call__(self, logits: Float[Array, "tokens experts"], top_k: int) -> tuple[jax.Array, jax.Array]:
        """The weights and the ids of each token's experts."""
        best, ids = lax.top_k(logits, top_k)
        return jnp.exp(best - jax.nn.logsumexp(best if self.renormalise else logits, axis=1, keepdims=True)), ids


@dataclasses.dataclass(frozen=True)
class SigmoidRouter:
    """DeepSeek's. A stored correction, which evens out the load, bears on the choice and not on the weights."""

    groups: int
    top_groups: int  # a token's experts lie in the groups whose best two score highest
    renormalise: bool
    scale: float

    def __call__(
        self, logits: Float[Array, "tokens experts"], top_k: int, correction: Float[Array, " experts"]
    ) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(logits)
        ranked = (scores + correction).reshape(len(scores), self.groups, -1)
        if self.top_groups < self.groups:
            _, best = lax.top_k(lax.top_k(ranked, 2)[0].sum(axis=-1), self.top_groups)
            is_open = (best[:, None] == jnp.arange(self.groups)[:, None]).any(axis=-1, keepdims=True)
            ranked = jnp.where(is_open, ranked, -jnp.inf)
        _, ids = lax.top_k(ranked.reshape(scores.shape), top_k)
        weights = jnp.take_along_axis(scores, ids, axis=1)
        if self.renormalise:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return weights * self.scale, ids


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's. Each unit's gate is followed by its up projection, so a run of a matrix's rows holds whole units."""

    alpha: float
    limit: float

    def __call__(self, pairs: Float[Array, "*rows 2*units"]) -> Float[Array, "*rows units"]:
        gate, up = jnp.unstack(pairs.astype(jnp.float32).reshape(*pairs.shape[:-1], -1, 2), axis=-1)
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int
    size: int  # of one expert
    router: Callable[..., tuple[jax.Array, jax.Array]] = SoftmaxRouter()
    shared_size: int = 0  # of an expert that every token takes
    shared_gate: bool = False  # whether that has a gate of its own
    activation: str | ClampedSwiGLU = "silu"
    bias: bool = False  # in the router and the experts
    gated: bool = True  # if not, the activation applies to the up projection itself
    latent_size: int = 0  # if the routed experts work on a narrower projection of the hidden state
    dense_bias: bool = False  # in the shared expert and in those projections

    def specs(self, scope: WeightScope) -> "MoE":
        count, hidden, width = self.num_experts, scope.hidden_size, self.latent_size or scope.hidden_size
        experts_per_rank(count, scope.mesh.ep)
        experts, units = scope.mesh.split("experts", count), scope.mesh.split("expert units", self.size)
        sizes = dict.fromkeys(["experts.gate"] * self.gated + ["experts.up"], self.size)
        sizes = {"experts.gate_up": 2 * self.size} if isinstance(self.activation, ClampedSwiGLU) else sizes

        def gate_up(*shape: int, bias: bool = False) -> FusedWeights:
            parts = scope.sections(sizes, *shape, experts=count, bias=bias)
            return FusedWeights.of([part.split(0, experts).split(1, units) for part in parts], axis=1)

        def latent(role: str, outputs: int, inputs: int) -> Linear | None:
            if not self.latent_size:
                return None
            bias = scope.tensor(role, outputs, bias=True) if self.dense_bias else None
            return Linear(scope.tensor(role, outputs, inputs), bias)

        biases: list[Any] = [None] * 3
        if self.bias:
            of_down = scope.tensor("experts.down", width, experts=count, bias=True).split(0, experts)
            biases = [scope.tensor("router", count, bias=True), gate_up(bias=True), of_down]
        down = scope.tensor("experts.down", width, self.size, experts=count)
        shared = MLPConfig(self.shared_size, self.dense_bias, str(self.activation), self.gated)
        is_corrected = isinstance(self.router, SigmoidRouter)
        return MoE(
            router=Linear(scope.tensor("router", count, hidden), biases[0]),
            to_latent=latent("experts.to_latent", width, hidden),
            gate_up=Linear(gate_up(width), biases[1]),
            down=Linear(down.split(0, experts).split(2, units), biases[2], inputs=units),
            from_latent=latent("experts.from_latent", hidden, width),
            shared=shared.specs(scope, "shared") if shared.size else None,
            shared_gate=Linear(scope.tensor("shared_gate", 1, hidden)) if self.shared_gate else None,
            correction=scope.tensor("router.correction", count, float32=True) if is_corrected else None,
            config=self,
            experts=experts,
            units=units,
        )

    def activate(self, projected: Float[Array, "*rows outputs"]) -> Float[Array, "*rows units"]:
        if not isinstance(activation := self.activation, str):
            return activation(projected)
        return gated(projected, activation) if self.gated else ACTIVATIONS[activation](projected.astype(jnp.float32))

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        size = options.mesh.split("expert units", self.size).local
        shapes: Any = {"dtype": options.dtype, "inputs": self.latent_size or options.hidden_size, "outputs": size}
        choice: Any = {"experts": self.num_experts, "top_k": self.top_k, "unusual": self._unusual_routing}
        return {
            "routing": functools.partial(routing.select, **choice),
            "grouped_matmul": functools.partial(grouped_matmul.select, **shapes),
        }

    @property
    def _unusual_routing(self) -> str | None:
        """What its router does that the kernel of `routing` does not."""
        router: Any = self.router
        if type(router) is SigmoidRouter:
            return "a choice within groups of experts" if router.top_groups < router.groups else None
        return None if type(router) is SoftmaxRouter else "a family's own router"


@struct.dataclass
class MoE:
    router: Linear
    to_latent: Linear | None
    gate_up: Linear  # [experts, units, hidden]
    down: Linear  # [experts, hidden, units]
    from_latent: Linear | None
    shared: MLP | None
    shared_gate: Linear | None
    correction: Float[Array, " experts"] | None  # of a SigmoidRouter
    config: MoEConfig = struct.field(pytree_node=False)
    experts: Split = struct.field(pytree_node=False)
    units: Split = struct.field(pytree_node=False)

    @or_fused(fusion.norm_and_router)
    def __call__(self, x: Residual, norm: Norm, ctx: StepContext) -> tuple[Residual, jax.Array, jax.Array]:
        x, inputs = self.inputs(x, norm, ctx)
        return x, *self.mix(inputs, ctx)

    def inputs(self, x: Residual, norm: Norm, ctx: StepContext) -> tuple[Residual, jax.Array]:
        """The stream, and what `route` and `mix` take."""
        return ctx.norm(x, norm)

    def mix(self, x: Float[Array, "tiles width hidden"], ctx: StepContext) -> tuple[jax.Array, Int[Array, " experts"]]:
        """Also returns the number of real tokens that went to each expert."""
        return self.mix_chosen(x, *self.route(self._own_share(x), ctx), ctx)

    @or_fused(fusion.experts_with_shared)
    def mix_chosen(
        self, x: Float[Array, "tiles width hidden"], weights: jax.Array, ids: jax.Array, ctx: StepContext
    ) -> tuple[jax.Array, Int[Array, " experts"]]:
        """`weights` and `ids` are those of this rank's share of the tokens."""
        real, tokens = ctx.positions >= 0, self._own_share(ctx.linear(x, self.to_latent) if self.to_latent else x)
        mixed, load = self._run_experts(tokens, weights, ids, self._own_share(real[..., None]), ctx)
        mixed = self.experts.gather(self.units.sum(mixed.astype(jnp.float32)), axis=0)[: real.size]
        mixed = mixed.reshape(*real.shape, -1)
        if self.from_latent:
            mixed = ctx.linear(mixed, self.from_latent, jnp.float32)

        if self.shared:
            mixed += self.shared_weight(x, ctx) * self.shared.of_normed(x, ctx)
        return mixed.astype(x.dtype), self.experts.gather(load, axis=0)

    def shared_weight(self, x: Float[Array, "tiles width hidden"], ctx: StepContext) -> Any:
        return jax.nn.sigmoid(ctx.linear(x, self.shared_gate, jnp.float32)) if self.shared_gate else 1

    def route(self, tokens: Float[Array, "tokens hidden"], ctx: StepContext) -> tuple[jax.Array, jax.Array]:
        """The weights and the ids of each token's experts."""
        return self.choose(ctx.linear(tokens, self.router, jnp.float32), ctx)

    @or_fused(fusion.choose_experts)
    def choose(self, logits: Float[Array, "tokens experts"], ctx: StepContext) -> tuple[jax.Array, jax.Array]:
        return self.config.router(logits, self.config.top_k, *jax.tree.leaves(self.correction))

    def _own_share(self, x: Float[Array, "tiles width size"]) -> Float[Array, "capacity size"]:
        rows, ways = x.reshape(-1, x.shape[2]), self.experts.ways
        return self.experts.own(jnp.pad(rows, ((0, capacity_for(len(rows), ways) * ways - len(rows)), (0, 0))), axis=0)

    @or_fused(fusion.few_experts)
    @or_fused(fusion.all_experts)
    def _run_experts(
        self, tokens: jax.Array, weights: jax.Array, ids: jax.Array, real: jax.Array, ctx: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        work = dispatch(
            tokens,
            jnp.where(real, ids, NO_EXPERT),
            num_experts=self.config.num_experts,
            max_dispatch_tokens_per_rank=len(tokens),
            axis_name=self.experts.axes[0] if self.experts.axes else None,
        )
        # A token chooses an expert at most once.
        groups = work.tokens_per_expert, len(tokens) * self.experts.ways, ctx.backend
        units = self.config.activate(self.gate_up.by_expert(work.tokens, *groups))
        return combine(self.down.by_expert(units, *groups), weights, work), work.tokens_per_expert
