"""The residual addition with its norm for Hopper GPUs, in Mosaic GPU. A thread block takes a row.

XLA needs three kernels for it, and in decoding a kernel costs far more than its work.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper


def add_norm(
    stream: jax.Array,
    update: jax.Array,
    weight: jax.Array,
    factor: float,
    eps: float,
    offset: float,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """See `api.add_norm`."""
    (rows, size), dtype = stream.shape, stream.dtype

    def kernel(stream: Any, update: Any, weight: Any, totals: Any, normed: Any) -> None:
        row = lax.axis_index("row")
        scale = offset + hopper.load_vector(weight)
        total = (hopper.load_vector(stream.at[row]) + factor * hopper.load_vector(update.at[row])).astype(dtype)
        wide = total.astype(jnp.float32)
        normed[row] = (wide * lax.rsqrt((wide * wide).sum() / size + eps) * scale).astype(dtype)
        totals[row] = total

    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct(stream.shape, dtype),) * 2,
        grid=(rows,),
        grid_names=("row",),
        kernel_name="add_norm",
        **hopper.options(interpret),
    )(stream, update, weight)
