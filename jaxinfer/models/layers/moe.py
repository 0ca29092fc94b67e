"""The mixture-of-experts feed-forward layer."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.cache.options import StepOptions
from jaxinfer.core.kernel_report import KernelReport, KernelSelectors, backend_of
from jaxinfer.models.layers.mlp import MLP, MLPConfig
from jaxinfer.models.weights import FusedWeights, WeightScope, stacked
from jaxinfer.parallel.experts import NO_EXPERT, capacity_for, combine, dispatch, experts_per_rank
from jaxinfer.parallel.rules import Split
from kernels_pallas import grouped_matmul
from kernels_pallas.backend import Backend
from kernels_pallas.numerics import project, swiglu
from kernels_pallas.projection import linear, linear_by_expert

# The router, the fused gate and up projections, and the down projection.
_NAMES = ("gate.weight", "experts.gate_up_proj", "experts.down_proj")
_GRANITE_NAMES = ("router.layer.weight", "input_linear.weight", "output_linear.weight")


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int
    size: int  # of one expert
    renormalise: bool = True  # the chosen experts' weights, to a sum of 1
    shared_size: int = 0  # of an expert that every token takes, behind a gate of its own
    beside: MLPConfig | None = None  # or else one with no gate, which is a part of the layer in its own right
    name: str = "mlp"

    def specs(self, layer: WeightScope) -> "MoE":
        scope, hidden = layer.child(self.name), layer.hidden_size
        experts_per_rank(self.num_experts, scope.mesh.ep)
        experts, units = scope.mesh.split("experts", self.num_experts), scope.mesh.split("expert units", self.size)
        router, gate, up, down = self._stored_tensors(scope)
        shared = self.beside.specs(layer) if self.beside else None
        if self.shared_size:
            shared = MLPConfig(self.shared_size, name="shared_expert").specs(scope)
        return MoE(
            router=router,
            gate_up=FusedWeights.of([part.split(0, experts).split(1, units) for part in (gate, up)], axis=1),
            down=down.split(0, experts).split(2, units),
            shared=shared,
            shared_gate=scope.tensor("shared_expert_gate.weight", 1, hidden) if self.shared_size else None,
            config=self,
            experts=experts,
            units=units,
        )

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        size = options.mesh.split("expert units", self.size).local
        shapes: Any = {"dtype": options.dtype, "inputs": options.hidden_size, "outputs": size}
        return {"grouped_matmul": functools.partial(grouped_matmul.select, **shapes)}

    def _stored_tensors(self, scope: WeightScope) -> list[Any]:
        """Experts are stored fused or one by one, and a checkpoint may mix the two."""
        count, size, hidden = self.num_experts, self.size, scope.hidden_size
        router, gate_up, down = _GRANITE_NAMES if scope.has(_GRANITE_NAMES[0]) else _NAMES
        if scope.has("router.weight"):
            router = "router.weight"
        if not (scope.has("experts.0.gate_proj.weight") or scope.has("experts.0.down_proj.weight")):
            halves = scope.tensor(gate_up, count, 2 * size, hidden).cut(1, [size, size])
            return [scope.tensor(router, count, hidden), *halves, scope.tensor(down, count, hidden, size)]
        shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
        return [scope.tensor(router, count, hidden)] + [
            stacked([f"{scope.name}.experts.{expert}.{part}_proj.weight" for expert in range(count)], *shape)
            for part, shape in shapes.items()
        ]


@struct.dataclass
class MoE:
    router: Float[Array, "experts hidden"]
    gate_up: FusedWeights  # [experts, units, hidden]
    down: Float[Array, "experts hidden units"]
    shared: MLP | None
    shared_gate: Float[Array, "1 hidden"] | None
    config: MoEConfig = struct.field(pytree_node=False)
    experts: Split = struct.field(pytree_node=False)
    units: Split = struct.field(pytree_node=False)

    def __call__(
        self, x: Float[Array, "tiles width hidden"], real: Bool[Array, "tiles width"], kernels: KernelReport | None
    ) -> tuple[Float[Array, "tiles width hidden"], Int[Array, " experts"]]:
        capacity = capacity_for(real.size, self.experts.ways)

        def own_share(rows: jax.Array) -> jax.Array:
            rows = rows.reshape(real.size, -1)
            return self.experts.own(jnp.pad(rows, ((0, capacity * self.experts.ways - real.size), (0, 0))), axis=0)

        tokens = own_share(x)
        weights, ids = self._route(tokens, kernels)
        ids = jnp.where(own_share(real), ids, NO_EXPERT)
        few = not self.experts.axes and ids.size <= max(self.config.top_k, self.config.num_experts // 2)
        if few and len(self.gate_up.arrays) == 1 and backend_of(kernels, "projection") != "plain":
            mixed, load = self._choice_by_choice(tokens, weights, ids, backend_of(kernels, "projection"))
        else:
            mixed, load = self._grouped_by_expert(tokens, weights, ids, backend_of(kernels, "grouped_matmul"))
        mixed = self.experts.gather(self.units.sum(mixed.astype(jnp.float32)), axis=0)[: real.size].reshape(x.shape)

        if self.shared is not None:
            gate = 1 if self.shared_gate is None else jax.nn.sigmoid(project(x, self.shared_gate))
            mixed += gate * self.shared(x, kernels)
        return mixed.astype(x.dtype), self.experts.gather(load, axis=0)

    def _route(self, tokens: jax.Array, kernels: KernelReport | None) -> tuple[jax.Array, jax.Array]:
        logits = linear(tokens, self.router, backend=backend_of(kernels, "projection"))
        best, ids = lax.top_k(logits, self.config.top_k)
        total = jax.nn.logsumexp(best if self.config.renormalise else logits, axis=1, keepdims=True)
        return jnp.exp(best - total), ids

    def _grouped_by_expert(
        self, tokens: jax.Array, weights: jax.Array, ids: jax.Array, backend: Backend
    ) -> tuple[jax.Array, jax.Array]:
        work = dispatch(
            tokens,
            ids,
            num_experts=self.config.num_experts,
            max_dispatch_tokens_per_rank=len(tokens),
            axis_name=self.experts.axes[0] if self.experts.axes else None,
        )
        multiply = functools.partial(
            grouped_matmul.grouped_matmul,
            group_sizes=work.tokens_per_expert,
            largest_group=len(tokens) * self.experts.ways,  # a token chooses an expert once
            backend=backend,
        )
        outputs = multiply(swiglu(self.gate_up.map(lambda weight: multiply(work.tokens, weight))), self.down)
        return combine(outputs, weights, work), work.tokens_per_expert

    def _choice_by_choice(
        self, tokens: jax.Array, weights: jax.Array, ids: jax.Array, backend: Backend
    ) -> tuple[jax.Array, jax.Array]:
        """A few tokens seldom share an expert, and sorting them would cost more than their products."""
        multiply = functools.partial(linear_by_expert, experts=jnp.maximum(ids, 0), backend=backend)
        outputs = multiply(multiply(tokens[:, None], self.gate_up.arrays[0], gated=True), self.down)
        mixed = jnp.where(ids[..., None] == NO_EXPERT, 0, weights[..., None] * outputs).sum(axis=1)
        return mixed, (ids.reshape(-1, 1) == jnp.arange(self.config.num_experts)).sum(axis=0, dtype=jnp.int32)
