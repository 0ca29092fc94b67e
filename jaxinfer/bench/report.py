"""Gathers a benchmark's results with the facts of the run, and shows them."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from rich.console import Console
from rich.table import Table

from jaxinfer.bench import attention, decoding, engine, gradient, ops, peer
from jaxinfer.bench.llama_cpp import LlamaBench
from jaxinfer.bench.timing import read_bandwidth
from jaxinfer.checkpoint.mtp_heads import names_a_folder, with_drafter
from jaxinfer.checkpoint.published import published_config
from jaxinfer.core.devices import default_device
from jaxinfer.core.quoting import harmless
from jaxinfer.decoding.kernel_selection import select_kernels
from jaxinfer.models.decoder import Model
from jaxinfer.parallel.mesh import mesh_shape

Report = dict[str, Any]


def model_report(
    name: str,
    batches: Sequence[int],
    run: decoding.Run,
    *,
    dtype: str,
    mesh: Mesh | None,
    with_transformers: bool = False,
    with_engine: bool = False,
    llama_bench: LlamaBench | None = None,
    measure: Callable[[Model, int, decoding.Run], Any] = decoding.measure,
) -> Report:
    """For each batch, `measure` gives a result or a list of them."""
    random_weights = decoding.has_random_weights(name)
    if with_transformers and random_weights:
        raise ValueError("--transformers needs a checkpoint, not a preset or a config.")
    if with_transformers:
        peer.check_installed()
    model, drafter = with_drafter(decoding.open_model(name, dtype, mesh, run.quantization), run.drafter, run.num_drafts)
    run = dataclasses.replace(run, drafter="mtp") if names_a_folder(run.drafter) else run
    results = jax.tree.leaves([measure(model, batch, run) for batch in batches], is_leaf=lambda x: isinstance(x, dict))
    for result in results if with_engine else ():
        result["engine_tokens_per_s"] = speed = engine.tokens_per_second(model, result["batch"], run)
        result["engine_share"] = speed / result["speculative_tokens_per_s" if run.num_drafts else "tokens_per_s"]
    settings = {"context": run.context, "steps": run.steps, "repeats": run.repeats}
    for result in results if with_transformers else ():
        for kind in dict.fromkeys([model.dtype.name, "bfloat16"]):  # ours, and its default for most checkpoints
            speed = peer.tokens_per_second(name, dtype=kind, device=_torch_device(), batch=result["batch"], **settings)
            result[f"transformers_{kind}_tokens_per_s"] = speed
            result[f"speedup_over_{kind}"] = result["tokens_per_s"] / speed
    theirs = {}
    if llama_bench:
        theirs["llama_cpp_model"], speed = llama_bench.measure(run)
        for result in results:
            result |= {"llama_cpp_tokens_per_s": speed, "speedup_over_llama_cpp": result["tokens_per_s"] / speed}
    kernels = select_kernels(model, kernels=run.kernels, kv_cache_dtype=run.kv_cache_dtype)
    return {
        **_model(name, model),
        **({"kv_cache_dtype": run.kv_cache_dtype} if run.kv_cache_dtype != "auto" else {}),
        "kernels": [str(choice) for choice in kernels.values()],
        **({"drafter": type(drafter).__name__} if drafter else {}),
        **theirs,
        **machine(),
        "results": results,
    }


def gradient_report(
    name: str, batches: Sequence[int], run: decoding.Run, *, dtype: str, mesh: Mesh | None, with_transformers: bool
) -> Report:
    if with_transformers:
        peer.check_installed()
        if run.lora_rank:
            raise ValueError("--transformers times the gradient of all weights, so it takes no --lora-rank.")
    model = decoding.open_model(name, dtype, mesh, run.quantization)
    results = [gradient.measure(model, batch, run) for batch in batches]
    for result in results if with_transformers else ():
        settings = {"device": _torch_device(), "batch": result["batch"], "context": run.context, "repeats": run.repeats}
        theirs = peer.gradient(published_config(model, model.config.origin), **settings)
        result |= {f"transformers_{figure}": value for figure, value in theirs.items()}
    return {**_model(name, model), **machine(), "results": results}


def attention_report(kernels: str, *, fp8: bool = False) -> Report:
    """The decode attention of even batches, with no peer."""
    cases = [attention.decode_case(shape, kernels, fp8) for shape in attention.DECODE_SHAPES if not shape.ragged]
    results = ops.measure([dataclasses.replace(case, peer=None) for case in cases])
    for result in results:
        del result["ragged"]
    return {
        "op": "paged decode attention",
        "dtype": "bfloat16",
        **({"kv_cache_dtype": "fp8"} if fp8 else {}),
        **machine(),
        "results": results,
    }


def ops_report(names: Sequence[str], kernels: str, note: Callable[[str], None]) -> Report:
    each, cases = zip(*ops.cases_of(names, kernels), strict=True)
    results = [{"op": name} | result for name, result in zip(each, ops.measure(cases, note), strict=True)]
    return {**machine(), "results": results}


def show(report: Report) -> None:
    """A table for each op, with one row per measure and one column per result, so that it fits a terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    for name, value in report.items():
        for item in [] if name == "results" else value if isinstance(value, list) else [value]:
            console.print(harmless(f"{name}: {_format(name, item)}"), soft_wrap=True)
    for op, group in itertools.groupby(report["results"], lambda result: result.get("op")):
        results, table = list(group), Table(title=op, show_header=False)
        if "model" in results[0]:  # too many for a column each
            console.print(_markdown(results), soft_wrap=True)
            continue
        for name in dict.fromkeys(name for result in results for name in result if name != "op"):
            table.add_row(name, *(_format(name, result.get(name, "")) for result in results))
        for column in table.columns[1:]:
            column.justify, column.overflow = "right", "fold"
        console.print(table)


def _markdown(results: list[Report]) -> str:
    """Those of `--table`, as the docs have them. A result's settings stand beside its model."""
    names = ["batch", "step_ms", "floor_ms", "tokens_per_s", "prefill_tokens_per_s", "peak_memory_gb"]
    rows = [["model", *names], ["---"] * (1 + len(names))]
    for result in results:
        settings = itertools.takewhile(lambda name: name not in names, list(result)[1:])
        label = ", ".join([result["model"], *(f"{name}={result[name]}" for name in settings)])
        rows.append([harmless(label), *(_format(name, result.get(name, "")) for name in names)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _model(name: str, model: Model) -> Report:
    return {
        "model": name,
        "weights": "random" if decoding.has_random_weights(name) else "real",
        "dtype": model.dtype.name,
        **({"quantization": model.config.quantization} if model.config.quantization else {}),
        "mesh": mesh_shape(model.mesh).describe(),
    }


def _torch_device() -> str:
    return "cuda" if default_device().platform == "gpu" else "cpu"


def machine() -> Report:
    return {"device": default_device().device_kind, "jax": jax.__version__, "read_gb_per_s": read_bandwidth() / 1e9}


def _format(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if name.endswith("_share"):
        return f"{value:.0%}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
