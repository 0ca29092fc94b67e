"""Each sequence's blocks, on each DCP rank."""

import collections
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jaxinfer.api.generate import Generation
from jaxinfer.api.llm import LLM, engine_occupancy
from jaxinfer.cache.groups import Cache
from jaxinfer.cache.occupancy import Occupancy, cache_occupancy
from jaxinfer.viz.canvas import LABEL_CHARACTERS, LIMIT, add_legend, colour, faded, ink, new_picture, on_host, set_title

ROW_HEIGHT = 0.26  # inches
MIN_COLUMNS, MAX_LABELLED = 8, 32  # with more rows or columns than the latter, cells merge into bars
MAX_SLOT_ROWS = 8  # the height of a crowded panel of slots, which has little to show
_CELL = np.dtype(
    [(name, int) for name in ("owner", "row", "column", "block")] + [("fill", float), ("shared", bool), ("ahead", bool)]
)


def plot_pages(source: Cache | Generation | LLM) -> Figure:
    """Draws which blocks of the cache each sequence holds.

    There is a panel for each group of the cache, a row for each sequence and `dcp` rank, and a cell for each block. A
    cell has its block's number, and is filled as far as that rank has tokens in it. Marks show the blocks that are
    shared, those that the prefix cache keeps, and those that are held for positions ahead.

    Args:
        source: A `Cache`, a `Generation` or an `LLM`. An `LLM` shows the requests that are running, so draw it between
            two calls of `LLM.step`, or inside a stream.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128)
        >>> cache, out = ji.prefill(model, cache, [[5, 6, 7], [8, 9]])
        >>> ji.viz.plot_pages(cache).savefig("pages.png")
    """
    groups = _occupancy(source)
    columns = max(MIN_COLUMNS, *(len(owner.blocks) for group in groups for owner in group.owners), 0)
    aligned = columns <= MAX_LABELLED  # on the axis of a long context, a slot would be too narrow to see
    figure, panels = new_picture([ROW_HEIGHT * _height_in_rows(group) for group in groups], sharex=aligned)
    for axes, group in zip(panels, groups, strict=True):
        _draw_group(axes, group, columns if aligned or group.spec.block_tokens else MIN_COLUMNS)
    panels[-1].set_xlabel("column of the block table", fontsize=9)
    marks = {
        "tokens": Patch(facecolor=_tint(0)),
        "shared by several owners": Patch(facecolor="none", edgecolor=ink(), hatch="///"),
        "in the prefix cache": Line2D([], [], color=ink(), marker="o", markersize=3, linestyle=""),
        "lookahead: no token yet": Patch(facecolor="none", edgecolor=LIMIT, linestyle="--"),
    }
    add_legend(figure, list(marks.values()), list(marks))
    return figure


def _tint(owner: int) -> str:
    return faded(colour(owner), 0.45)


def _occupancy(source: object) -> list[Occupancy]:
    if isinstance(source, LLM):
        return engine_occupancy(source)
    cache = source.cache if isinstance(source, Generation) else source
    if not isinstance(cache, Cache):
        raise ValueError(f"plot_pages takes a Cache, a Generation or an LLM, not a {type(source).__name__}.")
    on_host("cache.lengths", cache.lengths, 1)
    return cache_occupancy(cache)


def _height_in_rows(group: Occupancy) -> int:
    num_rows = len(group.owners) * group.spec.dcp_size
    if num_rows <= MAX_LABELLED:
        return max(1, num_rows)
    return MAX_LABELLED if group.spec.block_tokens else MAX_SLOT_ROWS


def _cells(group: Occupancy) -> np.ndarray:
    spec, holders = group.spec, collections.Counter(block for owner in group.owners for block in owner.blocks)
    cells = []
    for index, (_, length, blocks) in enumerate(group.owners):
        needed = spec.blocks_for(length)
        for (rank, column), fill in np.ndenumerate(spec.fill(length, len(blocks))):
            block = blocks[column]
            cells.append(
                (index, index * spec.dcp_size + rank, column, block, fill, holders[block] > 1, column >= needed)
            )
    return np.array([cell for cell in cells if cell[3] >= 0], _CELL)


def _draw_group(axes: Axes, group: Occupancy, columns: int) -> None:
    spec, cells = group.spec, _cells(group)
    num_rows = len(group.owners) * spec.dcp_size
    roomy = max(num_rows, columns) <= MAX_LABELLED
    numbered = roomy and columns * (len(str(cells["block"].max(initial=0))) + 1) <= LABEL_CHARACTERS
    width = 0.92 if columns <= MAX_LABELLED else 1  # gaps of less than a pixel would show as false stripes

    def add(name: str, chosen: np.ndarray, widths: np.ndarray | float = 1.0, **style: Any) -> None:
        left, top, right = chosen["column"] - width / 2, chosen["row"] - 0.42, chosen["column"] + width * (widths - 0.5)
        corners = np.array([[left, top], [right, top], [right, top + 0.84], [left, top + 0.84]]).transpose(2, 0, 1)
        axes.add_collection(PolyCollection(list(corners), gid=name, **style))

    tints = [_tint(owner) for owner in cells["owner"]]
    outlines = 0.8 * (cells["fill"] > 0) * (width == 1)  # so that a block of less than a pixel still shows
    add("tokens", cells, cells["fill"], facecolors=tints, edgecolors=tints, linewidths=outlines if len(cells) else 0)
    add("shared", cells[cells["shared"]], facecolors="none", edgecolors=to_rgba(ink(), 0.4), linewidths=0, hatch="///")
    add("held", cells[~cells["ahead"]], facecolors="none", edgecolors=ink(), linewidths=0.6 * roomy)
    add("lookahead", cells[cells["ahead"]], facecolors="none", edgecolors=LIMIT, linestyles="--", linewidths=1.1)
    pinned = cells[group.pinned[cells["block"]]]
    axes.plot(pinned["column"] + 0.33, pinned["row"] - 0.18, "o", color=ink(), markersize=3 if roomy else 0.6)
    for cell in cells if numbered else ():
        axes.text(cell["column"], cell["row"], str(cell["block"]), ha="center", va="center_baseline", fontsize=8)

    names = [owner.name + f", rank {r}" * (spec.dcp_size > 1) for owner in group.owners for r in range(spec.dcp_size)]
    height = _height_in_rows(group)
    every = spec.dcp_size * -(-num_rows // (height * spec.dcp_size)) if num_rows > height else 1
    axes.set_yticks(range(0, num_rows, every), names[::every] or None)
    axes.set(xlim=(-0.55 - columns / 500, columns - 0.45), ylim=(max(1, num_rows) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
    if not num_rows:
        axes.text(-0.46, 0, "no request is running", va="center", fontsize=8, color=ink())

    held = np.unique(cells["block"])
    block = f"blocks of {spec.block_tokens} tokens" if spec.block_tokens else "slots"
    cached = f", and {count} more cached" if (count := group.pinned.sum() - group.pinned[held].sum()) else ""
    set_title(
        axes, f"{group.name}, DCP size {spec.dcp_size}: {len(held)} of {len(group.pinned)} {block} in use{cached}"
    )
