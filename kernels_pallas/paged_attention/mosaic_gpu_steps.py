"""What the attention kernels do in a step of their loops: the online softmax and the products around it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.paged_attention.merge import LOWEST_SCORE

ROWS = hopper.WGMMA_ROWS  # of queries, in one block
KEYS = 64  # keys per step of the loop
STRIP = 128  # columns of FP8 widened at a time
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
LOG2_E = math.log2(math.e)


def across(per_row: jax.Array, columns: int, layout: Any = plgpu.Layout.WGMMA) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (len(per_row), columns), [0]), layout)


def for_each_row(value: Any, rows: int = ROWS, layout: Any = PER_ROW) -> jax.Array:
    return plgpu.layout_cast(jnp.full((rows,), value, jnp.float32), layout)


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def start_softmax(sinks: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """The largest score in base 2, and the sum of weights, before any key. A row with no sink has -inf for one."""
    if sinks is None:
        return for_each_row(LOWEST_SCORE), for_each_row(0)
    top = jnp.maximum(sinks * LOG2_E, LOWEST_SCORE)
    return top, jnp.exp2(sinks * LOG2_E - top)


def masked(
    scores: jax.Array, limit: jax.Array, window: int | None = None, layout: Any = plgpu.Layout.WGMMA
) -> jax.Array:
    """Each row keeps its first `limit` scores, or the last `window` of those."""
    key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=layout)
    is_seen = key < across(limit, scores.shape[1], layout)
    if window:
        is_seen &= key >= across(limit - window, scores.shape[1], layout)
    return jnp.where(is_seen, scores, -jnp.inf)


def fold_scores(
    scores: jax.Array, top: jax.Array, total: jax.Array, layout: Any = plgpu.Layout.WGMMA
) -> tuple[jax.Array, ...]:
    """For scores in base 2: their weights, the decay of the earlier ones, and the new `top` and `total`."""
    new_top = jnp.maximum(top, scores.max(axis=1))
    decay = jnp.exp2(top - new_top)
    weights = jnp.exp2(scores - across(new_top, scores.shape[1], layout))
    return weights, decay, new_top, total * decay + weights.sum(axis=1)


def normaliser(total: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(total, 1e-30)


def log_sum_exp(top: jax.Array, total: jax.Array) -> jax.Array:
    return top * math.log(2) + jnp.log(total)


def widen(narrow: Any, wide: Any) -> None:
    """From FP8, since wgmma takes both of its operands in one dtype. Narrow strips spare the registers."""
    for column in range(0, narrow.shape[1], STRIP):
        columns = pl.ds(column, min(narrow.shape[1] - column, STRIP))
        strip = plgpu.load(narrow.at[:, columns], layout=plgpu.Layout.WGMMA_UPCAST_2X)
        wide[:, columns] = hopper.widened(strip, wide.dtype)
    plgpu.commit_smem()


def zero_rows_from(values: Any, first_unused: jax.Array) -> None:
    """Unused slots may hold NaN, which a weight of 0 would not hide. Narrow strips spare the registers."""
    columns = math.gcd(values.shape[1], 64)
    for column in range(0, values.shape[1], columns):
        strip = values.at[:, pl.ds(column, columns)]
        row = plgpu.broadcasted_iota(jnp.int32, strip.shape, 0, layout=plgpu.Layout.WGMMA)
        strip[...] = jnp.where(row < first_unused, strip[...], 0)
    if hopper.has_bulk_copies():
        plgpu.commit_smem()


def matmul(*pairs: tuple[Any, Any]) -> jax.Array:
    """The sum of each left @ right."""

    def run(accumulator: Any) -> jax.Array:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    left, right = pairs[0]
    return pl.run_scoped(run, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def accumulate(start: jax.Array, left: Any, right: Any, interpret: bool) -> jax.Array:
    """start + left @ right, with `right` in shared memory, and `left` there or in registers."""
    if interpret:  # JAX 0.11's interpreter has neither run_state nor a left operand in registers
        total = start + jnp.dot(left[...].astype(jnp.float32), right[...].astype(jnp.float32))
        plgpu.commit_smem()  # orders this plain read before the copy that refills the buffer
        return total
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(start))
