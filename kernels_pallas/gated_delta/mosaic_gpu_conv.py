"""The convolution before the delta rule's prefill for Hopper GPUs, in Mosaic GPU.

A thread block takes one tile of one head's channels. XLA needs six passes over them, with transposes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import DIM, TOKEN_BLOCK, UNIT_EPS


def convolve(
    projected: jax.Array, before: jax.Array, taps: jax.Array, counts: jax.Array, key_heads: int, *, interpret: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """See `api.convolve_tiles`."""
    (tiles, width, _), (_, kept, channels), shape = projected.shape, before.shape, (TOKEN_BLOCK, DIM)

    def kernel(projected: Any, before: Any, taps: Any, counts: Any, *others: Any) -> None:
        queries, keys, values, extended_smem = others
        tile, head = lax.axis_index("tile"), lax.axis_index("head")
        own = pl.ds(head * DIM, DIM)
        earlier = [hopper.load_vector(before.at[tile, past, own]) for past in range(kept)]
        inputs = plgpu.load(projected.at[tile, :, own], layout=hopper.ROW_RUNS, optimized=False)
        weights = [hopper.load_spread(taps.at[tap, own], shape, 1) for tap in range(kept + 1)]
        count = counts[tile]
        for past, row in enumerate(earlier):
            extended_smem[past] = row.astype(inputs.dtype)
        extended_smem[kept:] = inputs

        @pl.loop(0, width, step=TOKEN_BLOCK)  # few registers, so that more blocks wait for memory at once
        def _(first: jax.Array) -> None:
            windows = (extended_smem.at[pl.ds(first + tap, TOKEN_BLOCK)] for tap in range(kept + 1))
            terms = [
                plgpu.load(window, layout=hopper.ROW_RUNS, optimized=False).astype(jnp.float32) * weight
                for window, weight in zip(windows, weights, strict=True)
            ]
            total, tokens = sum(terms[1:], terms[0]), pl.ds(first, TOKEN_BLOCK)
            real = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=hopper.ROW_RUNS) < count - first
            x = jnp.where(real, total / (1 + jnp.exp(-total)), 0.0)

            def store_direction(target: Any, index: jax.Array, length: float) -> None:
                scale = length * lax.rsqrt((x * x).sum(axis=1) + UNIT_EPS)
                target[tile, tokens, index] = (x * hopper.spread(scale, shape, 0)).astype(target.dtype)

            pl.when(head < key_heads)(lambda: store_direction(queries, head, DIM**-0.5))
            pl.when((head >= key_heads) & (head < 2 * key_heads))(lambda: store_direction(keys, head - key_heads, 1.0))

            @pl.when(head >= 2 * key_heads)
            def _() -> None:
                values[tile, tokens, head - 2 * key_heads] = x

    directions = jax.ShapeDtypeStruct((tiles, width, key_heads, DIM), projected.dtype)
    values = jax.ShapeDtypeStruct((tiles, width, channels // DIM - 2 * key_heads, DIM), jnp.float32)
    return plgpu.kernel(
        kernel,
        out_type=(directions, directions, values),
        scratch_types=[plgpu.SMEM((kept + width, DIM), projected.dtype)],
        grid=(tiles, channels // DIM),
        grid_names=("tile", "head"),
        kernel_name="gated_delta_conv",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(projected, before, taps, counts)
