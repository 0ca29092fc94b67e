"""Fits the engine's cache to the device, and leaves room for activations and for a second engine."""

import bisect
import dataclasses
import warnings
from typing import NamedTuple

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.options import StepOptions
from jaxinfer.core.devices import free_memory
from jaxinfer.core.limits import MAX_ROWS
from jaxinfer.core.validation import check_count
from jaxinfer.decoding.cache_setup import cache_layout, check_cache_fits
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import model_devices, placed_specs
from jaxinfer.models.weights import device_bytes
from jaxinfer.speculation.drafter import Drafter

MEMORY_SHARE = 0.35  # of what is free once the weights are loaded
CPU_BUDGET = 2**30  # a larger pool takes seconds to clear, and a CPU is slow to fill it
CPU_MIN_TOKENS = 8192
CACHED_SEQS = 4  # the prefix cache has pages for so many, however few may run


class SizeRequest(NamedTuple):
    """None leaves a size to be chosen."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    num_pages: int | None = None
    num_snapshots: int | None = None  # 0 with no prefix cache


def engine_layout(
    model: Model, options: StepOptions, drafter: Drafter | None, request: SizeRequest, *, owns_weights: bool = False
) -> CacheLayout:
    """The result holds at least one sequence of the maximum length."""
    max_model_len, max_num_seqs, num_pages, num_snapshots = request
    devices, on_cpu = model_devices(model), options.platform == "cpu"
    block_tokens = options.page_size * options.mesh.dcp
    num_seqs = 16 if on_cpu else 64
    if max_num_seqs is not None:
        num_seqs = check_count("max_num_seqs", max_num_seqs, maximum=MAX_ROWS)
    length = model.config.max_model_len if max_model_len is None else max_model_len
    layout = cache_layout(model.config, options, num_seqs, length, num_pages, drafter)
    pages_each = -(-length // block_tokens)

    def size(**changes: int) -> int:
        return dataclasses.replace(layout, **changes).device_bytes  # type: ignore[arg-type]

    known = free_memory(devices)
    free = CPU_BUDGET if known is None else known
    budget = int(MEMORY_SHARE * free)
    # A second engine from the same checkpoint loads the weights again. They get room wherever they could fit at all.
    if owns_weights and (spare := free - device_bytes(placed_specs(model.config, model.mesh), model.dtype)) > free // 8:
        budget = min(budget, spare // 2)
    if on_cpu:
        budget = min(budget, max(CPU_BUDGET // len(devices), size(num_pages=-(-CPU_MIN_TOKENS // block_tokens))))
    state_bytes = size(num_seqs=1, num_pages=0)
    while max_num_seqs is None and num_seqs > 1 and num_seqs * state_bytes > budget // 2:
        num_seqs //= 2
    if num_snapshots is None:
        asked = size(num_seqs=num_seqs, num_pages=num_pages or (0 if max_model_len is None else pages_each))
        affordable = min(budget, (free - asked) // 2) // 4 // max(1, state_bytes)
        num_snapshots = max(2, min(max(2 * num_seqs, 16), affordable))
    layout = dataclasses.replace(layout, num_snapshots=num_snapshots)
    if num_pages is None:
        counts = range(1, (num_seqs + CACHED_SEQS * bool(num_snapshots)) * pages_each + 1)
        affordable = bisect.bisect_right(counts, budget, key=lambda count: size(num_seqs=num_seqs, num_pages=count))
        needs = [need for need in (pages_each, num_seqs * pages_each) if need <= affordable]
        num_pages = max(_rounded_down(affordable), *needs, 1 if max_model_len is None else pages_each)
    if max_model_len is None:
        length = min(length, num_pages * block_tokens)
    elif num_pages < pages_each:
        raise ValueError(f"max_model_len={length} needs {pages_each} pages, and num_pages={num_pages}.")

    layout = dataclasses.replace(layout, num_seqs=num_seqs, max_model_len=length, num_pages=num_pages)
    if known is None and request.num_pages is None:
        warnings.warn(
            f"{devices[0].device_kind} does not say how much memory is free, so the cache has room for only "
            f"{num_pages * block_tokens:,} tokens. Pass num_pages, or unset XLA_PYTHON_CLIENT_ALLOCATOR.",
            stacklevel=3,
        )
    check_cache_fits(model, layout, "Lower max_model_len, max_num_seqs, num_pages or num_snapshots.")
    return layout


def _rounded_down(count: int) -> int:
    """So that small changes in free memory do not change the shapes and miss the compilation cache."""
    step = 1 << max(0, count.bit_length() - 3)
    return count // step * step
