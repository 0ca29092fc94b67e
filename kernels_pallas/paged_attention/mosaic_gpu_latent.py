"""Attention over pages of latents for Hopper GPUs, in Mosaic GPU.

An entry is a key, and all but its last 64 columns, which are rotary, are the value too. So it is fetched once for both
products. One warpgroup has too few registers to sum 512 columns of values, and a thread block has three: one scores
the keys, and two each weigh half of the columns, a step behind it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.paged_attention import mosaic_gpu_steps as steps
from kernels_pallas.paged_attention.mosaic_gpu_blocks import Block, Keys, Launch, count_blocks, run_blocks
from kernels_pallas.paged_attention.mosaic_gpu_merge import MAX_SPLITS
from kernels_pallas.paged_attention.mosaic_gpu_steps import KEYS, PER_ROW, ROWS, across

WEIGHERS = 2
STAGES = 2  # with the queries, they fill a multiprocessor's shared memory


class _Scratch(NamedTuple):
    content: Any  # [WEIGHERS, ROWS, columns]: the queries without their rotary part, and at the end the output
    rotary: Any  # [ROWS, KEYS]: that part
    # [slots, KEYS, dim]. Once a step is scored, its weights take the place of its rotary keys, which have their size.
    entries: Any
    narrow: Any  # [STAGES, KEYS, dim]: where FP8 entries arrive, to be widened into a single slot
    decays: Any  # [slots, ROWS]
    normalisers: Any  # [ROWS]
    queries_loaded: Any
    loaded: Any  # a barrier for each stage
    scored: Any  # and for each slot
    weighed: Any
    finished: Any


def _launch(blocks: int, max_steps: int) -> Launch:
    splits = max(1, min(hopper.multiprocessors() // blocks, max_steps, MAX_SPLITS))
    return Launch(splits, STAGES, sort=blocks > hopper.multiprocessors())


def attend(
    queries: Float[Array, "tiles 1 rows dim"],
    pages: Float[Array, "pages 1 1 page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles rows"],
    scale: float,
    *,
    interpret: bool = False,
) -> tuple[Float[Array, "tiles 1 rows dim-64"], Float[Array, "tiles 1 rows"]]:
    """Each row attends to the first `visible` tokens in its tile's pages."""
    dim, dtype = queries.shape[-1], queries.dtype
    is_wide = pages.dtype == dtype
    slots = STAGES if is_wide else 1
    scratch = _Scratch(
        content=hopper.swizzled((WEIGHERS, ROWS, (dim - KEYS) // WEIGHERS), dtype),
        rotary=hopper.swizzled((ROWS, KEYS), dtype),
        entries=hopper.swizzled((slots, KEYS, dim), dtype),
        narrow=None if is_wide else hopper.tiled_by(KEYS, (STAGES, KEYS, dim), pages.dtype),
        decays=plgpu.SMEM((slots, ROWS), jnp.float32),
        normalisers=plgpu.SMEM((ROWS,), jnp.float32),
        queries_loaded=plgpu.Barrier(num_arrivals=WEIGHERS + 1),
        loaded=plgpu.Barrier(num_barriers=STAGES),
        scored=plgpu.Barrier(num_barriers=slots),
        weighed=plgpu.Barrier(num_arrivals=WEIGHERS, num_barriers=slots),
        finished=plgpu.Barrier(),
    )

    def attend_block(block: Block, scratch: _Scratch) -> None:
        warpgroup, keys = lax.axis_index("warpgroup"), block.find_keys()
        score = functools.partial(_score, block, keys, scratch, scale)
        lax.cond(warpgroup == WEIGHERS, score, lambda: _weigh(block, keys, scratch, warpgroup, interpret))

    return run_blocks(
        attend_block,
        *(queries, pages, table, visible),
        value_dim=dim - KEYS,
        launch=_launch(*count_blocks(queries, pages, table)),
        is_decoding=True,
        interpret=interpret,
        scratch_types={"scratch": scratch},
        num_threads=WEIGHERS + 1,
        thread_name="warpgroup",
        kernel_name="latent_attention",
    )


def _fetch(block: Block, keys: Keys, scratch: _Scratch, step: Any) -> None:
    @pl.when(step < keys.steps)
    def _() -> None:
        smem, stage = scratch.entries if scratch.narrow is None else scratch.narrow, step & (STAGES - 1)
        plgpu.copy_gmem_to_smem(block.entries(keys.first_step + step, 0), smem.at[stage], scratch.loaded.at[stage])


def _score(block: Block, keys: Keys, scratch: _Scratch, scale: float) -> None:
    columns = scratch.content.shape[-1]
    value_dim = WEIGHERS * columns
    pieces = [(scratch.content.at[index], pl.ds(index * columns, columns)) for index in range(WEIGHERS)]
    pieces.append((scratch.rotary, pl.ds(value_dim, KEYS)))
    for step in range(STAGES):
        _fetch(block, keys, scratch, step)
    for rows, own in pieces:
        plgpu.copy_gmem_to_smem(block.queries.at[:, own], rows.at[pl.ds(0, block.rows)], scratch.queries_loaded)
    limits = block.load_limits()
    plgpu.barrier_wait(scratch.queries_loaded)

    def fold_keys(step: jax.Array, softmax: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        stage, slot = step & (STAGES - 1), step & (scratch.entries.shape[0] - 1)
        entries, first_key = scratch.entries.at[slot], (keys.first_step + step) * KEYS
        plgpu.barrier_wait(scratch.loaded.at[stage])
        if scratch.narrow is not None:
            pl.when(step > 0)(lambda: plgpu.barrier_wait(scratch.weighed.at[0]))
            steps.widen(scratch.narrow.at[stage], entries)
            _fetch(block, keys, scratch, step + STAGES)
        scores = steps.matmul(*((rows, entries.at[:, own].transpose((1, 0))) for rows, own in pieces))
        scores = steps.masked(scores * (scale * steps.LOG2_E), limits - first_key)
        weights, decay, top, total = steps.fold_scores(scores, *softmax)

        used = keys.length - first_key
        pl.when(used < KEYS)(lambda: steps.zero_rows_from(entries.at[:, pl.ds(0, value_dim)], used))
        entries[:, pl.ds(value_dim, KEYS)] = weights.astype(entries.dtype)
        scratch.decays[slot] = decay
        plgpu.commit_smem()
        plgpu.barrier_arrive(scratch.scored.at[slot])
        return top, total

    top, total = lax.fori_loop(0, keys.steps, fold_keys, steps.start_softmax())
    scratch.normalisers[...] = steps.normaliser(total)
    plgpu.barrier_arrive(scratch.finished)
    block.lse[...] = steps.log_sum_exp(top, total)
    if scratch.narrow is not None:  # every arrival must be awaited
        pl.when(keys.steps > 0)(lambda: plgpu.barrier_wait(scratch.weighed.at[0]))


def _weigh(block: Block, keys: Keys, scratch: _Scratch, index: jax.Array, interpret: bool) -> None:
    columns = scratch.content.shape[-1]
    own = pl.ds(pl.multiple_of(index * columns, columns), columns)

    def per_row(ref: Any) -> jax.Array:
        return across(plgpu.load(ref, layout=PER_ROW, optimized=False), columns)

    def add_values(step: jax.Array, weighted: jax.Array) -> jax.Array:
        slot = step & (scratch.entries.shape[0] - 1)
        entries = scratch.entries.at[slot]
        plgpu.barrier_wait(scratch.scored.at[slot])
        weights, values = entries.at[:, pl.ds(WEIGHERS * columns, KEYS)], entries.at[:, own]
        weighted = steps.accumulate(weighted * per_row(scratch.decays.at[slot]), weights, values, interpret)
        plgpu.barrier_arrive(scratch.weighed.at[slot])

        @pl.when(scratch.narrow is None and index == 0)
        def refill() -> None:
            plgpu.barrier_wait(scratch.weighed.at[slot])
            _fetch(block, keys, scratch, step + STAGES)

        return weighted

    weighted = lax.fori_loop(0, keys.steps, add_values, steps.zeros(columns))
    plgpu.barrier_wait(scratch.finished)
    staged = scratch.content.at[index]
    staged[...] = (weighted * per_row(scratch.normalisers)).astype(staged.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged.at[pl.ds(0, block.rows)], block.output.at[:, own])
    plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)
