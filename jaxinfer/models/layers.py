"""The small layers that every family shares."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.models.weights import joined, tensor
from kernels_pallas.numerics import exact_precision


def project(x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "... outputs"]:
    """x @ weight.T, in f32."""
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    count = len(rows)
    if count == 1 and weight.dtype != jnp.float32 and jax.default_backend() == "cpu":
        rows = jnp.pad(rows, ((0, 1), (0, 0)))  # for a single row, XLA would widen the whole weight to f32
    result = jnp.einsum(
        "ri,oi->ro", rows, weight, precision=exact_precision(weight.dtype), preferred_element_type=jnp.float32
    )
    return result[:count].reshape(*x.shape[:-1], len(weight))


@struct.dataclass
class Linear:
    weight: Float[Array, "outputs inputs"]  # as checkpoints store it
    bias: Float[Array, " outputs"] | None

    @staticmethod
    def specs(outputs: dict[str, int], inputs: int, *, bias: bool = False) -> "Linear":
        """Several named projections of one input become one product."""
        return Linear(
            joined({f"{name}.weight": (size, inputs) for name, size in outputs.items()}),
            joined({f"{name}.bias": (size,) for name, size in outputs.items()}) if bias else None,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        result = project(x, self.weight)
        return (result if self.bias is None else result + self.bias).astype(self.weight.dtype)


@dataclasses.dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0.0  # Qwen3.5 scales by 1 + weight

    def specs(self, name: str, size: int) -> "RMSNorm":
        return RMSNorm(tensor(f"{name}.weight", size, float32=True, random_mean=1 - self.offset), self)


@struct.dataclass
class RMSNorm:
    weight: Float[Array, " size"]
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.config.eps)
        return (wide * (self.config.offset + self.weight.astype(jnp.float32))).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    size: int
    bias: bool = False

    def specs(self, layer: str, hidden_size: int) -> "MLP":
        inner = {f"{layer}.mlp.gate_proj": self.size, f"{layer}.mlp.up_proj": self.size}
        return MLP(
            gate_up=Linear.specs(inner, hidden_size, bias=self.bias),
            down=Linear.specs({f"{layer}.mlp.down_proj": hidden_size}, self.size, bias=self.bias),
        )


@struct.dataclass
class MLP:
    gate_up: Linear
    down: Linear

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(x).astype(jnp.float32), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up)
