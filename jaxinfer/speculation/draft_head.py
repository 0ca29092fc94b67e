"""8-bit copies of an MTP head's large matrices, which each draft reads. Drafts change no output, so neither do they."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import Linear
from kernels_pallas.quantized import rounding
from kernels_pallas.quantized.weight import Factor, Quantized, Scheme

MIN_ENTRIES = 2**23  # a smaller matrix would lose more to the slower kernel than it gains by its size
MAX_TOKENS = 16  # in a step, over all rows

Copies = tuple[Quantized | None, ...]  # for each of the head's leaves, where a Linear is one


def narrow_copies(model: Model, kernels: KernelReport, tokens: int) -> Copies | None:
    """None where no kernel would read them, in steps of at least so many tokens."""
    if tokens > MAX_TOKENS or _with_narrow_op(kernels)["quantized_matmul"].backend == "plain":
        return None
    return tuple(_round(*leaf.matrices) if _gains(leaf) else None for leaf in _flatten(model)[0])


def with_copies(model: Model, ctx: StepContext, copies: Copies) -> tuple[Model, StepContext]:
    assert ctx.kernels is not None
    leaves, structure = _flatten(model)
    pairs = zip(leaves, copies, strict=True)
    head = structure.unflatten(leaf if copy is None else dataclasses.replace(leaf, weight=copy) for leaf, copy in pairs)
    return dataclasses.replace(model, mtp=head), dataclasses.replace(ctx, kernels=_with_narrow_op(ctx.kernels))


def _with_narrow_op(kernels: KernelReport) -> KernelReport:
    """A wide model's report lacks the op for narrow matrices, whose kernel is the projection's."""
    choices = {"quantized_matmul": dataclasses.replace(kernels["projection"], op="quantized_matmul"), **kernels}
    return KernelReport(tuple(choices.values()))


def _flatten(model: Model) -> tuple[list[Any], Any]:
    return jax.tree.flatten(model.mtp, is_leaf=lambda node: isinstance(node, Linear))


def _gains(leaf: Any) -> bool:
    """Experts do not, since a draft reads few of them."""
    if not isinstance(leaf, Linear) or leaf.op != "projection" or len(leaf.matrices) > 1:
        return False
    (weight,) = leaf.matrices
    return weight.ndim == 2 and weight.size >= MIN_ENTRIES and not any(size % 128 for size in weight.shape)


@jax.jit
def _round(weight: jax.Array) -> Quantized:
    return rounding.quantize(weight, Scheme("int8", (Factor("bfloat16", weight.shape[1]),)), jnp.bfloat16)
