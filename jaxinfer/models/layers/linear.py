"""The small layers that every family shares. On a mesh each sees its own device's part of the weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.core.kernel_report import KernelReport, backend_of
from jaxinfer.models.weights import FusedWeights, WeightScope
from jaxinfer.parallel.rules import Split
from kernels_pallas.add_norm import add_norm, rms_norm
from kernels_pallas.numerics import gather_rows, swiglu
from kernels_pallas.projection import AddNorm, add_norm_linear, linear, takes_norm


@struct.dataclass
class InputProjection:
    """From the hidden state, which every device has, to this device's part of each section."""

    weight: FusedWeights  # [outputs, hidden], as checkpoints store it
    bias: FusedWeights | None = None

    @staticmethod
    def specs(scope: WeightScope, outputs: dict[str, tuple[int, Split]], *, bias: bool = False) -> "InputProjection":
        def sections(kind: str, *shape: int) -> FusedWeights:
            parts = [
                scope.tensor(f"{name}.{kind}", size, *shape).split(0, split) for name, (size, split) in outputs.items()
            ]
            return FusedWeights.of(parts)

        return InputProjection(sections("weight", scope.hidden_size), sections("bias") if bias else None)

    def __call__(self, x: jax.Array, kernels: KernelReport | None) -> jax.Array:
        dtype = x.dtype if self.bias is None else jnp.float32
        result = self.weight.map(functools.partial(linear, x, dtype=dtype, backend=backend_of(kernels, "projection")))
        return (result if self.bias is None else result + self.bias.joined()).astype(x.dtype)

    @property
    def first_weight(self) -> jax.Array:
        return self.weight.arrays[0]

    @property
    def is_one_product(self) -> bool:
        """Only then can its kernel take in what comes before or after it."""
        return self.bias is None and len(self.weight.arrays) == 1

    def gated(self, x: jax.Array, kernels: KernelReport | None) -> jax.Array:
        """silu(the first section) * the second."""
        if not self.is_one_product:
            return swiglu(self(x, kernels))
        return linear(x, self.first_weight, dtype=x.dtype, gated=True, backend=backend_of(kernels, "projection"))


@struct.dataclass
class OutputProjection:
    """From each device's part of the inputs back to the whole hidden state."""

    weight: Float[Array, "hidden inputs"]
    bias: Float[Array, " hidden"] | None
    inputs: Split = struct.field(pytree_node=False)

    @staticmethod
    def specs(scope: WeightScope, name: str, size: int, split: Split, *, bias: bool = False) -> "OutputProjection":
        weight = scope.tensor(f"{name}.weight", scope.hidden_size, size).split(1, split)
        return OutputProjection(weight, scope.tensor(f"{name}.bias", scope.hidden_size) if bias else None, split)

    def __call__(self, x: jax.Array, kernels: KernelReport | None, upcoming: jax.Array | None = None) -> jax.Array:
        dtype = self.weight.dtype if self.bias is None and not self.inputs.axes else jnp.float32
        backend = backend_of(kernels, "projection")
        result = self.inputs.sum(linear(x, self.weight, dtype=dtype, upcoming=upcoming, backend=backend))
        return (result if self.bias is None else result + self.bias).astype(self.weight.dtype)


@dataclasses.dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0.0  # Qwen3.5 scales by 1 + weight

    def specs(self, scope: WeightScope, name: str, size: int) -> "RMSNorm":
        return RMSNorm(scope.tensor(f"{name}.weight", size, float32=True, random_mean=1 - self.offset), self)


@struct.dataclass
class RMSNorm:
    weight: Float[Array, " size"]
    config: NormConfig = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight, self.config.eps, self.config.offset)


@struct.dataclass
class Residual:
    """The residual stream is `stream + factor * update`. The addition waits for the next norm, to share its kernel."""

    stream: Float[Array, "tiles width hidden"]
    update: Float[Array, "tiles width hidden"]
    factor: float = struct.field(pytree_node=False)

    @staticmethod
    def start(x: jax.Array, factor: float) -> "Residual":
        return Residual(x, jnp.zeros_like(x), factor)

    def read(self, norm: RMSNorm, kernels: KernelReport | None) -> tuple[jax.Array, jax.Array]:
        """The stream, and its norm."""
        settings: Any = dataclasses.asdict(norm.config) | {"backend": backend_of(kernels, "add_norm")}
        return add_norm(self.stream, self.update, norm.weight, factor=self.factor, **settings)

    def project(
        self,
        norm: RMSNorm,
        projection: InputProjection,
        kernels: KernelReport | None,
        *,
        upcoming: jax.Array,
        gated: bool = False,
    ) -> tuple[jax.Array, jax.Array]:
        """The stream, and the projection of its norm. For a few tokens, one kernel does both."""
        weight, backend = projection.first_weight, backend_of(kernels, "projection")
        has_kernels = "plain" not in (backend, backend_of(kernels, "add_norm"))
        if has_kernels and projection.is_one_product and takes_norm(self.stream, weight, gated):
            first = AddNorm(self.update, norm.weight, self.factor, norm.config.eps, norm.config.offset)
            return add_norm_linear(self.stream, first, weight, gated=gated, upcoming=upcoming, backend=backend)
        stream, normed = self.read(norm, kernels)
        return stream, projection.gated(normed, kernels) if gated else projection(normed, kernels)


def embed(table: Float[Array, "vocab hidden"], tokens: Int[Array, "..."], vocab: Split) -> Float[Array, "... hidden"]:
    """An id outside the vocabulary gives zeros."""
    rows = tokens - vocab.index() * vocab.local
    return vocab.sum(jnp.where(((rows >= 0) & (rows < vocab.local))[..., None], gather_rows(table, rows), 0))
