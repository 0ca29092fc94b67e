"""Paged attention for Hopper GPUs, in Mosaic GPU.

A thread block takes up to 64 query rows of one KV head (tokens x the head's query group) and streams its share of
the keys and values through shared memory. One body is launched in two ways:

- decoding has few rows, which include a verification's several queries, and splits the keys to fill the card;
- prefill, where `mosaic_gpu_prefill` does not suit, has many blocks of rows, each with its own causal limit.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas import hopper
from kernels_pallas.paged_attention import mosaic_gpu_merge
from kernels_pallas.paged_attention.layout import page_dtype
from kernels_pallas.paged_attention.merge import LOWEST_SCORE, merge_parts

ROWS = hopper.WGMMA_ROWS  # of queries, in one block
KEYS = 64  # keys per step of the loop
STRIP = 128  # columns of FP8 widened at a time
RESTART_KEYS = 256  # going on to a second tile costs a block about as much as this many keys

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, largest score, sum of weights


@dataclasses.dataclass(frozen=True)
class Launch:
    splits: int  # thread blocks that share one sequence's keys
    stages: int  # steps of keys and values in flight
    # Tiles start in order of length, longest first, so that no long one is left running alone at the end.
    sort: bool = False
    # Order is no help where all blocks start at once. There a long tile's blocks go on to a short tile, whose own
    # blocks exit and leave their share of the bandwidth to the long ones.
    pair: bool = False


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


def attend(
    queries: Float[Array, "tiles kv_heads rows dim"],
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles rows"],
    scale: float,
    *,
    interpret: bool = False,
    launch: Launch | None = None,
) -> tuple[Float[Array, "tiles kv_heads rows dim"], Float[Array, "tiles kv_heads rows"]]:
    """Each row attends to the first `visible` tokens in its tile's pages."""
    tiles, kv_heads, rows, dim = queries.shape
    dtype, cached = queries.dtype, page_dtype(pages, queries.dtype)
    if cached.itemsize == 1 and dtype != jnp.float16:  # FP8 widens to that in one instruction, and to bfloat16 in four
        output, lse = attend(
            queries.astype(jnp.float16), pages, table, visible, scale, interpret=interpret, launch=launch
        )
        return output.astype(dtype), lse
    row_blocks = pl.cdiv(rows, ROWS)
    if launch is None:
        plan = _decode_launch if row_blocks == 1 else _prefill_launch
        launch = plan(tiles * kv_heads * row_blocks, dim, table.shape[1] * pages.shape[3] // KEYS)

    if row_blocks == 1:
        queries = hopper.pad_rows(queries, interpret)
    else:
        queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -rows % ROWS), (0, 0)))
    queries = queries.reshape(tiles, kv_heads, row_blocks, -1, dim)
    visible = jnp.pad(visible, ((0, 0), (0, row_blocks * ROWS - rows))).reshape(tiles, row_blocks, ROWS)

    most_visible = visible.max(axis=-1)
    # Like all that follows from the positions alone, this is computed once for all layers.
    ranking = lax.sort_key_val(most_visible.max(axis=-1), jnp.arange(tiles, dtype=jnp.int32)) if launch.sort else ()

    parts = (launch.splits, tiles, kv_heads, row_blocks)
    axes = {"split": launch.splits, "tile": tiles, "head": kv_heads, "row_block": row_blocks}
    if launch.sort:  # blocks start in the grid's order
        axes = {"tile": tiles} | axes
    outputs, lses = plgpu.kernel(
        functools.partial(_kernel, scale=scale, launch=launch, interpret=interpret),
        out_type=(
            jax.ShapeDtypeStruct((launch.splits, *queries.shape), dtype),
            jax.ShapeDtypeStruct((*parts, ROWS), jnp.float32),
        ),
        scratch_types={
            "row_smem": hopper.swizzled((ROWS, dim), dtype),
            "key_smem": hopper.tiled_by(dim, (launch.stages, KEYS, dim), cached),
            "value_smem": hopper.tiled_by(dim, (launch.stages, KEYS, dim), cached),
            "wide_smem": None if cached == dtype else hopper.swizzled((KEYS, dim), dtype),
            "lse_smem": plgpu.SMEM((ROWS,), jnp.float32),
            "rows_ready": plgpu.Barrier(),
            "keys_ready": plgpu.Barrier(num_barriers=launch.stages),
            "values_ready": plgpu.Barrier(num_barriers=launch.stages),
        },
        grid=tuple(axes.values()),
        grid_names=tuple(axes),
        kernel_name="paged_attention",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(
        queries,
        lax.bitcast_convert_type(pages, cached),
        table,
        visible,
        most_visible,
        *ranking,
    )
    outputs, lses = outputs.reshape(*parts[:3], -1, dim), lses.reshape(*parts[:3], -1)
    if row_blocks == 1 and mosaic_gpu_merge.suits(launch.splits, dim):
        return mosaic_gpu_merge.merge_splits(outputs, lses, rows, interpret=interpret)
    return merge_parts(outputs[:, :, :, :rows], lses[:, :, :, :rows])


def _kernel(*refs: Any, launch: Launch, **options: Any) -> None:
    """Chooses the block's tiles."""
    place = tuple(map(lax.axis_index, ("split", "head", "row_block")))
    rank = lax.axis_index("tile")
    attend_tile: Callable[..., None] = functools.partial(_attend_tile, launch=launch, **options)
    if not launch.sort:
        attend_tile(rank, place, *refs)
        return
    *inputs, lengths, order, outputs, lses = refs  # lengths and order are [tiles], shortest first
    last = order.shape[0] - 1
    own = order[last - rank]
    if not launch.pair:
        attend_tile(own, place, *inputs, outputs, lses)
        return

    # The n-th longest takes on the n-th shortest if the two together are hardly longer than the longest of all.
    partner, longest = order[rank], lengths[last]
    together = lengths[last - rank] + RESTART_KEYS + lengths[rank]
    paired = (together <= longest + lax.div(longest, 16)) & (2 * rank != last)

    @pl.loop(0, jnp.where(paired, jnp.where(2 * rank < last, 2, 0), 1))
    def _(index: jax.Array) -> None:
        attend_tile(jnp.where(index == 0, own, partner), place, *inputs, outputs, lses)


def _attend_tile(
    tile: jax.Array,
    place: tuple[jax.Array, ...],
    queries: Any,
    pages: Any,
    table: Any,
    visible: Any,
    most_visible: Any,
    outputs: Any,
    lses: Any,
    *,
    row_smem: Any,
    key_smem: Any,
    value_smem: Any,
    wide_smem: Any,
    lse_smem: Any,
    rows_ready: Any,
    keys_ready: Any,
    values_ready: Any,
    scale: float,
    launch: Launch,
    interpret: bool,
) -> None:
    split, head, row_block = place
    dim, moved_rows = queries.shape[-1], pl.cdiv(queries.shape[-2], 8) * 8
    in_block = hopper.padded_rows(moved_rows, head)
    steps_per_page = pages.shape[3] // KEYS
    per_row = plgpu.Layout.WGMMA.reduce(1)
    moved = row_smem.at[pl.ds(0, moved_rows)]  # the other rows hold junk, see no key and are never stored
    plgpu.copy_gmem_to_smem(queries.at[tile, head, row_block, in_block], moved, rows_ready)

    num_keys = most_visible[tile, row_block]
    all_steps = lax.div(num_keys + (KEYS - 1), KEYS)
    share = lax.div(all_steps + (launch.splits - 1), launch.splits)
    first_step = split * share
    steps = jnp.maximum(jnp.minimum(share, all_steps - first_step), 0)

    def fetch(step: Any, stage: Any, half: int) -> None:
        smem, ready = ((key_smem, keys_ready), (value_smem, values_ready))[half]

        @pl.when(step < steps)
        def _() -> None:
            page = table[tile, lax.div(first_step + step, steps_per_page)]
            in_page = pl.ds(lax.rem(first_step + step, steps_per_page) * KEYS, KEYS)
            plgpu.copy_gmem_to_smem(pages.at[page, half, head, in_page], smem.at[stage], ready.at[stage])

    @contextlib.contextmanager
    def operand(step: jax.Array, half: int) -> Iterator[Any]:
        """The step's keys or values. Their stage is refilled as soon as it is free."""
        stage = lax.rem(step, launch.stages)
        smem, ready = ((key_smem, keys_ready), (value_smem, values_ready))[half]
        plgpu.barrier_wait(ready.at[stage])
        if wide_smem is None:
            yield smem.at[stage]
            fetch(step + launch.stages, stage, half)
            return
        # wgmma takes both of its operands in one dtype. Keys and values share a buffer, so that two blocks fit.
        for column in range(0, dim, STRIP):  # narrow strips spare the registers
            columns = pl.ds(column, min(dim, STRIP))
            narrow = plgpu.load(smem.at[stage, :, columns], layout=plgpu.Layout.WGMMA_UPCAST_2X)
            wide_smem[:, columns] = hopper.widened(narrow, wide_smem.dtype)
        plgpu.commit_smem()
        fetch(step + launch.stages, stage, half)
        yield wide_smem

    for stage in range(launch.stages):
        fetch(stage, stage, 0)
        fetch(stage, stage, 1)
    row_limit = plgpu.load(visible.at[tile, row_block], layout=per_row, optimized=False)
    plgpu.barrier_wait(rows_ready)

    def fold_keys(step: jax.Array, softmax: _Softmax) -> _Softmax:
        weighted, top, total = softmax
        first_key = (first_step + step) * KEYS

        with operand(step, 0) as keys:
            scores = matmul(row_smem, keys.transpose((1, 0))) * (scale * math.log2(math.e))
        key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
        scores = jnp.where(key < across(row_limit - first_key, KEYS), scores, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=1))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - across(new_top, KEYS))
        total = total * decay + weights.sum(axis=1)

        with operand(step, 1) as values:
            pl.when(num_keys - first_key < KEYS)(lambda: zero_rows_from(values, num_keys - first_key))
            weighted = accumulate(weighted * across(decay, dim), weights.astype(values.dtype), values, interpret)
        return weighted, new_top, total

    empty = (
        plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full((ROWS,), LOWEST_SCORE, jnp.float32), per_row),
        plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), per_row),
    )
    weighted, top, total = lax.fori_loop(0, steps, fold_keys, empty)

    row_smem[...] = (weighted * across(1 / jnp.maximum(total, 1e-30), dim)).astype(row_smem.dtype)
    lse_smem[...] = top * math.log(2) + jnp.log(total)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(moved, outputs.at[split, tile, head, row_block, in_block])
    plgpu.copy_smem_to_gmem(lse_smem, lses.at[split, tile, head, row_block])
    plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)


def across(per_row: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (ROWS, columns), [0])


def zero_rows_from(values: Any, first_unused: jax.Array) -> None:
    """Unused slots may hold NaN, which a weight of 0 would not hide. Narrow strips spare the registers."""
    for column in range(0, values.shape[1], 64):
        strip = values.at[:, pl.ds(column, 64)]
        row = plgpu.broadcasted_iota(jnp.int32, strip.shape, 0, layout=plgpu.Layout.WGMMA)
        strip[...] = jnp.where(row < first_unused, strip[...], 0)
    plgpu.commit_smem()


def matmul(left: Any, right: Any) -> jax.Array:
    def run(accumulator: Any) -> jax.Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(run, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def accumulate(start: jax.Array, left: jax.Array, right: Any, interpret: bool) -> jax.Array:
    """start + left @ right, with `left` in registers and `right` in shared memory."""
    if interpret:  # JAX 0.11's interpreter has neither run_state nor a left operand in registers
        total = start + jnp.dot(left.astype(jnp.float32), right[...].astype(jnp.float32))
        plgpu.commit_smem()  # orders this plain read before the copy that refills the buffer
        return total
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(start))
