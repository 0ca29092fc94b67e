"""Lays out and allocates a model's cache, and checks that a cache suits a model."""

import functools

import jax
from jax.sharding import Mesh

from jaxinfer.cache.groups import Cache, CacheLayout, cache_partition, check_is_cache
from jaxinfer.cache.invariants import check_specs
from jaxinfer.cache.options import PAGE_SIZE, StepOptions
from jaxinfer.cache.specs import DraftAttentionSpec
from jaxinfer.core.devices import check_fits
from jaxinfer.core.limits import MAX_ROWS
from jaxinfer.core.validation import check_count, is_traced
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.spmd import model_devices
from jaxinfer.parallel.mesh import mesh_shape
from jaxinfer.speculation.drafter import Drafter


def init_cache(
    model: Model,
    *,
    num_seqs: int,
    max_model_len: int,
    page_size: int = PAGE_SIZE,
    num_pages: int | None = None,
    dcp_interleave: int = 1,
    kv_cache_dtype: str = "auto",
) -> Cache:
    """Makes an empty paged cache on the model's devices, for `ji.prefill` and `ji.decode_step` to fill.

    Args:
        model: The `Model` that will use it.
        num_seqs: The number of sequences that it holds.
        max_model_len: The most tokens in one sequence.
        page_size: The number of tokens in a page of the cache.
        num_pages: The number of pages that the sequences share, on each `dcp` rank of a mesh. By default all sequences
            can reach the maximum length at once.
        dcp_interleave: On a mesh that splits the cached tokens over devices (`dcp`), how many consecutive tokens go to
            one device. It must divide `page_size`.
        kv_cache_dtype: "auto" caches keys and values in the model's dtype, and "fp8" in one byte each.

    Returns:
        A `Cache` whose sequences all have length 0.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128)
        >>> cache.lengths.tolist(), list(cache.groups)
        ([0, 0], ['full_attention'])
    """
    options = step_options(model, page_size, dcp_interleave, kv_cache_dtype)
    layout = cache_layout(model.config, options, num_seqs, max_model_len, num_pages)
    check_cache_fits(model, layout, "Lower num_seqs, max_model_len or num_pages.")
    return allocate_cache(model, layout)


def step_options(
    model: Model, page_size: int = PAGE_SIZE, dcp_interleave: int = 1, kv_cache_dtype: str = "auto"
) -> StepOptions:
    check_model(model)
    platform, mesh = model_devices(model)[0].platform, mesh_shape(model.mesh)
    return StepOptions(model.config.hidden_size, model.dtype, platform, mesh, page_size, dcp_interleave, kv_cache_dtype)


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
    specs = config.cache_specs(options)
    specs += drafter._cache_specs(config, options) if drafter is not None else []
    return CacheLayout(
        layer_specs=tuple(specs),
        num_seqs=check_count("num_seqs", num_seqs, maximum=MAX_ROWS),
        max_model_len=int(max_model_len),
        options=options,
        num_pages=None if num_pages is None else check_count("num_pages", num_pages),
        borrowing_layers=config.borrowing_layers,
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
    options = step_options(model, cache.page_size, cache.options.dcp_interleave, cache.options.kv_cache_dtype)
    held = {layer: group.spec for group in cache.groups.values() for layer in group.pools}
    if drafter is None and DraftAttentionSpec.kind in cache.groups:
        raise ValueError("This cache has an MTP head's keys and values, which only ji.generation_step keeps up.")
    layout = cache_layout(model.config, options, 1, 1, drafter=drafter)
    poolless = {layer for group in cache.groups.values() for layer, pool in group.pools.items() if not pool}
    if held != layout.spec_by_layer or poolless != set(layout.borrowing_layers):
        raise ValueError("This cache was made for another model, dtype or mesh. Make one with ji.init_cache(model).")
