"""Every matrix of a model is a Linear, so this is the one place that knows how a weight is stored and multiplied."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.models.layers.low_rank import LowRank
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights, weights_of
from jaxinfer.parallel.rules import Split
from kernels_pallas.backend import Backend
from kernels_pallas.grouped_matmul import grouped_matmul
from kernels_pallas.numerics import gather_rows, product
from kernels_pallas.projection import linear, linear_by_expert
from kernels_pallas.quantized.plain import tied_together
from kernels_pallas.quantized.weight import OUTPUTS, Weight, along, is_quantized, widen

Backends = Callable[[str], Backend]  # by op


@struct.dataclass
class Linear:
    """x @ weight.T + bias. Layers call it through their StepContext, which chooses the back end."""

    weight: Weight | FusedWeights  # [outputs, inputs], as checkpoints store it, or [experts, outputs, inputs]
    bias: jax.Array | FusedWeights | None = None
    inputs: Split | None = struct.field(pytree_node=False, default=None)  # if they are split, the devices' results add
    lora: LowRank | None = None  # only within a program; see `adapter_layout`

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
    def matrices(self) -> list[Weight]:
        """Their outputs lie side by side."""
        return weights_of(self.weight)

    @property
    def biases(self) -> jax.Array | None:
        """Those of all the matrices."""
        return None if self.bias is None else jnp.concatenate(jax.tree.leaves(self.bias), axis=-1)

    @property
    def is_product(self) -> bool:
        """Whether it is one product and perhaps a bias. Only then can its kernel take in what comes before it."""
        return self.lora is None and not any(map(_is_reordered, self.matrices))

    @property
    def is_bare(self) -> bool:
        """Whether it has no bias either. Only then can its kernel take in what comes after it."""
        return self.is_product and self.bias is None

    @property
    def has_split_inputs(self) -> bool:
        """Whether each device has only a part of the inputs, so that their results have to be added."""
        return bool(self.inputs and self.inputs.axes)

    @property
    def op(self) -> str:
        """The one whose back end multiplies by it."""
        return "quantized_matmul" if any(map(is_quantized, self.matrices)) else "projection"

    def __call__(
        self, x: jax.Array, dtype: DTypeLike, backends: Backends, seqs: Any = None, **options: Any
    ) -> jax.Array:
        """`seqs` has the sequence of each of the tiles in `x`, for where sequences have different adapters."""
        options |= {"backend": backends(self.op), "fp8_products": backends("fp8_products")}
        if self.is_product and not self.has_split_inputs:
            return linear(x, self.matrices, self.biases, dtype=dtype, **options)
        multiply = functools.partial(linear, dtype=jnp.float32, **options)
        if any(map(_is_reordered, self.matrices)):  # then each has inputs of its own
            pairs = (self._in_order(x, each, lambda order: order[(None,) * (x.ndim - 1)]) for each in self.matrices)
            result = jnp.concatenate([multiply(*pair) for pair in pairs], axis=-1)
        else:
            result = multiply(x, self.matrices)
        if self.lora:
            result += self.lora(x, seqs)
        if self.inputs:
            result = self.inputs.sum(result)
        return (result if (bias := self.biases) is None else result + bias).astype(dtype)

    def by_expert(self, rows: jax.Array, counts: Int[Array, " experts"], most: int, backends: Backends) -> jax.Array:
        """The first `counts[0]` rows go through the first expert, and so on. No count is above `most`.

        Where the inputs are split, the devices' results are yet to be added.
        """

        def multiply(matrices: Weight) -> jax.Array:
            ordered = self._in_order(
                rows, matrices, lambda order: order.repeat(counts, 0, total_repeat_length=len(rows))
            )
            backend = backends("quantized_matmul" if is_quantized(matrices) else "grouped_matmul")
            return grouped_matmul(*ordered, counts, largest_group=most, backend=backend)

        result = jnp.concatenate(list(map(multiply, self.matrices)), axis=-1)
        return result if self.bias is None else result + self._own_bias.repeat(counts, 0, total_repeat_length=len(rows))

    def by_choice(
        self, x: jax.Array, experts: Int[Array, "tokens choices"], backends: Backends, **options: Any
    ) -> Float[Array, "tokens choices outputs"]:
        """As `by_expert`, but with the rows unsorted, and for one matrix. `x` is `[tokens, 1 or choices, inputs]`."""
        result = linear_by_expert(x, *self.matrices, experts, backend=backends(self.op), **options)
        return result if self.bias is None else result + self._own_bias.at[experts].get(mode="promise_in_bounds")

    def by_every_expert(self, x: Float[Array, "*experts tokens inputs"]) -> Float[Array, "experts tokens outputs"]:
        """As `by_expert`, but every row goes through them all. The matrices are wide."""
        spec = "eti,eoi->eto" if x.ndim == 3 else "ti,eoi->eto"
        parts = [product(spec, x.astype(each.dtype), each, each.dtype) for each in self.matrices]
        result = jnp.concatenate(parts, axis=-1)
        return result if self.bias is None else result + self._own_bias[:, None]

    @property
    def _own_bias(self) -> jax.Array:
        """Where the inputs are split, only one of the devices adds it."""
        bias: Any = self.biases
        return jnp.where(self.inputs.index() == 0, bias, 0) if self.inputs else bias

    def _in_order(
        self, x: jax.Array, matrix: Weight, by_row: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, Weight]:
        """The inputs in the order of the matrix's columns, which may be another device's, and the matrix for those."""
        if not _is_reordered(matrix):
            return x, matrix
        whole = self.inputs.gather(x, axis=-1) if self.inputs else x
        return jnp.take_along_axis(whole, by_row(matrix.order), axis=-1), dataclasses.replace(matrix, order=None)


def _is_reordered(matrix: Weight) -> bool:
    return is_quantized(matrix) and matrix.order is not None


def embed(table: Weight, tokens: Int[Array, "..."], vocab: Split) -> Float[Array, "... hidden"]:
    """The rows of a `[vocab, hidden]` table. An id outside the vocabulary gives zeros."""
    rows = tokens - vocab.index() * vocab.local
    if is_quantized(table):
        rows, table = tied_together(rows, table)
        chosen = along(OUTPUTS, functools.partial(jnp.take, indices=rows.ravel(), mode="clip"), table)
        found = widen(jax.lax.stop_gradient(chosen)).reshape(*rows.shape, -1)
    else:
        found = gather_rows(table, rows)
    return vocab.sum(jnp.where(((rows >= 0) & (rows < vocab.local))[..., None], found, 0))
