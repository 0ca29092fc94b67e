"""Every matrix of a model is a Linear, so this is the one place that knows how a weight is stored and multiplied."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights
from jaxinfer.parallel.rules import Split
from kernels_pallas.backend import Backend
from kernels_pallas.grouped_matmul import grouped_matmul
from kernels_pallas.numerics import gather_rows
from kernels_pallas.projection import linear


@struct.dataclass
class Linear:
    """x @ weight.T + bias. Layers call it through their StepContext, which chooses the back end."""

    weight: jax.Array | FusedWeights  # [outputs, inputs], as checkpoints store it, or [experts, outputs, inputs]
    bias: jax.Array | FusedWeights | None = None
    inputs: Split | None = struct.field(pytree_node=False, default=None)  # if they are split, the devices' results add

    @staticmethod
    def from_hidden(
        scope: WeightScope, outputs: dict[str, tuple[int, Split]], *, bias: bool = False, **options: Any
    ) -> "Linear":
        """From the hidden state, which every device has, to this device's part of each of the outputs, by role."""

        def fused(*shape: int, **more: Any) -> FusedWeights:
            parts = scope.sections({role: size for role, (size, _) in outputs.items()}, *shape, **options, **more)
            return FusedWeights.of([part.split(0, by) for part, (_, by) in zip(parts, outputs.values(), strict=True)])

        return Linear(fused(scope.hidden_size), fused(bias=True) if bias else None)

    @staticmethod
    def to_hidden(scope: WeightScope, role: str, size: int, split: Split, *, bias: bool = False) -> "Linear":
        """From each device's part of the inputs back to the whole hidden state."""
        weight = scope.tensor(role, scope.hidden_size, size).split(1, split)
        return Linear(weight, scope.tensor(role, scope.hidden_size, bias=True) if bias else None, split)

    @property
    def matrices(self) -> list[jax.Array]:
        """Their outputs lie side by side."""
        return jax.tree.leaves(self.weight)

    @property
    def is_one_product(self) -> bool:
        """Only then can its kernel take in what comes before or after it."""
        return self.bias is None and len(self.matrices) == 1

    def __call__(self, x: jax.Array, dtype: DTypeLike, backend: Backend, **options: Any) -> jax.Array:
        is_final = self.bias is None and not (self.inputs and self.inputs.axes)
        multiply = functools.partial(linear, x, dtype=dtype if is_final else jnp.float32, backend=backend, **options)
        result = jnp.concatenate(list(map(multiply, self.matrices)), axis=-1)
        if self.inputs:
            result = self.inputs.sum(result)
        return (result if self.bias is None else result + jnp.concatenate(jax.tree.leaves(self.bias))).astype(dtype)

    def by_expert(self, rows: jax.Array, counts: Int[Array, " experts"], most: int, backend: Backend) -> jax.Array:
        """The first `counts[0]` rows go through the first expert, and so on. No count is above `most`."""
        products = [grouped_matmul(rows, each, counts, largest_group=most, backend=backend) for each in self.matrices]
        return jnp.concatenate(products, axis=-1)


def embed(table: Float[Array, "vocab hidden"], tokens: Int[Array, "..."], vocab: Split) -> Float[Array, "... hidden"]:
    """An id outside the vocabulary gives zeros."""
    rows = tokens - vocab.index() * vocab.local
    return vocab.sum(jnp.where(((rows >= 0) & (rows < vocab.local))[..., None], gather_rows(table, rows), 0))
