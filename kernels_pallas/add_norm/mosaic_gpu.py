"""The residual addition with its norm for any recent GPU, in Mosaic GPU. A thread block takes a row.

XLA needs three kernels for it, and in decoding a kernel costs far more than its work.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper


def add_norm(
    stream: jax.Array,
    update: jax.Array | None,
    weight: jax.Array,
    factor: float,
    eps: float,
    offset: float,
    *,
    interpret: bool,
) -> Sequence[jax.Array]:
    """The norm, and then the sum if there is an `update`."""

    def kernel(stream: Any, update: Any, weight: Any, *outputs: Any) -> None:
        row = lax.axis_index("row")
        for output, pieces in zip(outputs, _of_row(stream, update, weight, row, factor, eps, offset), strict=False):
            hopper.store_pieces(output.at[row], pieces)

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(stream.shape, stream.dtype)] * (1 if update is None else 2),
        grid=(len(stream),),
        grid_names=("row",),
        kernel_name="add_norm",
        **hopper.options(interpret),
    )(stream, update, weight)


def add_norm_logits(
    stream: jax.Array,
    update: jax.Array,
    weight: jax.Array,
    matrix: jax.Array,
    bias: jax.Array | None,
    *settings: float,
    interpret: bool,
) -> Sequence[jax.Array]:
    """The norm, the sum and the logits. A thread block takes one logit of a row, and works out the norm for itself."""

    def kernel(stream: Any, update: Any, weight: Any, matrix: Any, bias: Any, *outputs: Any) -> None:
        row, column = lax.axis_index("row"), lax.axis_index("column")
        own, start = hopper.load_pieces(matrix.at[column]), 0 if bias is None else bias[column].astype(jnp.float32)
        results = _of_row(stream, update, weight, row, *settings)
        outputs[2][row, column] = start + hopper.dot_pieces(results[0], own, stream.shape[1])
        for nth, pieces in enumerate(results):
            pl.when(column == nth % len(matrix))(functools.partial(hopper.store_pieces, outputs[nth].at[row], pieces))

    logits = jax.ShapeDtypeStruct((len(stream), len(matrix)), jnp.float32)
    return plgpu.kernel(
        kernel,
        out_type=[*[jax.ShapeDtypeStruct(stream.shape, stream.dtype)] * 2, logits],
        grid=logits.shape,
        grid_names=("row", "column"),
        kernel_name="add_norm_logits",
        **hopper.options(interpret),
    )(stream, update, weight, matrix, bias)


def _of_row(
    stream: Any, update: Any, weight: Any, row: jax.Array, factor: float, eps: float, offset: float
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The norm and the sum, each rounded to the stream's dtype and held in f32."""

    def rounded(x: jax.Array) -> jax.Array:
        return x.astype(stream.dtype).astype(jnp.float32)

    size, scales, total = stream.shape[1], hopper.load_pieces(weight), hopper.load_pieces(stream.at[row])
    if update is not None:
        total = [rounded(x + factor * new) for x, new in zip(total, hopper.load_pieces(update.at[row]), strict=True)]
    inverse_rms = lax.rsqrt(hopper.dot_pieces(total, total, size) / size + eps)
    return [rounded(x * inverse_rms * (offset + scale)) for x, scale in zip(total, scales, strict=True)], total
