"""What each device of a mesh would hold, worked out from a config alone."""

import collections
import dataclasses
import numbers
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.options import PAGE_SIZE, StepOptions
from jaxinfer.checkpoint.random_weights import ConfigSource, find_config
from jaxinfer.core import display
from jaxinfer.core.devices import MEMORY_FRACTION, explicit_dtype, format_bytes
from jaxinfer.core.limits import MAX_ROWS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.decoding.cache_setup import cache_layout
from jaxinfer.decoding.capacity import check_decode_capacity, chunk_budget
from jaxinfer.models.decoder import Model, model_specs
from jaxinfer.models.weights import device_bytes
from jaxinfer.parallel.experts import buffer_bytes, capacity_for
from jaxinfer.parallel.rules import AXES, RULES, MeshShape, Split
from jaxinfer.speculation.mtp import MTPDrafter
from jaxinfer.speculation.selection import check_num_drafts

USABLE_SHARE = 0.9  # of a device's memory; the rest is for activations and the runtime
JAX_SHARE = 0.96  # what JAX must be allowed, to have room for those activations


@dataclasses.dataclass(frozen=True)
class Replicated:
    name: str
    copies: int
    bytes: int  # on one device
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Placement:
    """What each device of a mesh would hold, from `ji.plan_placement`. It prints as a table.

    Every size is in bytes on one device.

    Attributes:
        mesh: The sizes of the mesh's axes, as text.
        dtype: The dtype and any quantisation, as text.
        device_memory: The memory that was planned for.
        weight_bytes: The size of the weights.
        page_bytes: The size of all the cache's pages.
        state_bytes: The size of the recurrent state of all sequences.
        dispatch_bytes: The size of the buffers that carry tokens to the experts, in the largest step.
        num_pages: The number of pages. Pass it to `LLM` to get this cache.
        max_tokens: The tokens that those pages hold, over all sequences.
        fits: Whether everything fits, with at least a page for each sequence.
        replicated: The arrays of which several devices hold the same copy, the largest first. Each entry has `.name`,
            `.copies`, `.bytes` and `.reason`.
    """

    mesh: str
    dtype: str
    device_memory: int
    weight_bytes: int
    page_bytes: int
    state_bytes: int
    dispatch_bytes: int
    num_pages: int
    max_tokens: int
    fits: bool
    replicated: tuple[Replicated, ...]

    def __repr__(self) -> str:
        lines = [
            self._title,
            *(f"  {name:<17}{size:>10}" for name, size in self._sizes.items()),
            self._verdict,
            *(["Replicated:"] if self.replicated else []),
            *(f"  {r.name}: {r.copies} copies of {format_bytes(r.bytes)}; {r.reason}" for r in self.replicated),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [[each.name, each.copies, format_bytes(each.bytes), each.reason] for each in self.replicated]
        table = display.Table(["replicated", "copies", "each", "reason"], rows, len(rows)) if rows else None
        return display.card(self._title, self._sizes | {"capacity": self._verdict}, table)

    @property
    def _title(self) -> str:
        return f"{self.mesh}; {self.dtype}; on each device of {format_bytes(self.device_memory)}:"

    @property
    def _sizes(self) -> dict[str, str]:
        return {
            "weights": format_bytes(self.weight_bytes),
            "pages": format_bytes(self.page_bytes),
            "recurrent state": format_bytes(self.state_bytes),
            "dispatch buffers": format_bytes(self.dispatch_bytes),
        }

    @property
    def _verdict(self) -> str:
        if not self.fits:
            return f"This does not fit in {USABLE_SHARE:.0%} of a device. Use more devices, or fewer sequences."
        return (
            f"{self.max_tokens:,} tokens fit, in {self.num_pages:,} pages on each device.\n"
            f"To use them, pass that num_pages and, on GPUs, set {MEMORY_FRACTION}={JAX_SHARE}."
        )


def plan_placement(
    config: ConfigSource,
    *,
    ep: int = 1,
    tp: int = 1,
    dcp: int = 1,
    dtype: Any = "bfloat16",
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    device_memory: float = 80e9,
    max_num_seqs: int = 64,
    max_num_batched_tokens: int | None = None,
    max_dispatch_tokens_per_rank: int | None = None,
    page_size: int = PAGE_SIZE,
    num_pages: int | None = None,
    num_speculative_tokens: int = 0,
) -> Placement:
    """Works out what each device of a mesh would hold, and how many tokens would fit. It needs no devices or weights.

    Args:
        config: Whatever `ji.random_model` takes: a preset, a dict, a config file, a folder or a Hub id.
        ep, tp, dcp: The sizes of the mesh's axes, as in `ji.make_mesh`.
        dtype: "float32", "bfloat16" or "float16".
        quantization: "fp8", "int8", "int4" or "none". The default is what the config declares.
        kv_cache_dtype: "auto" caches keys and values in the model's dtype, and "fp8" in one byte each.
        device_memory: The bytes of one device. A tenth of them is kept back for activations.
        max_num_seqs: The most sequences that run at once.
        max_num_batched_tokens, max_dispatch_tokens_per_rank: They bound the largest step, and so the experts' buffers,
            as in `LLM`.
        page_size: The number of tokens in a page of the cache.
        num_pages: The number of pages in the cache. By default they fill what is left of the device.
        num_speculative_tokens: The drafts in each step. As in `LLM`, a multi-token prediction head counts only when
            there are some.

    Returns:
        A `Placement`, which prints as a table.

    Example:
        >>> ji.plan_placement("Qwen3.5-397B-A17B", ep=8, device_memory=80e9).fits
        False
        >>> ji.plan_placement("Qwen3.5-397B-A17B", ep=8, tp=2, device_memory=80e9).fits
        True
    """
    if not (isinstance(device_memory, numbers.Real) and 0 < float(device_memory) < 2**62):
        raise ValueError(f"device_memory={quoted(device_memory)} must be a positive number of bytes, such as 80e9.")
    num_seqs, num_drafts = (
        check_count("max_num_seqs", max_num_seqs, maximum=MAX_ROWS),
        check_num_drafts(num_speculative_tokens),
    )
    model = find_config(config, quantization)
    model = model if num_drafts else dataclasses.replace(model, mtp=None)
    mesh, dtype = MeshShape(ep, tp, dcp), explicit_dtype(dtype)
    options = StepOptions(model.hidden_size, dtype, "gpu", mesh, page_size, kv_cache_dtype=kv_cache_dtype)
    specs = model_specs(model, mesh)
    layout = cache_layout(
        model, options, num_seqs, model.max_model_len, num_pages, MTPDrafter() if num_drafts else None
    )
    check_decode_capacity(model, options, num_seqs, max_dispatch_tokens_per_rank, num_drafts)

    chunk = chunk_budget(model, options, max_num_batched_tokens, max_dispatch_tokens_per_rank)
    step_tokens = max(num_seqs * (num_drafts + 1), chunk)
    top_k = max((layer.top_k for layer in model.mixtures), default=0)
    dispatch = top_k and buffer_bytes(capacity_for(step_tokens, ep), ep, top_k, model.hidden_size * dtype.itemsize)
    weights, state = device_bytes(specs, dtype), dataclasses.replace(layout, num_pages=0).device_bytes
    page = dataclasses.replace(layout, num_pages=1).device_bytes - state
    spare = int(USABLE_SHARE * device_memory) - weights - state - dispatch
    num_pages = num_pages or max(0, spare // page if page else layout.num_seqs * model.max_model_len // page_size)
    return Placement(
        mesh=mesh.describe(),
        dtype=f"{model.quantization} with {dtype.name}" if model.quantization else dtype.name,
        device_memory=int(device_memory),
        weight_bytes=weights,
        page_bytes=num_pages * page,
        state_bytes=state,
        dispatch_bytes=dispatch,
        num_pages=num_pages,
        max_tokens=num_pages * page_size * dcp,
        fits=num_pages >= max_num_seqs and num_pages * page <= spare,
        replicated=_replicated(specs, dataclasses.replace(layout, num_pages=num_pages), dtype),
    )


def _replicated(specs: Model, layout: CacheLayout, dtype: jnp.dtype) -> tuple[Replicated, ...]:
    mesh = layout.options.mesh
    sizes: dict[tuple[str, int, str], int] = collections.defaultdict(int)
    for name, splits, size in _arrays(specs, layout, dtype):
        copies = mesh.size
        for split in splits:
            copies //= split.ways
        if copies > 1:
            sizes[name, copies, _reason(splits, mesh)] += size
    entries = (Replicated(name, copies, size, reason) for (name, copies, reason), size in sizes.items())
    return tuple(sorted(entries, key=lambda entry: -entry.bytes))


def _arrays(specs: Model, layout: CacheLayout, dtype: jnp.dtype) -> Iterator[tuple[str, list[Split], int]]:
    for spec in jax.tree.leaves(specs):
        splits = [split for split in spec.splits if split]
        names = (re.sub(r"^model\.(layers\.\d+\.)?|\.weight$", "", piece.tensor) for piece in spec.pieces)
        name = ", ".join(dict.fromkeys(names)) if splits else "norms, routers and output biases"
        yield name, splits, device_bytes(spec, dtype)
    for group in layout.pool_specs:
        yield f"{layout.group_names[group]} cache", group.distinct_splits(), layout.pool_size(group) * group.block_bytes


def _reason(splits: list[Split], mesh: MeshShape) -> str:
    if not splits:
        return "every device needs them whole"
    unused = [axis for axis in AXES if mesh.ways([axis]) > 1 and not any(axis in split.axes for split in splits)]
    split = splits[-1]
    what = f"{split.count} {'key heads' if split.of_keys else split.name}"
    if not {*unused} & {*RULES.get(split.name, AXES)}:
        return f"{split.name} are never split over {mesh.describe(unused)}"
    if any(split.local % mesh.ways([axis]) == 0 for axis in unused):
        return f"over {mesh.describe(unused)}, its {what} would not fall into whole groups of a key head"
    return f"{what} do not divide {'further ' if split.axes else ''}over {mesh.describe(unused)}"
