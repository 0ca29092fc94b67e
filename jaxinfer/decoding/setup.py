"""What a model needs before its first step: a cache, a back end for each hot op, a drafter and the size of a chunk."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.cache.groups import Cache, CacheLayout, cache_partition, check_is_cache
from jaxinfer.cache.invariants import check_specs
from jaxinfer.cache.specs import DraftAttentionSpec
from jaxinfer.decoding.drafter import MAX_DRAFTS, Drafter
from jaxinfer.decoding.mtp_drafter import MTPDrafter
from jaxinfer.decoding.ngram import NgramDrafter
from jaxinfer.devices import check_fits
from jaxinfer.kernels import KernelReport, KernelRequest, KernelSelectors
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.mtp import mtp_cache_spec
from jaxinfer.models.spmd import model_devices
from jaxinfer.options import PAGE_SIZE, StepOptions
from jaxinfer.parallel.experts import CAPACITY, capacity_for
from jaxinfer.parallel.mesh import mesh_shape
from jaxinfer.validation import check_count, is_integer, is_traced
from kernels_pallas import add_norm, projection

DRAFTER_NAMES = ("auto", "mtp", "ngram")


def init_cache(
    model: Model,
    *,
    num_seqs: int,
    max_model_len: int,
    page_size: int = PAGE_SIZE,
    num_pages: int | None = None,
    dcp_interleave: int = 1,
) -> Cache:
    """An empty cache for `num_seqs` sequences of up to `max_model_len` tokens, on the model's mesh.

    They share `num_pages` pages of `page_size` tokens on each DCP rank. By default all of them can reach the maximum
    length at once. Tokens are dealt to the ranks in runs of `dcp_interleave`.
    """
    options = step_options(model, page_size, dcp_interleave)
    layout = cache_layout(model.config, options, num_seqs, max_model_len, num_pages)
    check_cache_fits(model, layout, "Lower num_seqs, max_model_len or num_pages.")
    return allocate_cache(model, layout)


def select_kernels(model: Model, *, kernels: KernelRequest = "auto", page_size: int = PAGE_SIZE) -> KernelReport:
    """Which back end each of the model's hot ops gets, and why.

    `kernels` is "auto", "plain", "pallas" (an error where a kernel cannot run) or "interpret" (the kernels in Pallas's
    interpreter), or a dict from op names to those, with "auto" for the ops that it leaves out.
    """
    options = step_options(model, page_size)
    shapes: Any = {"dtype": options.dtype, "hidden_size": options.hidden_size}
    selectors: KernelSelectors = {
        "projection": functools.partial(projection.select, **shapes),
        "add_norm": functools.partial(add_norm.select, **shapes),
    }
    for part in (*model.config.mixers, *model.config.feed_forwards):
        selectors |= part.kernel_selectors(options)
    requests = kernels if isinstance(kernels, Mapping) else dict.fromkeys(selectors, kernels)
    for op in requests.keys() - selectors.keys():
        raise ValueError(f"kernels names the op {op!r}, and this model's ops are: {', '.join(selectors)}.")
    if "interpret" in requests.values() and options.mesh.size > 1:
        raise ValueError("Pallas's interpreter cannot run these kernels on several devices. Use kernels='plain'.")
    if requests.get("gated_delta_step") == "plain":  # the mixer's kernel has that step inside it
        requests = {"gated_delta_mixer": "plain", **requests}
    device = model_devices(model)[0]
    return KernelReport(tuple(select(requests.get(op, "auto"), device) for op, select in selectors.items()))


def check_num_drafts(num_drafts: Any) -> int:
    if not is_integer(num_drafts) or not 0 <= num_drafts <= MAX_DRAFTS:
        raise ValueError(f"num_speculative_tokens={num_drafts!r} must be an integer from 0 to {MAX_DRAFTS}.")
    return int(num_drafts)


def select_drafter(model: Model, drafter: Any, num_drafts: Any) -> Drafter | None:
    """None if nothing is to be drafted."""
    check_num_drafts(num_drafts)
    if isinstance(drafter, Drafter):
        _check_own_drafter(drafter)
    elif not isinstance(drafter, str) or drafter not in DRAFTER_NAMES:
        raise ValueError(
            f"drafter={drafter!r} must be {', '.join(map(repr, DRAFTER_NAMES))}, the folder of a trained head, "
            "or an instance of a subclass of ji.Drafter."
        )
    elif drafter == "mtp" and model.mtp is None:
        raise ValueError(
            "drafter='mtp' needs an MTP head, and this model has none. Train one with jaxinfer.training.train_head, "
            "save it with save_head and pass its folder as drafter=; or use drafter='ngram'."
        )
    else:
        drafter = NgramDrafter() if drafter == "ngram" or model.mtp is None else MTPDrafter()
    return drafter if num_drafts else None


def _check_own_drafter(drafter: Drafter) -> None:
    name = type(drafter).__name__
    if type(drafter).propose is Drafter.propose:
        raise ValueError(f"{name} must implement propose(self, context, state).")
    for leaf in jax.tree.leaves(drafter):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ValueError(
                f"{name} has a field that holds a {type(leaf).__name__}. Fields are arrays, unless they are declared "
                "with flax.struct.field(pytree_node=False)."
            )
    for leaf in jax.tree.leaves(jax.eval_shape(lambda drafter: drafter.init_state(3), drafter)):
        if leaf.shape[:1] != (3,):
            raise ValueError(
                f"{name}.init_state(3) has an array of shape {list(leaf.shape)}. Rows must be its first axis."
            )


def step_options(model: Model, page_size: int = PAGE_SIZE, dcp_interleave: int = 1) -> StepOptions:
    check_model(model)
    platform, mesh = model_devices(model)[0].platform, mesh_shape(model.mesh)
    return StepOptions(model.config.hidden_size, model.dtype, platform, mesh, page_size, dcp_interleave)


def cache_layout(
    config: ModelConfig,
    options: StepOptions,
    num_seqs: int,
    max_model_len: int,
    num_pages: int | None = None,
    drafter: Drafter | None = None,
) -> CacheLayout:
    if check_count("max_model_len", max_model_len) > config.max_model_len:
        raise ValueError(f"max_model_len={max_model_len} is more than this model's {config.max_model_len}.")
    specs = [mixer.cache_spec(options) for mixer in config.mixers]
    if config.mtp and isinstance(drafter, MTPDrafter):
        specs.append(mtp_cache_spec(config.mtp, options))
    return CacheLayout(
        layer_specs=tuple(specs),
        num_seqs=check_count("num_seqs", num_seqs),
        max_model_len=int(max_model_len),
        options=options,
        num_pages=None if num_pages is None else check_count("num_pages", num_pages),
    )


def allocate_cache(model: Model, layout: CacheLayout) -> Cache:
    if model.mesh is not None:
        return _allocate_on_mesh(layout, model.mesh)
    with jax.default_device(model_devices(model)[0]):
        return layout.empty_cache()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _allocate_on_mesh(layout: CacheLayout, mesh: Mesh) -> Cache:
    out_specs = cache_partition(jax.eval_shape(layout.empty_cache))
    return jax.shard_map(layout.empty_cache, mesh=mesh, in_specs=(), out_specs=out_specs, check_vma=False)()


def check_cache_fits(model: Model, layout: CacheLayout, advice: str) -> None:
    if not is_traced(model.embedding):  # a traced program may be compiled for another machine
        check_fits("The cache", layout.device_bytes, model_devices(model), advice)


def check_cache_suits(model: Model, cache: Cache, drafter: Drafter | None = None) -> None:
    check_is_cache(cache)
    check_specs(cache)
    options = step_options(model, cache.page_size, cache.options.dcp_interleave)
    held = {layer: group.spec for group in cache.groups.values() for layer in group.pools}
    if drafter is None and DraftAttentionSpec.name in cache.groups:
        raise ValueError("This cache has an MTP head's keys and values, which only ji.generation_step keeps up.")
    if held != dict(enumerate(cache_layout(model.config, options, 1, 1, drafter=drafter).layer_specs)):
        raise ValueError("This cache was made for another model, dtype or mesh. Make one with ji.init_cache(model).")


def chunk_budget(
    config: ModelConfig, options: StepOptions, max_num_batched_tokens: int | None, capacity: int | None
) -> int:
    """The most tokens in a prefill chunk, which shrinks to fit the user's dispatch capacity."""
    budget = 256 if options.platform == "cpu" else 4096
    if max_num_batched_tokens is not None:
        budget = check_count("max_num_batched_tokens", max_num_batched_tokens)
    return min(budget, _dispatchable(config, options, capacity) or budget)


def check_decode_capacity(
    config: ModelConfig, options: StepOptions, num_seqs: int, capacity: int | None, num_drafts: int = 0
) -> None:
    """A decode step cannot shrink, so a capacity too small for it is refused."""
    limit, width = _dispatchable(config, options, capacity), num_drafts + 1
    if limit is not None and num_seqs * width > limit:
        share = capacity_for(num_seqs * width, options.mesh.ep)
        drafts = f" with {num_drafts} drafts each and" if num_drafts else " with"
        fewer = f"decode at most {limit // width} sequences at once (max_num_seqs, in LLM)"
        raise ValueError(
            f"Decoding {num_seqs} sequences{drafts} ep={options.mesh.ep} dispatches {share} tokens on a rank, and "
            f"{CAPACITY}={capacity}. Raise it to {share}, or {fewer if limit >= width else 'draft fewer tokens'}."
        )


def _dispatchable(config: ModelConfig, options: StepOptions, capacity: int | None) -> int | None:
    if capacity is None:
        return None
    limit = check_count(CAPACITY, capacity) * options.mesh.ep
    return limit if config.mixtures else None
