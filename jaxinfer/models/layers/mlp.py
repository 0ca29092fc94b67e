"""The dense feed-forward layer."""

import dataclasses

import jax
from flax import struct

from jaxinfer.cache.options import StepOptions
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import Residual, RMSNorm
from jaxinfer.models.scope import WeightScope


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    size: int
    bias: bool = False
    activation: str = "silu"

    def specs(self, scope: WeightScope, role: str = "mlp") -> "MLP":
        units = self.size, scope.mesh.split("MLP units", self.size)
        return MLP(
            gate_up=Linear.from_hidden(scope, {f"{role}.gate": units, f"{role}.up": units}, bias=self.bias),
            down=Linear.to_hidden(scope, f"{role}.down", *units, bias=self.bias),
            activation=self.activation,
        )

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        return {}


@struct.dataclass
class MLP:
    gate_up: Linear
    down: Linear
    activation: str = struct.field(pytree_node=False)

    @or_fused(fusion.fp8_mlp)
    def __call__(self, x: Residual, norm: RMSNorm, ctx: StepContext) -> tuple[Residual, jax.Array, None]:
        x, units = ctx.norm_linear(x, norm, self.gate_up, self.activation)
        return x, ctx.linear(units, self.down), None
