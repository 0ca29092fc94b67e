"""The dense feed-forward layer."""

import dataclasses

import jax
from flax import struct

from jaxinfer.cache.options import StepOptions
from jaxinfer.core.kernel_report import KernelReport, KernelSelectors
from jaxinfer.models.layers.linear import InputProjection, OutputProjection
from jaxinfer.models.weights import FusedWeights, WeightScope


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    size: int
    bias: bool = False
    name: str = "mlp"
    fused: bool = False  # whether gate and up are stored as one tensor, under Granite's names

    def specs(self, layer: WeightScope) -> "MLP":
        scope, units = layer.child(self.name), layer.mesh.split("MLP units", self.size)
        if self.fused:
            halves = scope.tensor("input_linear.weight", 2 * self.size, scope.hidden_size).cut(0, [self.size] * 2)
            gate_up = InputProjection(FusedWeights.of([half.split(0, units) for half in halves]))
            return MLP(gate_up, OutputProjection.specs(scope, "output_linear", self.size, units))
        sections = dict.fromkeys(["gate_proj", "up_proj"], (self.size, units))
        return MLP(
            gate_up=InputProjection.specs(scope, sections, bias=self.bias),
            down=OutputProjection.specs(scope, "down_proj", self.size, units, bias=self.bias),
        )

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        return {}


@struct.dataclass
class MLP:
    gate_up: InputProjection
    down: OutputProjection

    def __call__(self, x: jax.Array, kernels: KernelReport | None) -> jax.Array:
        return self.down(self.gate_up.gated(x, kernels), kernels)
