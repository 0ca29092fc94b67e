"""What a model needs before its first step: a cache, and a back end for each hot op."""

from collections.abc import Mapping

from jaxinfer.cache.groups import Cache, CacheLayout
from jaxinfer.cache.specs import CacheOptions
from jaxinfer.devices import check_fits, device_of
from jaxinfer.kernels import KernelReport, KernelRequest
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.validation import check_count, is_traced

PAGE_SIZE = 64


def init_cache(
    model: Model, *, num_seqs: int, max_model_len: int, page_size: int = PAGE_SIZE, num_pages: int | None = None
) -> Cache:
    """An empty cache for `num_seqs` sequences of up to `max_model_len` tokens.

    They share `num_pages` pages of `page_size` tokens. By default all of them can reach the maximum length at once.
    """
    layout = cache_layout(model, num_seqs, max_model_len, page_size, num_pages)
    check_cache_fits(model, layout, "Lower num_seqs, max_model_len or num_pages.")
    return layout.empty_cache()


def select_kernels(model: Model, *, kernels: KernelRequest = "auto", page_size: int = PAGE_SIZE) -> KernelReport:
    """Which back end each of the model's hot ops gets, and why.

    `kernels` is "auto", "plain", "pallas" (an error where a kernel cannot run) or "interpret" (the kernels in Pallas's
    interpreter), or a dict from op names to those, with "auto" for the ops that it leaves out.
    """
    options = _cache_options(model, page_size)
    mixers = {mixer.kernel_op: mixer for mixer in model.config.mixers}
    requests = kernels if isinstance(kernels, Mapping) else dict.fromkeys(mixers, kernels)
    for op in requests.keys() - mixers.keys():
        raise ValueError(f"kernels names the op {op!r}, and this model's ops are: {', '.join(mixers)}.")
    device = device_of(model.embedding)
    return KernelReport(tuple(mixers[op].select_kernel(requests.get(op, "auto"), device, options) for op in mixers))


def cache_layout(model: Model, num_seqs: int, max_model_len: int, page_size: int, num_pages: int | None) -> CacheLayout:
    options = _cache_options(model, page_size)
    if check_count("max_model_len", max_model_len) > model.config.max_model_len:
        raise ValueError(f"max_model_len={max_model_len} is more than this model's {model.config.max_model_len}.")
    return CacheLayout(
        layer_specs=[mixer.cache_spec(options) for mixer in model.config.mixers],
        num_seqs=check_count("num_seqs", num_seqs),
        max_model_len=int(max_model_len),
        page_size=options.page_size,
        num_pages=None if num_pages is None else check_count("num_pages", num_pages),
    )


def check_cache_fits(model: Model, layout: CacheLayout, advice: str) -> None:
    if not is_traced(model.embedding):  # a traced program may be compiled for another machine
        check_fits("The cache", layout.nbytes, device_of(model.embedding), advice)


def check_cache_suits(model: Model, cache: Cache) -> None:
    if not isinstance(cache, Cache):
        raise ValueError(f"cache must come from ji.init_cache, not be a {type(cache).__name__}.")
    options = _cache_options(model, cache.page_size)
    held = {layer: group.spec for group in cache.groups.values() for layer in group.pools}
    if held != {layer: mixer.cache_spec(options) for layer, mixer in enumerate(model.config.mixers)}:
        raise ValueError("This cache was made for another model, dtype or device. Make one with ji.init_cache(model).")


def _cache_options(model: Model, page_size: int) -> CacheOptions:
    check_model(model)
    return CacheOptions(check_count("page_size", page_size), model.dtype, device_of(model.embedding).platform)
