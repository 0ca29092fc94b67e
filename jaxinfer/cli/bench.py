"""`jaxinfer bench`."""

import functools
import math
import time
from typing import Annotated, Any

import jax
import typer

from jaxinfer.bench import decoding, report, suite
from jaxinfer.bench import startup as process
from jaxinfer.bench.decoding import Run
from jaxinfer.bench.engine import measure_defaults, measure_requests, measure_throughput
from jaxinfer.bench.llama_cpp import LlamaBench
from jaxinfer.bench.ops import OPS
from jaxinfer.bench.serving import measure_serving
from jaxinfer.cache.options import check_kv_cache_dtype
from jaxinfer.cli import options as opt
from jaxinfer.cli.console import note, print_json
from jaxinfer.core.limits import MAX_CALL_TOKENS, MAX_REQUESTS, MAX_ROWS, MAX_TOKENS, check_limit
from jaxinfer.core.validation import check_count

_MODES = ("op", "attention", "startup", "requests", "throughput", "serve")


def bench(
    command: typer.Context,
    model: Annotated[
        str, typer.Option(help="A checkpoint; or, for random weights, a preset such as Qwen3.5-4B or a config file.")
    ] = opt.DEFAULT_MODEL,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="May be repeated. Default: 1.")] = None,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    num_speculative_tokens: opt.Drafts = 0,
    drafter: opt.DrafterName = "auto",
    dtype: opt.DType = "auto",
    quantization: opt.Quantization = None,
    kv_cache_dtype: opt.CacheDType = "auto",
    kernels: opt.Kernels = "auto",
    ep: opt.Ep = 1,
    tp: opt.Tp = 1,
    dcp: opt.Dcp = 1,
    virtual_devices: opt.Virtual = False,
    transformers: Annotated[bool, typer.Option("--transformers", help="Time transformers too.")] = False,
    llama_bench: Annotated[
        str | None, typer.Option(help="Time llama.cpp too, with this llama-bench program. Needs --gguf.")
    ] = None,
    gguf: Annotated[str | None, typer.Option(help="With --llama-bench: the same model as a GGUF file.")] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Time decode attention instead of a model.")] = False,
    op: Annotated[
        list[str] | None,
        typer.Option(help=f"Time an op and its peer instead of a model: {', '.join(OPS)} or all. May be repeated."),
    ] = None,
    engine: Annotated[bool, typer.Option("--engine", help="Time LLM's decoding too.")] = False,
    requests: Annotated[bool, typer.Option("--requests", help="Time LLM's queue and prefix cache instead.")] = False,
    throughput: Annotated[int | None, typer.Option(min=1, help="Time so many requests through LLM instead.")] = None,
    startup: Annotated[bool, typer.Option("--startup", help="Time a new process's first token instead.")] = False,
    gradient: Annotated[bool, typer.Option("--gradient", help="Time the gradient of token_logprobs instead.")] = False,
    lora_rank: Annotated[
        int | None,
        typer.Option(min=1, help="Time a step with an adapter too; with --gradient, differentiate only that."),
    ] = None,
    default_sizes: Annotated[
        bool, typer.Option("--default-sizes", help="With --throughput: let LLM choose its sizes, and warm it up.")
    ] = False,
    serve: Annotated[int | None, typer.Option(min=1, help="Time so many requests to a server instead.")] = None,
    request_rate: Annotated[
        list[float] | None, typer.Option(help="With --serve: also as they arrive at so many a second. May be repeated.")
    ] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Time a step under a JSON schema too.")] = False,
    table: Annotated[
        list[str] | None,
        typer.Option(help=f"Measure a table of the docs instead: {', '.join(suite.TABLES)}, or gpu for all but cpu."),
    ] = None,
    as_json: opt.AsJson = False,
) -> None:
    """Measure step time, tokens/s, compile time, peak memory and the share of the memory floor."""
    if table:
        given = {
            each.name for each in command.command.params if command.params[str(each.name)] not in (each.default, ())
        }
        if given - {"table", "as_json"}:
            raise ValueError("--table sets every other option itself, so it takes only --json.")
        reports = suite.measure(table, note)
        return _show(reports, reports, as_json)
    jax.config.update("jax_enable_compilation_cache", False)  # compile times are cold ones
    mesh = opt.mesh_of(command.params)
    _check_sizes(command.params)
    _check_combination(command.params, on_a_mesh=mesh is not None)
    extras = quantization, kv_cache_dtype, lora_rank, schema
    run = Run(context, steps, repeats, kernels, num_speculative_tokens, drafter, *extras)
    check_kv_cache_dtype(kv_cache_dtype)
    if op:
        note(f"Compiling {', '.join(op)}")
        start = time.perf_counter()
        results = report.ops_report(op, kernels, lambda text: note(f"{text} (at {time.perf_counter() - start:.0f} s)"))
    elif attention:
        note("Timing decode attention")
        results = report.attention_report(kernels, fp8=kv_cache_dtype != "auto")
    elif startup:
        note(f"Starting {model} twice")
        results = process.measure(model, dtype, run)
    elif gradient:
        note(f"Timing the gradient of {model}")
        results = report.gradient_report(
            model, batch or [1], run, dtype=dtype, mesh=mesh, with_transformers=transformers
        )
    else:
        peer = None if llama_bench is None or gguf is None else LlamaBench.find(llama_bench, gguf)
        note(f"Timing {model}")
        measure: Any = measure_requests if requests else decoding.measure
        if throughput:
            measure = functools.partial(
                measure_defaults if default_sizes else measure_throughput, num_requests=throughput
            )
        if serve:
            measure = functools.partial(measure_serving, num_requests=serve, rates=request_rate or ())
        parts: Any = {"with_transformers": transformers, "with_engine": engine, "llama_bench": peer, "measure": measure}
        results = report.model_report(model, batch or [1], run, dtype=dtype, mesh=mesh, **parts)
    _show(results, [results], as_json)


def _check_sizes(given: dict[str, Any]) -> None:
    batches, requests = given["batch"] or [1], {name: given[name] or 1 for name in ("throughput", "serve")}
    for name, value, limit in [
        *(("batch", each, MAX_ROWS) for each in batches),
        *((name, given[name], MAX_TOKENS) for name in ("context", "steps")),
        *((name, count, MAX_REQUESTS) for name, count in requests.items()),
    ]:
        check_count(f"--{name}", value, maximum=limit)
    tokens = max(*batches, *requests.values()) * given["context"]
    check_limit("The benchmark", tokens, MAX_CALL_TOKENS, "prompt tokens", "Lower --context.")


def _check_combination(given: dict[str, Any], on_a_mesh: bool) -> None:
    """Refuses an option that the others would leave without effect."""

    def has(*names: str) -> bool:
        return any(given[name] for name in names)

    modes = [f"--{name}" for name in _MODES if given[name]]
    if modes and (len(modes) > 1 or has("engine", "transformers", "gradient", "lora_rank")):
        raise ValueError(
            f"{modes[0]} stands alone: it takes no other such option, --engine, --transformers or --lora-rank."
        )
    if not all(has("serve") and 0 < rate < math.inf for rate in given["request_rate"] or ()):
        raise ValueError("--request-rate must be a number above 0, and needs --serve for the number of requests.")
    if has("default_sizes") and not has("throughput"):
        raise ValueError("--default-sizes goes with --throughput.")
    if has("batch") and has("serve", "default_sizes"):
        raise ValueError("With --serve or --default-sizes the engine chooses its batch, so leave --batch out.")
    if has("schema") and has(*_MODES, "gradient"):
        raise ValueError("--schema goes with the plain timing of a model's steps.")
    if (given["llama_bench"] is None) != (given["gguf"] is None):
        raise ValueError("--llama-bench and --gguf go together: the program, and the file that it is to time.")
    if given["llama_bench"] is not None and (has(*_MODES, "gradient") or max(given["batch"] or [1]) > 1):
        raise ValueError("--llama-bench goes with the plain timing of a model's steps, at --batch 1.")
    if has("gradient") and has("engine", "num_speculative_tokens"):
        raise ValueError("--gradient does not decode, so it takes no --engine and no drafts.")
    if has("op", "attention", "startup") and on_a_mesh:
        raise ValueError(f"{modes[0]} times one device, so it takes no mesh.")
    if (has("op", "attention") and has("quantization")) or (has("op") and given["kv_cache_dtype"] != "auto"):
        raise ValueError(
            f"{modes[0]} times no model, so it takes no --quantization. --attention takes --kv-cache-dtype."
        )


def _show(whole: Any, reports: list[report.Report], as_json: bool) -> None:
    if as_json:
        print_json(whole, indent=2)
    for each in [] if as_json else reports:
        report.show(each)
    if failures := [result["failure"] for each in reports for result in each["results"] if "failure" in result]:
        raise ValueError(f"{len(failures)} of the cases failed. The first: {failures[0].splitlines()[0]}")
