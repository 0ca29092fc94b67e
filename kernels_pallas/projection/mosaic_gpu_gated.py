"""The gated projection of many tokens for Hopper GPUs, in Mosaic GPU. It applies SwiGLU to its sums.

XLA would write both halves to memory and read them again. Here one thread block stays on each multiprocessor: its
producer fetches tokens and weights, and each of two consumers multiplies half of those tokens. The two blocks of a
cluster take different tokens, and share each fetch of the weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import hopper
from kernels_pallas.pipeline import CONSUMERS, DEPTH, HEIGHT, STAGES, Pipeline

PAIR = 2
TOKENS, UNITS = HEIGHT, 128  # of a block's tile
BAND_BYTES = 16 * 2**20  # of tokens, which stay in the L2 cache while all the weights pass


def multiply(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "2*units inputs"], *, interpret: bool
) -> Float[Array, "tokens units"]:
    """silu(x @ gate.T) * (x @ up.T), where `weight` is the gate's rows and then the others."""
    pair, tokens, units = 1 if interpret else PAIR, len(x), len(weight) // 2
    # On the card, a copy fills a last tile up with zeros and cuts it short again, in runs of eight rows.
    x = jnp.pad(x, ((0, -tokens % (TOKENS if interpret else 8)), (0, 0)))
    tiles = pl.cdiv(tokens, pair * TOKENS), units // UNITS
    clusters = min(1 if interpret else hopper.multiprocessors() // pair, tiles[0] * tiles[1])
    bands = max(1, round(x.size * x.dtype.itemsize / BAND_BYTES))
    free: Any = {"num_arrivals": CONSUMERS, "num_barriers": STAGES}
    result = plgpu.kernel(
        functools.partial(_kernel, tiles=tiles, band=pl.cdiv(tiles[0], bands), clusters=clusters, pair=pair),
        out_type=jax.ShapeDtypeStruct((len(x), units), x.dtype),
        scratch_types=[
            hopper.swizzled((STAGES, TOKENS, DEPTH), x.dtype),
            hopper.swizzled((STAGES, 2 * UNITS, DEPTH), x.dtype),
            hopper.swizzled((CONSUMERS, hopper.WGMMA_ROWS, UNITS), x.dtype),
            plgpu.Barrier(num_arrivals=3, num_barriers=STAGES),
            plgpu.ClusterBarrier(collective_axes=("member",), **free) if pair > 1 else plgpu.Barrier(**free),
        ],
        grid=(clusters,),
        grid_names=("cluster",),
        **({"cluster": (pair,), "cluster_names": ("member",)} if pair > 1 else {}),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="gated_projection",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(x, weight)
    return result[:tokens]


def _kernel(
    x: Any, weight: Any, result: Any, *scratch: Any, tiles: tuple[int, int], band: int, clusters: int, pair: int
) -> None:
    x_smem, weight_smem, result_smem, ready, free = scratch
    pipeline = Pipeline(x_smem, weight_smem, ready, free)
    cluster, warpgroup = lax.axis_index("cluster"), lax.axis_index("warpgroup")
    member, steps = lax.axis_index("member") if pair > 1 else 0, x.shape[1] // DEPTH
    num_jobs = lax.div(tiles[0] * tiles[1] - cluster + clusters - 1, clusters)

    def over_jobs(body: Callable[[jax.Array, jax.Array, jax.Array], None]) -> jax.Array:
        """`body` takes the steps so far, and its tile's first token and first unit. Returns all the steps."""

        @pl.loop(0, num_jobs)
        def _(job: jax.Array) -> None:
            row, column = _place(job * clusters + cluster, tiles, band)
            body(job * steps, (row * pair + member) * TOKENS, column * UNITS)

        return num_jobs * steps

    def produce(done: jax.Array, token: jax.Array, unit: jax.Array) -> None:
        def fetch(stage: jax.Array, inputs: Any) -> None:
            plgpu.copy_gmem_to_smem(x.at[pl.ds(token, TOKENS), inputs], x_smem.at[stage], ready.at[stage])
            for half in range(2):
                plgpu.copy_gmem_to_smem(
                    weight.at[pl.ds(half * result.shape[1] + unit, UNITS), inputs],
                    weight_smem.at[stage, pl.ds(half * UNITS, UNITS)],
                    ready.at[stage],
                    collective_axes="member" if pair > 1 else None,
                )

        pipeline.fill(done, steps, fetch)

    def consume(done: jax.Array, token: jax.Array, unit: jax.Array) -> None:
        first, sums = warpgroup * hopper.WGMMA_ROWS, pipeline.multiply(done, steps, warpgroup)
        gate, up = sums[:, :UNITS], sums[:, UNITS:]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        result_smem[warpgroup] = (gate * up / (1 + jnp.exp(-gate))).astype(result.dtype)
        plgpu.commit_smem()
        target = result.at[pl.ds(token + first, hopper.WGMMA_ROWS), pl.ds(unit, UNITS)]
        plgpu.copy_smem_to_gmem(result_smem.at[warpgroup], target)

    def consume_all() -> None:
        over_jobs(consume)
        plgpu.wait_smem_to_gmem(0)

    pipeline.run(warpgroup, lambda: over_jobs(produce), consume_all)


def _place(job: jax.Array, tiles: tuple[int, int], band: int) -> tuple[jax.Array, jax.Array]:
    """Its row and column. Jobs go down a band of rows, then across, and then on to the next band."""
    first = lax.div(job, band * tiles[1]) * band
    within, height = job - first * tiles[1], jnp.minimum(band, tiles[0] - first)
    return first + lax.rem(within, height), lax.div(within, height)
