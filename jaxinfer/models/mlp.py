"""The dense feed-forward layer."""

import dataclasses

import jax
from flax import struct

from jaxinfer.kernels import KernelReport, KernelSelectors
from jaxinfer.models.layers import InputProjection, OutputProjection
from jaxinfer.models.weights import Site
from jaxinfer.options import StepOptions


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    size: int
    bias: bool = False
    name: str = "mlp"

    def specs(self, layer: Site) -> "MLP":
        site, units = layer.child(self.name), layer.mesh.split("MLP units", self.size)
        sections = dict.fromkeys(["gate_proj", "up_proj"], (self.size, units))
        return MLP(
            gate_up=InputProjection.specs(site, sections, bias=self.bias),
            down=OutputProjection.specs(site, "down_proj", self.size, units, bias=self.bias),
        )

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        return {}


@struct.dataclass
class MLP:
    gate_up: InputProjection
    down: OutputProjection

    def __call__(self, x: jax.Array, real: jax.Array, kernels: KernelReport | None) -> tuple[jax.Array, None]:
        return self.down(self.gate_up.gated(x, kernels), kernels), None
