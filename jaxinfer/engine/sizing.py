"""Fits the engine's cache to the device, and leaves room for activations and for a second engine."""

import bisect
import dataclasses
from numbers import Real
from typing import Any, NamedTuple

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.options import StepOptions
from jaxinfer.core.devices import default_device, free_memory
from jaxinfer.core.limits import MAX_ROWS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.core.warning import warn
from jaxinfer.decoding.cache_setup import cache_layout, check_cache_fits
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import model_devices, placed_specs
from jaxinfer.models.weights import device_bytes
from jaxinfer.speculation.drafter import Drafter

MEMORY_SHARE = 0.35  # of what is free once the weights are loaded
SERVER_FRACTION = 0.75  # in its place, for a process that does nothing else
CPU_BUDGET = 2**30  # a larger pool takes seconds to clear, and a CPU is slow to fill it
CPU_MIN_TOKENS = 8192
CPU_ROWS, ACCELERATOR_ROWS = 16, 64
DECODE_TOKENS = 256  # in a step. With more, its products are bound by arithmetic, and a larger batch gains little
ROW_TOKENS, ROW_MULTIPLE = 1024, 16  # rows are added in such multiples, while each can have so many tokens
MIN_SNAPSHOTS = 8  # that added rows leave
MIN_LEAD = 2048  # tokens of prefill that a window's pool has room for, beside the window
MIN_WINDOWS = 8  # sequences that it has room for, past the default share of memory if need be
CACHED_SEQS = 4  # the prefix cache has pages for so many, however few may run


class SizeRequest(NamedTuple):
    """None leaves a size to be chosen."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    num_pages: int | None = None
    num_snapshots: int | None = None  # 0 with no prefix cache
    window_pages: int | None = None  # goes with `num_pages`


def check_fraction(fraction: Any) -> None:
    if fraction is not None and (
        isinstance(fraction, bool) or not isinstance(fraction, Real) or not 0 < float(fraction) < 1
    ):
        raise ValueError(f"cache_memory_fraction={quoted(fraction)} must be a number above 0 and below 1.")


def server_fraction() -> float | None:
    """A CPU's memory is not the server's alone."""
    return None if default_device().platform == "cpu" else SERVER_FRACTION


def most_rows(num_drafts: int, max_pass: int | None) -> int:
    """The most rows that an engine on an accelerator gets by default."""
    return max(ACCELERATOR_ROWS, min(DECODE_TOKENS, max_pass or DECODE_TOKENS) // (num_drafts + 1))


def weight_bytes(model: Model) -> int:
    """On one device."""
    return device_bytes(placed_specs(model.config, model.mesh), model.dtype)


def engine_layout(
    model: Model,
    options: StepOptions,
    drafter: Drafter | None,
    request: SizeRequest,
    *,
    owns_weights: bool = False,
    fraction: float | None = None,
    max_rows: int = ACCELERATOR_ROWS,
) -> CacheLayout:
    """The result holds at least one sequence of the maximum length. A `fraction` leaves no room for a second engine."""
    max_model_len, max_num_seqs, num_pages, num_snapshots, window_pages = request
    devices, on_cpu = model_devices(model), options.platform == "cpu"
    block_tokens = options.page_size * options.mesh.dcp
    num_seqs = CPU_ROWS if on_cpu else max_rows if fraction else ACCELERATOR_ROWS
    may_add_rows = max_num_seqs is None and not on_cpu
    if max_num_seqs is not None:
        num_seqs = check_count("max_num_seqs", max_num_seqs, maximum=MAX_ROWS)
    length = model.config.max_model_len if max_model_len is None else max_model_len
    layout = cache_layout(model.config, options, num_seqs, length, num_pages, drafter)
    pages_each = -(-length // block_tokens)

    def size(**changes: int) -> int:
        return dataclasses.replace(layout, **changes).device_bytes  # type: ignore[arg-type]

    known = free_memory(devices)
    free = CPU_BUDGET if known is None else known
    budget = int((fraction or MEMORY_SHARE) * free)
    # A second engine from the same checkpoint loads the weights again. They get room wherever they could fit at all.
    if owns_weights and not fraction and (spare := free - weight_bytes(model)) > free // 8:
        budget = min(budget, spare // 2)
    if on_cpu and not fraction:
        budget = min(budget, max(CPU_BUDGET // len(devices), size(num_pages=-(-CPU_MIN_TOKENS // block_tokens))))
    state_bytes = size(num_seqs=1, num_pages=0)
    asked_pages = num_pages or (0 if max_model_len is None else pages_each)
    for_states = budget // 2
    if fraction:  # what was asked for comes first, though it always leaves the rows what they have by default
        left = budget - size(num_seqs=0, num_pages=asked_pages, num_snapshots=num_snapshots or 0)
        for_states = min(for_states, max(left, min(ACCELERATOR_ROWS * state_bytes, int(MEMORY_SHARE * free) // 2)))
    while max_num_seqs is None and num_seqs > 1 and num_seqs * state_bytes > for_states:
        num_seqs //= 2
    if num_snapshots is None:
        asked = size(num_seqs=num_seqs, num_pages=asked_pages)
        affordable = min(budget, (free - asked) // 2) // 4 // max(1, state_bytes)
        num_snapshots = max(2, min(max(2 * num_seqs, 16), affordable))
    layout = dataclasses.replace(layout, num_snapshots=num_snapshots)
    if num_pages is None:
        counts = range(
            1, ((max_rows if may_add_rows else num_seqs) + CACHED_SEQS * bool(num_snapshots)) * pages_each + 1
        )
        affordable = bisect.bisect_right(counts, budget, key=lambda count: size(num_seqs=num_seqs, num_pages=count))
        needs = [need for need in (pages_each, num_seqs * pages_each) if need <= affordable]
        num_pages = max(_rounded_down(affordable), *needs, 1 if max_model_len is None else pages_each)
        if num_pages > affordable:  # a long sequence was asked for, of which a window holds little
            long = dataclasses.replace(layout, num_seqs=num_seqs, num_pages=num_pages)
            window_pages = _window_pages(long, budget, budget if fraction else int(SERVER_FRACTION * free))
    if max_model_len is None:
        length = min(length, num_pages * block_tokens)
    elif num_pages < pages_each:
        raise ValueError(f"max_model_len={length} needs {pages_each} pages, and num_pages={num_pages}.")

    layout = dataclasses.replace(
        layout, num_seqs=num_seqs, max_model_len=length, num_pages=num_pages, window_pages=window_pages
    )
    if may_add_rows:
        layout = _with_more_rows(layout, max_rows, lends_slots=request.num_snapshots is None)
    if known is None and request.num_pages is None:
        warn(
            f"{devices[0].device_kind} does not say how much memory is free, so the cache has room for only "
            f"{num_pages * block_tokens:,} tokens. Pass num_pages, or unset XLA_PYTHON_CLIENT_ALLOCATOR."
        )
    check_cache_fits(model, layout, "Lower max_model_len, max_num_seqs, num_pages or num_snapshots.")
    return layout


def _window_pages(layout: CacheLayout, budget: int, most_bytes: int) -> int | None:
    """As many as the budget leaves. At least one prompt's need, and within `most_bytes` a few more windows."""
    length, num_pages = layout.max_model_len, layout.num_pages or 0
    windows = [spec for spec in layout.group_names if spec.first_live(length)]
    if not windows:
        return None
    least, each = (max(spec.blocks_for(spec.most_held(length, 0, lead)) for spec in windows) for lead in (MIN_LEAD, 1))

    def within(size: int) -> int:
        counts = range(1, num_pages + 1)
        return bisect.bisect_right(counts, size, key=lambda n: dataclasses.replace(layout, window_pages=n).device_bytes)

    wanted = min(least + (min(MIN_WINDOWS, layout.num_seqs) - 1) * each, _rounded_down(within(most_bytes)))
    return min(num_pages, max(least, wanted, _rounded_down(within(budget))))


def _with_more_rows(layout: CacheLayout, most: int, *, lends_slots: bool) -> CacheLayout:
    """As many as the same pools can serve. A row's recurrent state takes a slot that holds a snapshot until then."""
    for spec in layout.group_names:
        if spec.block_tokens:
            most = min(most, layout.pool_size(spec) // spec.blocks_for(min(ROW_TOKENS, layout.max_model_len)))
        else:
            most = min(most, layout.pool_size(spec) - MIN_SNAPSHOTS if lends_slots else 0)
    if (added := most // ROW_MULTIPLE * ROW_MULTIPLE - layout.num_seqs) <= 0:
        return layout
    lent = 0 if all(spec.block_tokens for spec in layout.group_names) else added
    return dataclasses.replace(layout, num_seqs=layout.num_seqs + added, num_snapshots=layout.num_snapshots - lent)


def _rounded_down(count: int) -> int:
    """Keeps three leading bits, so that a small change in free memory keeps the shapes and their cached programs."""
    step = 1 << max(0, count.bit_length() - 3)
    return count // step * step
