"""Joins the splits of a decoding step for any recent GPU, in Mosaic GPU. XLA needs three kernels for it.

A thread block takes one query row. Its loop is unrolled, so that the loads of all splits are in flight together.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import hopper

MAX_SPLITS = 66


def suits(splits: int) -> bool:
    return 1 < splits <= MAX_SPLITS


def merge_splits(
    outputs: Float[Array, "splits tiles kv_heads padded_rows dim"],
    lses: Float[Array, "splits tiles kv_heads more_rows"],
    rows: int,
    *,
    interpret: bool,
) -> tuple[Float[Array, "tiles kv_heads rows dim"], Float[Array, "tiles kv_heads rows"]]:
    """`merge_parts` of the first `rows`."""
    splits, tiles, kv_heads, _, dim = outputs.shape
    axes = {"tile": tiles, "head": kv_heads, "row": rows}

    def kernel(outputs: Any, lses: Any, output: Any, lse: Any) -> None:
        place = tuple(map(lax.axis_index, axes))
        parts = [hopper.load_vector(outputs.at[split, *place]) for split in range(splits)]
        scores = [lses[split, *place] for split in range(splits)]
        top = lax.max(functools.reduce(lax.max, scores), jnp.finfo(jnp.float32).min)
        weights = [lax.exp(score - top) for score in scores]
        total = sum(weights[1:], weights[0])  # 0 if every split is empty, else at least 1
        weighted = [part * weight for part, weight in zip(parts, weights, strict=True)]
        output[place] = (sum(weighted[1:], weighted[0]) * (1 / lax.max(total, 1.0))).astype(output.dtype)
        lse[place] = top + lax.log(total)

    return plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((*axes.values(), dim), outputs.dtype),
            jax.ShapeDtypeStruct(tuple(axes.values()), jnp.float32),
        ),
        grid=tuple(axes.values()),
        grid_names=tuple(axes),
        kernel_name="merge_splits",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(outputs, lses)
