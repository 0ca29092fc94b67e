"""The `jaxinfer` command. Results go to standard output, and progress and errors to standard error."""

import contextlib
import dataclasses
import json
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import jax
import typer
from jax.sharding import Mesh
from rich.console import Console

from jaxinfer.bench import report
from jaxinfer.checkpoint.generation_config import default_params
from jaxinfer.compilation_cache import enable_compilation_cache
from jaxinfer.decoding.params import SamplingParams
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.prompts import require_tokenizer
from jaxinfer.parallel.mesh import make_mesh
from jaxinfer.parallel.rules import MeshShape
from jaxinfer.placement import plan_placement

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    help="LLM inference as a pure JAX function.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
DType = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")]
Kernels = Annotated[str, typer.Option(help="auto, plain, or pallas (an error where a kernel cannot run).")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Ep = Annotated[int, typer.Option(help="Ranks that split the experts.")]
Tp = Annotated[int, typer.Option(help="Ranks of tensor parallelism.")]
Dcp = Annotated[int, typer.Option(help="Ranks that split the cached tokens of full attention.")]
Virtual = Annotated[bool, typer.Option("--virtual-devices", help="Run the mesh on virtual CPU devices.")]


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="A question for a chat model, or text for any other to continue.")],
    model: Annotated[str, typer.Option(help="A Hub id or a folder.")] = DEFAULT_MODEL,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="Sets the template's enable_thinking.")] = None,
    max_tokens: int = 512,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. May be repeated.")] = None,
    seed: int | None = None,
    max_model_len: Annotated[int | None, typer.Option(help="Default: what fits the device.")] = None,
    dtype: DType = "auto",
    kernels: Kernels = "auto",
    ep: Ep = 1,
    tp: Tp = 1,
    dcp: Dcp = 1,
    virtual_devices: Virtual = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Say which kernels run, and why.")] = False,
) -> None:
    """Answer a prompt. With no sampling option, the checkpoint's generation config applies."""
    sampling = _given(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
    )
    limits = _given(max_tokens=max_tokens, stop=stop or None, seed=seed)
    params = SamplingParams(**sampling, **limits)
    if not prompt.strip():
        raise ValueError("The prompt is empty.")

    mesh = _mesh(ep, tp, dcp, virtual_devices)
    enable_compilation_cache()
    _note(f"Loading {model}")
    llm = LLM(model, dtype=dtype, mesh=mesh, kernels=kernels, max_model_len=max_model_len, max_num_seqs=1)
    if verbose:
        _note(f"{llm}\n{llm.kernels}")
    if not sampling:
        params = dataclasses.replace(default_params(llm.model.config.generation_config), **limits)
    tokenizer = require_tokenizer(llm.tokenizer, "A text prompt")
    if tokenizer.has_chat_template and not raw:
        messages = [] if system is None else [{"role": "system", "content": system}]
        ids = tokenizer.encode_chat(
            [*messages, {"role": "user", "content": prompt}], **_given(enable_thinking=thinking)
        )
    elif system is None and thinking is None:
        ids = tokenizer.encode(prompt)
    else:
        raise ValueError("--system and --thinking need a chat template: a chat model, and no --raw.")

    with _progress("Compiling (a first run takes longest) and generating"):
        (completion,) = llm.generate([ids], params)
    print(completion.text)
    if completion.finish_reason == "error":
        raise ValueError("The model's logits were not finite. Try --dtype float32.")
    if completion.finish_reason == "length":
        limit = "--max-tokens" if len(completion.token_ids) == max_tokens else "--max-model-len"
        _note(f"Cut off after {len(completion.token_ids)} tokens by {limit}.")


@app.command()
def bench(
    model: Annotated[
        str, typer.Option(help="A checkpoint; or, for random weights, a preset such as Qwen3.5-4B or a config file.")
    ] = DEFAULT_MODEL,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="May be repeated. Default: 1.")] = None,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    dtype: DType = "auto",
    kernels: Kernels = "auto",
    ep: Ep = 1,
    tp: Tp = 1,
    dcp: Dcp = 1,
    virtual_devices: Virtual = False,
    transformers: Annotated[bool, typer.Option("--transformers", help="Time transformers too.")] = False,
    attention: Annotated[bool, typer.Option("--attention", help="Time decode attention instead of a model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure step time, tokens/s, compile time, peak memory and the share of the memory floor."""
    jax.config.update("jax_enable_compilation_cache", False)  # compile times are cold ones
    mesh = _mesh(ep, tp, dcp, virtual_devices)
    if attention and mesh is not None:
        raise ValueError("--attention times one device, so it takes no mesh.")
    if attention:
        _note("Timing decode attention")
        results = report.attention_report(kernels)
    else:
        _note(f"Timing {model}")
        settings = {"context": context, "steps": steps, "repeats": repeats}
        results = report.model_report(
            model, batch or [1], dtype=dtype, mesh=mesh, kernels=kernels, with_transformers=transformers, **settings
        )
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        report.show(results)


@app.command()
def plan(
    model: Annotated[
        str, typer.Option(help="A preset such as Qwen3.5-397B-A17B, a config file or a checkpoint.")
    ] = DEFAULT_MODEL,
    ep: Ep = 1,
    tp: Tp = 1,
    dcp: Dcp = 1,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    device_gb: Annotated[float, typer.Option(min=0.001, help="One device's memory.")] = 80,
    max_num_seqs: int = 64,
    as_json: AsJson = False,
) -> None:
    """Show what each device of a mesh would hold. Needs no devices and downloads no weights."""
    placement = plan_placement(
        model, ep=ep, tp=tp, dcp=dcp, dtype=dtype, device_memory=device_gb * 1e9, max_num_seqs=max_num_seqs
    )
    print(json.dumps(dataclasses.asdict(placement), indent=2) if as_json else placement)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _note(f"Warning: {message}")
    try:
        app()
    except ValueError as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit("Error: The device ran out of memory. Use a smaller model, batch or length.")


def _mesh(ep: int, tp: int, dcp: int, virtual_devices: bool) -> Mesh | None:
    size = MeshShape(ep, tp, dcp).size
    if virtual_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", size)
    return make_mesh(ep=ep, tp=tp, dcp=dcp) if size > 1 else None


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _progress(text: str) -> Iterator[None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        _note(text)
    with console.status(text):
        yield
