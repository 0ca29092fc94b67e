"""The entry point of grouped matmul, and the choice of its back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas import projection
from kernels_pallas.backend import Backend, Choice, choose, half_precision_obstacle
from kernels_pallas.grouped_matmul import plain
from kernels_pallas.grouped_matmul.tiling import gather_back, spread_out
from kernels_pallas.quantized.weight import Quantized

LARGE_GROUP = 8  # rows on average, from which it pays not to spread them out first


def select(request: str, device: Any, *, dtype: DTypeLike, inputs: int, outputs: int) -> Choice:
    """The back end for these shapes on `device`. Raises if `request` names one that cannot run."""
    obstacle = half_precision_obstacle(dtype)
    if inputs % 64 or outputs % 64:
        obstacle = f"the kernel takes sizes that are multiples of 64, not {inputs} and {outputs}"
    return choose("grouped_matmul", request, device, obstacle)


@functools.partial(jax.jit, static_argnames=("largest_group", "backend"))
def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups outputs inputs"] | Quantized,
    group_sizes: Int[Array, " groups"],
    *,
    largest_group: int | None = None,
    backend: Backend = "plain",
) -> Float[Array, "rows outputs"]:
    """The first `group_sizes[0]` rows times `matrices[0].T`, and so on. Rows after the last group give 0.

    `largest_group` promises that no group has more rows. The plain version is differentiable.
    """
    rows, group_sizes = rows.astype(matrices.dtype), group_sizes.astype(jnp.int32)
    if not len(rows):
        return jnp.zeros((0, matrices.shape[1]), rows.dtype)
    if backend != "plain" and isinstance(matrices, Quantized) and projection.fits([matrices]):
        tiles, spread = spread_out(rows, group_sizes, projection.MAX_ROWS)
        return gather_back(projection.linear_by_tile(spread, matrices, tiles.group, backend=backend), tiles)
    if backend == "plain" or isinstance(matrices, Quantized):
        return plain.multiply(rows, matrices, group_sizes, largest_group or len(rows))
    from kernels_pallas.grouped_matmul import mosaic_gpu, mosaic_gpu_ragged  # slow to import, and need a recent JAX

    kernel = mosaic_gpu_ragged if len(rows) >= LARGE_GROUP * len(matrices) else mosaic_gpu
    return kernel.multiply(rows, matrices, group_sizes, interpret=backend == "interpret")
