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
        scales, *terms = map(hopper.load_pieces, (weight, stream.at[row], update.at[row]))
        total = [(old + factor * new).astype(dtype).astype(jnp.float32) for old, new in zip(*terms, strict=True)]
        inverse_rms = lax.rsqrt(hopper.sum_of_squares(total, size) / size + eps)
        hopper.store_pieces(
            normed.at[row], [x * inverse_rms * (offset + w) for x, w in zip(total, scales, strict=True)]
        )
        hopper.store_pieces(totals.at[row], total)

    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct(stream.shape, dtype),) * 2,
        grid=(rows,),
        grid_names=("row",),
        kernel_name="add_norm",
        **hopper.options(interpret),
    )(stream, update, weight)
