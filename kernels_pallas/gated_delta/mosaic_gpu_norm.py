"""The gated norm after the delta rule's prefill for Hopper GPUs, in Mosaic GPU.

A thread block takes a few tokens of one head. XLA would first transpose the gates.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import DIM, TOKEN_BLOCK


def gated_norm(mixed: jax.Array, projected: jax.Array, weight: jax.Array, eps: float, *, interpret: bool) -> jax.Array:
    """See `api.norm_tiles`."""
    (tiles, width, heads, _), shape = mixed.shape, (TOKEN_BLOCK, DIM)
    first_gate = projected.shape[2] - heads * (DIM + 2)  # the step sizes and the strengths follow the gates

    def kernel(mixed: Any, projected: Any, weight: Any, outputs: Any) -> None:
        tile, block, head = map(lax.axis_index, ("tile", "block", "head"))
        tokens = pl.ds(block * TOKEN_BLOCK, TOKEN_BLOCK)
        x, gate = (
            plgpu.load(ref, layout=hopper.ROW_RUNS, optimized=False).astype(jnp.float32)
            for ref in (mixed.at[tile, tokens, head], projected.at[tile, tokens, pl.ds(first_gate + head * DIM, DIM)])
        )
        x *= hopper.spread(lax.rsqrt((x * x).sum(axis=1) / DIM + eps), shape, 0) * hopper.load_spread(weight, shape, 1)
        outputs[tile, tokens, pl.ds(head * DIM, DIM)] = (x * gate / (1 + jnp.exp(-gate))).astype(outputs.dtype)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tiles, width, heads * DIM), projected.dtype),
        grid=(tiles, width // TOKEN_BLOCK, heads),
        grid_names=("tile", "block", "head"),
        kernel_name="gated_delta_norm",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(mixed, projected, weight)
