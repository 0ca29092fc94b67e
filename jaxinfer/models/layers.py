"""The small layers that every family shares. On a mesh each sees its own device's part of the weights."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.models.weights import Sections, Site
from jaxinfer.parallel.rules import Split
from kernels_pallas.numerics import gather_rows, project


@struct.dataclass
class InputProjection:
    """From the hidden state, which every device has, to this device's part of each section."""

    weight: Sections  # [outputs, hidden], as checkpoints store it
    bias: Sections | None = None

    @staticmethod
    def specs(site: Site, outputs: dict[str, tuple[int, Split]], *, bias: bool = False) -> "InputProjection":
        def sections(kind: str, *shape: int) -> Sections:
            parts = [
                site.tensor(f"{name}.{kind}", size, *shape).split(0, split) for name, (size, split) in outputs.items()
            ]
            return Sections.of(parts)

        return InputProjection(sections("weight", site.hidden_size), sections("bias") if bias else None)

    def __call__(self, x: jax.Array) -> jax.Array:
        result = self.weight.map(lambda weight: project(x, weight))
        return (result if self.bias is None else result + self.bias.joined()).astype(x.dtype)


@struct.dataclass
class OutputProjection:
    """From each device's part of the inputs back to the whole hidden state."""

    weight: Float[Array, "hidden inputs"]
    bias: Float[Array, " hidden"] | None
    inputs: Split = struct.field(pytree_node=False)

    @staticmethod
    def specs(site: Site, name: str, size: int, split: Split, *, bias: bool = False) -> "OutputProjection":
        weight = site.tensor(f"{name}.weight", site.hidden_size, size).split(1, split)
        return OutputProjection(weight, site.tensor(f"{name}.bias", site.hidden_size) if bias else None, split)

    def __call__(self, x: jax.Array) -> jax.Array:
        result = self.inputs.sum(project(x, self.weight))
        return (result if self.bias is None else result + self.bias).astype(self.weight.dtype)


@dataclasses.dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0.0  # Qwen3.5 scales by 1 + weight

    def specs(self, site: Site, name: str, size: int) -> "RMSNorm":
        return RMSNorm(site.tensor(f"{name}.weight", size, float32=True, random_mean=1 - self.offset), self)


@struct.dataclass
class RMSNorm:
    weight: Float[Array, " size"]
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.config.eps)
        return (wide * (self.config.offset + self.weight.astype(jnp.float32))).astype(x.dtype)


def embed(table: Float[Array, "vocab hidden"], tokens: Int[Array, "..."], vocab: Split) -> Float[Array, "... hidden"]:
    """An id outside the vocabulary gives zeros."""
    rows = tokens - vocab.index() * vocab.local
    return vocab.sum(jnp.where(((rows >= 0) & (rows < vocab.local))[..., None], gather_rows(table, rows), 0))


def swiglu(gate_and_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
    return jax.nn.silu(gate) * up
