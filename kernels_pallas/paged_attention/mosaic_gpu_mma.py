"""Paged attention for any recent GPU, in Mosaic GPU. Its products are a warp's own `mma`, from registers.

A thread block holds one step's keys and values, and fetches each while it works on the other. With few query rows its
warps share out the keys and then the columns of the values. With more they share out the rows.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.paged_attention import mosaic_gpu_steps as steps
from kernels_pallas.paged_attention.mosaic_gpu_blocks import Block, Launch, count_blocks, run_blocks
from kernels_pallas.paged_attention.mosaic_gpu_steps import KEYS, across

WARP_ROWS = 16  # the fixed height of `mma`
BLOCKS = 2  # for each multiprocessor, as far as splitting the keys makes them


def attend(
    queries: Float[Array, "tiles kv_heads rows dim"],
    pages: Float[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles rows"],
    scale: float,
    *,
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "tiles kv_heads rows dim"], Float[Array, "tiles kv_heads rows"]]:
    """See `mosaic_gpu.attend`."""
    (_, kv_heads, rows, dim), dtype = queries.shape, queries.dtype
    tallest = steps.ROWS // 2 if dim > 128 else steps.ROWS  # for which a thread has the registers
    height = WARP_ROWS if rows <= WARP_ROWS else tallest
    blocks, max_steps = count_blocks(queries, pages, table, height)
    wanted = BLOCKS * hopper.multiprocessors()
    launch = Launch(max(1, min(wanted // blocks, max_steps)), stages=1, sort=blocks > wanted, height=height)
    buffer = functools.partial(hopper.tiled_by, math.gcd(dim, 64), dtype=dtype)
    group = 0 if sinks is None else len(sinks) // kv_heads
    return run_blocks(
        functools.partial(_attend_block, scale=scale, window=window, group=group, interpret=interpret),
        *(queries, pages, table, visible, sinks),
        value_dim=dim,
        launch=launch,
        is_decoding=rows <= steps.ROWS,
        interpret=interpret,
        scratch_types={
            "row_smem": buffer((height, dim)),
            "entry_smem": buffer((2, KEYS, dim)),  # the keys, and then the values
            "weight_smem": hopper.swizzled((height, KEYS), dtype) if height < steps.ROWS else None,
            "ready": plgpu.Barrier(num_barriers=2) if hopper.has_bulk_copies() else None,
        },
        kernel_name="paged_attention_mma",
    )


def _attend_block(
    block: Block,
    *,
    row_smem: Any,
    entry_smem: Any,
    weight_smem: Any,
    ready: Any,
    scale: float,
    window: int | None,
    group: int,
    interpret: bool,
) -> None:
    (height, dim), dtype = row_smem.shape, row_smem.dtype
    left, right, sums = (
        each(dtype, m_warps=height // WARP_ROWS)
        for each in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC)
    )
    num_keys, first_step, num_steps = block.find_keys()

    def fetch(step: Any, half: int) -> None:
        @pl.when(step < num_steps)
        def _() -> None:
            if ready is not None:
                plgpu.commit_smem()  # orders the reads of the last step before the copy
            own = None if ready is None else ready.at[half]
            hopper.start_copy(block.entries(first_step + step, half), entry_smem.at[half], own)

    def wait(step: jax.Array, half: int) -> None:
        """Without barriers, copies are awaited by the count of those that were started after them."""
        if ready is None:
            lax.cond(step + half < num_steps, *(functools.partial(plgpu.wait_gmem_to_smem, n) for n in (1, 0)))
        else:
            plgpu.barrier_wait(ready.at[half])

    def add_product(total: jax.Array, a: jax.Array, b_smem: Any) -> jax.Array:
        b = plgpu.load(b_smem, layout=right)
        return total + a.astype(jnp.float32) @ b.astype(jnp.float32) if interpret else plgpu.mma(total, a, b)

    def fold_keys(step: jax.Array, softmax: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (weighted, top, total), first_key = softmax, (first_step + step) * KEYS
        wait(step, 0)
        rows, keys = plgpu.load(row_smem, layout=left), entry_smem.at[0].transpose((1, 0))
        scores = add_product(zeros(KEYS), rows, keys) * (scale * steps.LOG2_E)
        fetch(step + 1, 0)
        scores = steps.masked(scores, limits - first_key, window, sums)
        weights, decay, top, total = steps.fold_scores(scores, top, total, sums)
        if weight_smem is None:
            weights = weights.astype(dtype) if interpret else _relabel(weights.astype(dtype), sums, left)
        else:  # every warp needs those of all the keys
            weight_smem[...] = weights.astype(dtype)
            weights = plgpu.load(weight_smem, layout=left)
        wait(step, 1)
        pl.when(num_keys - first_key < KEYS)(lambda: steps.zero_rows_from(entry_smem.at[1], num_keys - first_key))
        weighted = add_product(weighted * across(decay, dim, sums), weights, entry_smem.at[1])
        fetch(step + 1, 1)
        return weighted, top, total

    def zeros(columns: int) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((height, columns), jnp.float32), sums)

    fetch(0, 0)
    fetch(0, 1)
    row_smem[...] = plgpu.load(block.queries, layout=sums, optimized=False)
    limits = block.load_limits(sums.reduce(1))
    sinks = block.load_sinks(group, sums.reduce(1)) if group else steps.for_each_row(-jnp.inf, height, sums.reduce(1))
    weighted, top, total = lax.fori_loop(0, num_steps, fold_keys, (zeros(dim), *steps.start_softmax(sinks)))
    block.output[...] = (weighted * across(steps.normaliser(total), dim, sums)).astype(dtype)
    block.lse[...] = steps.log_sum_exp(top, total)


def _relabel(x: jax.Array, old: Any, new: Any) -> jax.Array:
    """For two layouts in which each thread holds the same entries in the same order. Mosaic does not see that."""

    @plgpu.inline_mgpu(arg_types=(old,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=new))
    def relabel(_: Any, x: Any) -> Any:
        registers = x.registers.reshape(new.to_mgpu().registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=new.to_mgpu(), _is_signed=None)

    return relabel(x)
