"""Deals attention out to a GPU's thread blocks, and joins their results.

A thread block takes up to 64 query rows of one KV head (tokens x the head's query group) and a share of their keys.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas import hopper
from kernels_pallas.paged_attention import mosaic_gpu_merge
from kernels_pallas.paged_attention.merge import merge_parts
from kernels_pallas.paged_attention.mosaic_gpu_steps import KEYS, PER_ROW, ROWS, for_each_row

RESTART_KEYS = 256  # going on to a second tile costs a block about as much as this many keys


@dataclasses.dataclass(frozen=True)
class Launch:
    splits: int  # thread blocks that share one sequence's keys
    stages: int  # steps of keys and values in flight
    # Tiles start in order of length, longest first, so that no long one is left running alone at the end.
    sort: bool = False
    # Order is no help where all blocks start at once. There a long tile's blocks go on to a short tile, whose own
    # blocks exit and leave their share of the bandwidth to the long ones.
    pair: bool = False
    parts: int = 1  # thread blocks that score the same keys, and each take some columns of the values
    height: int | None = None  # of a block that reads and writes all its rows. Otherwise it copies those in use


class _Operands(NamedTuple):
    queries: Any  # [tiles, kv_heads, row_blocks, rows, dim]
    pages: Any
    table: Any
    visible: Any  # [tiles, row_blocks, height]
    most_visible: Any  # [tiles, row_blocks]
    sinks: Any


class Block:
    """One thread block's work on one tile, as references to global memory."""

    def __init__(
        self, tile: jax.Array, place: dict[str, Any], operands: _Operands, outputs: Any, lses: Any, splits: int
    ) -> None:
        self.split, self.head, self.row_block = place["split"], place["head"], place["row_block"]
        self.part = place.get("part", 0)
        self._tile, self._operands, self._splits = tile, operands, splits
        # The other rows of a block hold junk, see no key and are never stored.
        self.rows = pl.cdiv(operands.queries.shape[-2], 8) * 8
        where, in_block = (tile, self.head, self.row_block), hopper.padded_rows(self.rows, self.head)
        self.queries = operands.queries.at[*where, in_block]
        self.output, self.lse = outputs.at[self.split, *where, in_block], lses.at[self.split, *where]

    def find_keys(self) -> "Keys":
        length = self._operands.most_visible[self._tile, self.row_block]
        all_steps = lax.div(length + (KEYS - 1), KEYS)
        share = lax.div(all_steps + (self._splits - 1), self._splits)
        first_step = self.split * share
        return Keys(length, first_step, jnp.maximum(jnp.minimum(share, all_steps - first_step), 0))

    def load_limits(self, layout: Any = PER_ROW) -> jax.Array:
        """How many of the tile's keys each row sees."""
        return plgpu.load(self._operands.visible.at[self._tile, self.row_block], layout=layout, optimized=False)

    def load_sinks(self, group: int, layout: Any = PER_ROW) -> jax.Array:
        """Each row's, which only the first split counts. Laying them out beforehand would cost every layer a launch."""
        (height,) = self.lse.shape
        row = plgpu.broadcasted_iota(jnp.int32, (height,), 0, layout=layout) + self.row_block * height
        member, sinks = lax.rem(row, group), for_each_row(-jnp.inf, height, layout)
        for each in range(group):
            sink = jnp.where(self.split == 0, self._operands.sinks[self.head * group + each], -jnp.inf)
            sinks = jnp.where(member == each, sink, sinks)
        return sinks

    def entries(self, step: jax.Array, half: int) -> Any:
        """The keys or the values of one of the tile's steps."""
        pages = self._operands.pages
        steps_per_page = pages.shape[3] // KEYS
        page = self._operands.table[self._tile, lax.div(step, steps_per_page)]
        return pages.at[page, half, self.head, pl.ds(lax.rem(step, steps_per_page) * KEYS, KEYS)]


class Keys(NamedTuple):
    length: jax.Array  # the most that any of the block's rows sees
    first_step: jax.Array  # of the block's split
    steps: jax.Array


def count_blocks(queries: jax.Array, pages: jax.Array, table: jax.Array, height: int = ROWS) -> tuple[int, int]:
    """The thread blocks before any split, and the most steps that one of them can have."""
    tiles, kv_heads, rows, _ = queries.shape
    return tiles * kv_heads * pl.cdiv(rows, height), table.shape[1] * pages.shape[3] // KEYS


def run_blocks(
    body: Callable[..., None],
    queries: Float[Array, "tiles kv_heads rows dim"],
    pages: Shaped[Array, "pages halves kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles rows"],
    sinks: Float[Array, " heads"] | None = None,
    *,
    value_dim: int,
    launch: Launch,
    is_decoding: bool,
    interpret: bool,
    **kernel_options: Any,
) -> tuple[Float[Array, "tiles kv_heads rows value_dim"], Float[Array, "tiles kv_heads rows"]]:
    """Calls `body` with each `Block` and the scratch memory."""
    tiles, kv_heads, rows, dim = queries.shape
    height = launch.height or ROWS
    row_blocks = pl.cdiv(rows, height)
    if row_blocks == 1 and not launch.height:
        queries = hopper.pad_rows(queries, interpret)
    else:
        queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -rows % height), (0, 0)))
    queries = queries.reshape(tiles, kv_heads, row_blocks, -1, dim)
    visible = jnp.pad(visible, ((0, 0), (0, row_blocks * height - rows))).reshape(tiles, row_blocks, height)

    most_visible = visible.max(axis=-1)
    # Like all that follows from the positions alone, this is computed once for all layers.
    ranking = lax.sort_key_val(most_visible.max(axis=-1), jnp.arange(tiles, dtype=jnp.int32)) if launch.sort else ()

    blocks = (launch.splits, tiles, kv_heads, row_blocks)
    axes = {"split": launch.splits, "tile": tiles, "head": kv_heads, "row_block": row_blocks}
    if launch.parts > 1:
        axes["part"] = launch.parts
    if launch.sort:  # blocks start in the grid's order
        axes = {"tile": tiles} | axes
    outputs, lses = plgpu.kernel(
        functools.partial(_choose_tiles, body, launch, tuple(axes)),
        out_type=(
            jax.ShapeDtypeStruct((*blocks, queries.shape[-2], value_dim), queries.dtype),
            jax.ShapeDtypeStruct((*blocks, height), jnp.float32),
        ),
        grid=tuple(axes.values()),
        grid_names=tuple(axes),
        **kernel_options,
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=2048 * (height < ROWS)),
    )(_Operands(queries, pages, table, visible, most_visible, sinks), ranking)
    outputs, lses = outputs.reshape(*blocks[:3], -1, value_dim), lses.reshape(*blocks[:3], -1)
    if is_decoding and mosaic_gpu_merge.suits(launch.splits):
        return mosaic_gpu_merge.merge_splits(outputs, lses, rows, interpret=interpret)
    return merge_parts(outputs[:, :, :, :rows], lses[:, :, :, :rows])


def _choose_tiles(
    body: Callable[..., None],
    launch: Launch,
    axes: tuple[str, ...],
    operands: _Operands,
    ranking: Any,
    outputs: Any,
    lses: Any,
    **scratch: Any,
) -> None:
    place = {axis: lax.axis_index(axis) for axis in axes}
    rank = place["tile"]

    def attend(tile: jax.Array) -> None:
        body(Block(tile, place, operands, outputs, lses, launch.splits), **scratch)

    if not launch.sort:
        attend(rank)
        return
    lengths, order = ranking  # [tiles], shortest first
    last = order.shape[0] - 1
    own = order[last - rank]
    if not launch.pair:
        attend(own)
        return

    # The n-th longest takes on the n-th shortest if the two together are hardly longer than the longest of all.
    partner, longest = order[rank], lengths[last]
    together = lengths[last - rank] + RESTART_KEYS + lengths[rank]
    paired = (together <= longest + lax.div(longest, 16)) & (2 * rank != last)

    @pl.loop(0, jnp.where(paired, jnp.where(2 * rank < last, 2, 0), 1))
    def _(index: jax.Array) -> None:
        attend(jnp.where(index == 0, own, partner))
