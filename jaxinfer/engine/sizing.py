"""Fits the engine's cache to the device, and leaves room for activations and for a second engine."""

import bisect
import dataclasses

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.decoding.setup import cache_layout, check_cache_fits
from jaxinfer.devices import free_memory
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import model_devices
from jaxinfer.options import StepOptions
from jaxinfer.validation import check_count

MEMORY_SHARE = 0.35  # of what is free once the weights are loaded
CPU_BUDGET = 2**30  # a larger pool takes seconds to clear, and a CPU is slow to fill it
CPU_MIN_TOKENS = 8192


def engine_layout(
    model: Model, options: StepOptions, max_model_len: int | None, max_num_seqs: int | None, num_pages: int | None
) -> CacheLayout:
    """Chooses whatever the user left as None. The result holds at least one sequence of the maximum length."""
    devices, on_cpu = model_devices(model), options.platform == "cpu"
    block_tokens = options.page_size * options.mesh.dcp
    num_seqs = (16 if on_cpu else 64) if max_num_seqs is None else check_count("max_num_seqs", max_num_seqs)
    length = model.config.max_model_len if max_model_len is None else max_model_len
    layout = cache_layout(model.config, options, num_seqs, length, num_pages)
    pages_each = -(-length // block_tokens)

    def size(**changes: int) -> int:
        return dataclasses.replace(layout, **changes).device_bytes  # type: ignore[arg-type]

    budget = int(MEMORY_SHARE * (free_memory(devices) or CPU_BUDGET))
    if on_cpu:
        budget = min(budget, max(CPU_BUDGET // len(devices), size(num_pages=-(-CPU_MIN_TOKENS // block_tokens))))
    if max_num_seqs is None:
        while num_seqs > 1 and size(num_seqs=num_seqs, num_pages=0) > budget // 2:  # recurrent state alone
            num_seqs //= 2
    if num_pages is None:
        counts = range(1, num_seqs * pages_each + 1)
        affordable = bisect.bisect_right(counts, budget, key=lambda count: size(num_seqs=num_seqs, num_pages=count))
        # Rounded, so that small changes in free memory do not change the shapes and miss the compilation cache.
        step = 1 << max(0, affordable.bit_length() - 3)
        num_pages = max(affordable // step * step, 1 if max_model_len is None else pages_each)
    if max_model_len is None:
        length = min(length, num_pages * block_tokens)
    elif num_pages < pages_each:
        raise ValueError(f"max_model_len={length} needs {pages_each} pages, and num_pages={num_pages}.")

    layout = dataclasses.replace(layout, num_seqs=num_seqs, max_model_len=length, num_pages=num_pages)
    check_cache_fits(model, layout, "Lower max_model_len, max_num_seqs or num_pages.")
    return layout
