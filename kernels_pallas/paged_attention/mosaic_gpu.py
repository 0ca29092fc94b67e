"""Paged attention for Hopper GPUs, in Mosaic GPU.

A thread block of one warpgroup streams its share of the keys and values through shared memory. One body is launched
in two ways:

- decoding has few rows, which include a verification's several queries, and splits the keys to fill the card;
- prefill, where `mosaic_gpu_prefill` does not suit, has many blocks of rows, each with its own causal limit.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.paged_attention import mosaic_gpu_steps as steps
from kernels_pallas.paged_attention.mosaic_gpu_blocks import Block, Launch, count_blocks, run_blocks
from kernels_pallas.paged_attention.mosaic_gpu_steps import KEYS, ROWS, across

MAX_VALUE_COLUMNS = 256  # that a warpgroup has the registers to sum

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, largest score, sum of weights


def _decode_launch(blocks: int, dim: int, max_steps: int) -> Launch:
    # At 256 a multiprocessor holds two blocks of one stage, or one of two, which leaves fewer splits to merge.
    per_multiprocessor = 1 if dim == 256 and blocks <= 8 else 2
    splits = max(1, min(hopper.multiprocessors() * per_multiprocessor // blocks, max_steps))
    crowded = dim == 128 and blocks > 2 * hopper.multiprocessors()  # with one stage, more of them run at once
    stages = 1 if crowded or (dim == 256 and per_multiprocessor == 2) else 2
    sort = splits <= 2 and blocks * splits > hopper.multiprocessors()
    return Launch(splits, stages, sort, pair=sort and blocks <= 2 * hopper.multiprocessors())


def _prefill_launch(blocks: int, dim: int, max_steps: int) -> Launch:
    # Two blocks on a multiprocessor overlap one's softmax with the other's products; at 256 that leaves one stage.
    splits = max(1, min(hopper.multiprocessors() // blocks, max_steps))
    return Launch(splits, stages=1 if dim == 256 else 2, sort=blocks > 2 * hopper.multiprocessors())


def _large_head_launch(blocks: int, dim: int, max_steps: int) -> Launch:
    """One stage fills a multiprocessor. The parts start side by side, so that they share the keys in the L2 cache."""
    parts = dim // MAX_VALUE_COLUMNS
    splits = max(1, min(hopper.multiprocessors() // (blocks * parts), max_steps))
    return Launch(splits, stages=1, sort=blocks * parts > hopper.multiprocessors(), parts=parts)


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
    """Each row attends to the first `visible` tokens in its tile's pages, or to the last `window` of those."""
    (_, kv_heads, rows, dim), dtype = queries.shape, queries.dtype
    blocks, max_steps = count_blocks(queries, pages, table)
    plan = _large_head_launch if dim > MAX_VALUE_COLUMNS else _decode_launch if rows <= ROWS else _prefill_launch
    launch = plan(blocks, dim, max_steps)
    group, columns = 0 if sinks is None else len(sinks) // kv_heads, dim // launch.parts
    buffer = functools.partial(hopper.tiled_by, math.gcd(dim, 128))
    return run_blocks(
        functools.partial(_attend_block, scale=scale, window=window, group=group, interpret=interpret),
        *(queries, pages, table, visible, sinks),
        value_dim=dim,
        launch=launch,
        is_decoding=rows <= ROWS,
        interpret=interpret,
        scratch_types={
            "row_smem": buffer((ROWS, dim), dtype),
            "key_smem": buffer((launch.stages, KEYS, dim), pages.dtype),
            "value_smem": buffer((launch.stages, KEYS, columns), pages.dtype),
            # Keys and values share it, so that two blocks fit.
            "wide_smem": None if pages.dtype == dtype else buffer((KEYS, dim), dtype),
            "part_smem": None if launch.parts == 1 else buffer((ROWS, columns), dtype),
            "lse_smem": plgpu.SMEM((ROWS,), jnp.float32),
            "rows_ready": plgpu.Barrier(),
            "keys_ready": plgpu.Barrier(num_barriers=launch.stages),
            "values_ready": plgpu.Barrier(num_barriers=launch.stages),
        },
        kernel_name="paged_attention",
    )


def _attend_block(
    block: Block,
    *,
    row_smem: Any,
    key_smem: Any,
    value_smem: Any,
    wide_smem: Any,
    part_smem: Any,
    lse_smem: Any,
    rows_ready: Any,
    keys_ready: Any,
    values_ready: Any,
    scale: float,
    window: int | None,
    group: int,
    interpret: bool,
) -> None:
    stages, _, columns = value_smem.shape
    own_columns = pl.ds(block.part * columns, columns)
    plgpu.copy_gmem_to_smem(block.queries, row_smem.at[pl.ds(0, block.rows)], rows_ready)
    num_keys, first_step, num_steps = block.find_keys()

    def fetch(step: Any, stage: Any, half: int) -> None:
        smem, ready = ((key_smem, keys_ready), (value_smem, values_ready))[half]

        @pl.when(step < num_steps)
        def _() -> None:
            entries = block.entries(first_step + step, half)
            plgpu.copy_gmem_to_smem(entries.at[:, own_columns] if half else entries, smem.at[stage], ready.at[stage])

    @contextlib.contextmanager
    def operand(step: jax.Array, half: int) -> Iterator[Any]:
        """The step's keys or values. Their stage is refilled as soon as it is free."""
        stage = lax.rem(step, stages)
        smem, ready = ((key_smem, keys_ready), (value_smem, values_ready))[half]
        plgpu.barrier_wait(ready.at[stage])
        if wide_smem is None:
            yield smem.at[stage]
            fetch(step + stages, stage, half)
            return
        wide = wide_smem.at[:, pl.ds(0, smem.shape[-1])]
        steps.widen(smem.at[stage], wide)
        fetch(step + stages, stage, half)
        yield wide

    for stage in range(stages):
        fetch(stage, stage, 0)
        fetch(stage, stage, 1)
    limits, sinks = block.load_limits(), block.load_sinks(group) if group else None
    plgpu.barrier_wait(rows_ready)

    def fold_keys(step: jax.Array, softmax: _Softmax) -> _Softmax:
        weighted, top, total = softmax
        first_key = (first_step + step) * KEYS
        with operand(step, 0) as keys:
            scores = _score(row_smem, keys) * (scale * steps.LOG2_E)
        weights, decay, top, total = steps.fold_scores(steps.masked(scores, limits - first_key, window), top, total)
        with operand(step, 1) as values:
            pl.when(num_keys - first_key < KEYS)(lambda: steps.zero_rows_from(values, num_keys - first_key))
            weighted = weighted * across(decay, columns)
            weighted = steps.accumulate(weighted, weights.astype(values.dtype), values, interpret)
        return weighted, top, total

    empty = steps.zeros(columns), *steps.start_softmax(sinks)
    weighted, top, total = lax.fori_loop(0, num_steps, fold_keys, empty)

    staged = row_smem if part_smem is None else part_smem
    staged[...] = (weighted * across(steps.normaliser(total), columns)).astype(staged.dtype)
    lse_smem[...] = steps.log_sum_exp(top, total)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged.at[pl.ds(0, block.rows)], block.output.at[:, own_columns])
    pl.when(block.part == 0)(lambda: plgpu.copy_smem_to_gmem(lse_smem, block.lse))
    plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)


def _score(rows: Any, keys: Any) -> jax.Array:
    """Large heads take a loop. Unrolled, the addresses of their operands would be kept, and spill the registers."""
    size = MAX_VALUE_COLUMNS
    if rows.shape[1] <= size:
        return steps.matmul((rows, keys.transpose((1, 0))))

    def add(index: jax.Array, scores: jax.Array) -> jax.Array:
        columns = pl.ds(pl.multiple_of(index * size, size), size)
        return scores + steps.matmul((rows.at[:, columns], keys.at[:, columns].transpose((1, 0))))

    return lax.fori_loop(0, rows.shape[1] // size, add, steps.zeros(KEYS))
