"""Chooses a back end for each of a model's hot ops."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxinfer.cache.options import PAGE_SIZE, StepOptions
from jaxinfer.core.kernel_report import KernelReport, KernelRequest, KernelSelectors
from jaxinfer.core.quoting import quoted
from jaxinfer.core.warning import warn
from jaxinfer.decoding.cache_setup import step_options
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.norm import LayerNormConfig
from jaxinfer.models.spmd import model_devices
from kernels_pallas import add_norm, projection, truncation
from kernels_pallas.backend import Choice, choose_if_suited, runs_portable_kernels, setup_obstacle, setup_remedy
from kernels_pallas.quantized import api as quantized

# Asking for a plain op also turns off the kernel that contains it, or that writes its pages.
_FOLLOWERS = {
    "gated_delta_step": "gated_delta_mixer",
    **dict.fromkeys(["paged_attention", "sliding_attention", "latent_attention"], "attention_inputs"),
    "mamba2_scan": "mamba2_mixer",
}
_warned: dict[int, Any] = {}  # the devices that have had their one warning, by id


def select_kernels(
    model: Model, *, kernels: KernelRequest = "auto", page_size: int = PAGE_SIZE, kv_cache_dtype: str = "auto"
) -> KernelReport:
    """Reports which back end each of a model's operations would run on, a Pallas kernel or plain JAX, and why.

    `LLM`, `ji.generate` and the steps make the same choice from the same options.

    Args:
        model: A `Model`, on the devices that it will run on.
        kernels: "auto" takes a kernel where the device and the shapes allow, and "plain" takes none. "pallas" raises an
            error where a kernel cannot run. "portable" takes only the kernels that every NVIDIA GPU from the A100 on
            gets. "interpret" runs the kernels in Pallas's interpreter, which is slow and meant for tests. "tpu" and
            "tpu_interpret" ask for the TPU's attention kernel. It may also be a dict from names of operations to those
            values, with "auto" for the ones that it leaves out.
        page_size: The number of tokens in a page of the cache.
        kv_cache_dtype: "auto" caches keys and values in the model's dtype, and "fp8" in one byte each.

    Returns:
        A mapping from the name of each operation to its choice, which has `.op`, `.backend` and `.reason`. Print it to
        read them all.

    Example:
        >>> report = ji.select_kernels(model, kernels={"paged_attention": "plain"})
        >>> report["paged_attention"].backend
        'plain'
    """
    options = step_options(model, page_size, kv_cache_dtype=kv_cache_dtype)
    shapes: Any = {"dtype": options.dtype, "hidden_size": options.hidden_size}
    selectors: KernelSelectors = {
        "projection": functools.partial(projection.select, **shapes),
        "add_norm": functools.partial(
            add_norm.select, rms=not isinstance(model.config.norm, LayerNormConfig), **shapes
        ),
    }
    if model.config.connection:
        obstacle = "the kernel reads one residual stream, and the model has hyper-connections"
        selectors["add_norm"] = functools.partial(choose_if_suited, "add_norm", shape_obstacle=obstacle)
    for part in dict.fromkeys(filter(None, (*model.config.mixers, *model.config.feed_forwards))):
        for op, select in part.kernel_selectors(options).items():
            selectors[op] = functools.partial(_for_both, selectors[op], select) if op in selectors else select
    if model.config.quantization:
        selectors["quantized_matmul"] = functools.partial(quantized.select, dtype=options.dtype)
    if any(scheme.kind == "fp8" for scheme in model.config.all_schemes):
        selectors["fp8_products"] = functools.partial(quantized.select_fp8_products, dtype=options.dtype)
    selectors["truncation"] = truncation.select
    requests = kernels if isinstance(kernels, Mapping) else dict.fromkeys(selectors, kernels)
    for op in requests.keys() - selectors.keys():
        raise ValueError(f"kernels names the op {quoted(op)}, and this model's ops are: {', '.join(selectors)}.")
    if "interpret" in requests.values() and model.mesh is not None and model.mesh.size > 1:
        raise ValueError("Pallas's interpreter cannot run these kernels on several devices. Use kernels='plain'.")
    requests = {follower: "plain" for op, follower in _FOLLOWERS.items() if requests.get(op) == "plain"} | {**requests}
    device = model_devices(model)[0]
    report = KernelReport(tuple(select(requests.get(op, "auto"), device) for op, select in selectors.items()))
    if runs_portable_kernels(device) and id(device) not in _warned:
        _warn_if_idle([choice for op, choice in report.items() if requests.get(op, "auto") == "auto"], options, device)
    return report


def _for_both(first: Any, second: Any, request: str, device: Any) -> Choice:
    """An op has one back end, so it gets its kernel only if that suits every layer."""
    return max(first(request, device), second(request, device), key=lambda choice: choice.backend == "plain")


def _warn_if_idle(choices: list[Choice], options: StepOptions, device: Any) -> None:
    """Where the user could get kernels that are off. A shape that has none is only in the report."""
    remedies = {"paged_attention": "Use a page_size that is a multiple of 64."} if options.page_size % 64 else {}
    if options.dtype == jnp.float32:
        remedies = dict.fromkeys(["projection", "paged_attention"], "Load the model with dtype='bfloat16'.")
    if remedy := setup_remedy():
        remedies = {each.op: remedy for each in choices if each.reason == setup_obstacle()}
    for choice in choices:
        if choice.backend == "plain" and choice.op in remedies:
            _warned[id(device)] = device
            warn(
                f"{device.device_kind} could run jaxinfer's kernels, but runs slower plain JAX, because "
                f"{choice.reason}. {remedies[choice.op]} Or pass kernels='plain' to go without them."
            )
            return
