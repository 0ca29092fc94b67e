"""The dense feed-forward layer."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct

from jaxinfer.cache.options import StepOptions
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.context import ACTIVATIONS, StepContext
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import Norm, Residual
from jaxinfer.models.scope import WeightScope


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    size: int
    bias: bool = False
    activation: str = "silu"
    gated: bool = True  # if not, the activation applies to the up projection itself

    def specs(self, scope: WeightScope, role: str = "mlp") -> "MLP":
        units = self.size, scope.mesh.split("MLP units", self.size)
        roles = [f"{role}.gate"] * self.gated + [f"{role}.up"]
        return MLP(
            gate_up=Linear.from_hidden(scope, dict.fromkeys(roles, units), bias=self.bias),
            down=Linear.to_hidden(scope, f"{role}.down", *units, bias=self.bias),
            activation=self.activation,
            gated=self.gated,
        )

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        return {}


@struct.dataclass
class MLP:
    gate_up: Linear
    down: Linear
    activation: str = struct.field(pytree_node=False)
    gated: bool = struct.field(pytree_node=False, default=True)

    @or_fused(fusion.fp8_mlp)
    def __call__(self, x: Residual, norm: Norm, ctx: StepContext) -> tuple[Residual, jax.Array, None]:
        x, units = ctx.norm_linear(x, norm, self.gate_up, self.activation if self.gated else None)
        if not self.gated:
            units = ACTIVATIONS[self.activation](units.astype(jnp.float32))
        return x, ctx.linear(units, self.down), None

    def of_normed(self, x: jax.Array, ctx: StepContext) -> jax.Array:
        if self.gated:
            return ctx.linear(ctx.gated_linear(x, self.gate_up, self.activation), self.down)
        return ctx.linear(ACTIVATIONS[self.activation](ctx.linear(x, self.gate_up).astype(jnp.float32)), self.down)
