"""Options that several commands take, and what they turn into. A command's options arrive as one dict."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import typer
from jax.sharding import Mesh

from jaxinfer.api.llm import LLM
from jaxinfer.cli.console import note
from jaxinfer.core.compilation_cache import enable_compilation_cache
from jaxinfer.core.limits import MAX_FILE_BYTES, MAX_VIRTUAL_DEVICES
from jaxinfer.core.quoting import excerpt
from jaxinfer.core.validation import check_count
from jaxinfer.engine.sizing import server_fraction
from jaxinfer.parallel.mesh import make_mesh
from jaxinfer.parallel.rules import MeshShape
from jaxinfer.sampling.params import RANGES, SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_AS_GIVEN = ("max_tokens", "min_tokens", "stop", "seed", "skip_special_tokens", "include_stop_str_in_output")

Values = Mapping[str, Any]
Checkpoint = Annotated[str, typer.Option(help="A Hub id, a folder, a GGUF file, or repo:Q4_K_M.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hub model.")]
DType = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")]
Quantization = Annotated[str | None, typer.Option(help="fp8, int8, int4, or none to widen. Default: as stored.")]
CacheDType = Annotated[str, typer.Option(help="auto (the model's dtype) or fp8.")]
Kernels = Annotated[
    str, typer.Option(help="auto, plain, portable (as on any NVIDIA GPU), or pallas (an error where one cannot run).")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Ep = Annotated[int, typer.Option(help="Ranks that split the experts.")]
Tp = Annotated[int, typer.Option(help="Ranks of tensor parallelism.")]
Dcp = Annotated[int, typer.Option(help="Ranks that split the cached tokens of full attention.")]
Virtual = Annotated[bool, typer.Option("--virtual-devices", help="Run the mesh on virtual CPU devices.")]
Drafts = Annotated[int, typer.Option(help="Tokens to draft for each step, 0 to 8.")]
DrafterName = Annotated[str, typer.Option(help="auto, mtp, ngram, or the folder of a trained head.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Thinking = Annotated[bool | None, typer.Option(help="Sets the template's enable_thinking.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
Stop = Annotated[list[str] | None, typer.Option(help="A stop string. May be repeated.")]
JsonSchema = Annotated[str | None, typer.Option(help="A JSON schema that the answer must fit, or a file that has one.")]
JsonObject = Annotated[bool, typer.Option("--json-object", help="Answer with any JSON object.")]
Regex = Annotated[str | None, typer.Option(help="A regular expression that the whole answer must match.")]
Choice = Annotated[list[str] | None, typer.Option(help="One of the answers that are allowed. Repeat it for each.")]
BadWord = Annotated[list[str] | None, typer.Option(help="A word that must not be written. May be repeated.")]
AllowedToken = Annotated[list[int] | None, typer.Option(help="One of the tokens that are allowed. Repeat it for each.")]
LogitBias = Annotated[str | None, typer.Option(help='What to add to the logits of some tokens: {"42": -5}.')]
MaxTokens = Annotated[int, typer.Option(help="The most tokens to generate for an answer.")]
TopK = Annotated[int | None, typer.Option(help="Keep only so many of the likeliest tokens. 0 keeps all.")]
TopP = Annotated[float | None, typer.Option(help="Keep the likeliest tokens whose probabilities add up to this.")]
MinP = Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest one's probability.")]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, discourages tokens of the prompt and the answer.")
]
PresencePenalty = Annotated[
    float | None, typer.Option(help="Subtracted from the logit of each token that was generated.")
]
FrequencyPenalty = Annotated[
    float | None, typer.Option(help="Subtracted once for each time that a token was generated.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the sampling repeatable.")]
MinTokens = Annotated[int, typer.Option(help="Do not stop before so many tokens.")]
SkipSpecialTokens = Annotated[bool, typer.Option(help="Leave special tokens out of the text.")]
IncludeStop = Annotated[bool, typer.Option(help="Keep the stop string, or the stop token, in the text.")]
MaxModelLen = Annotated[
    int | None, typer.Option(help="The most tokens in a prompt and its answer. Default: what fits.")
]
MaxNumSeqs = Annotated[int | None, typer.Option(help="The most sequences that run at once. Default: what fits.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Say which kernels run and why, and what was cached.")]


def mesh_of(options: Values) -> Mesh | None:
    sizes = _given(options, "ep", "tp", "dcp")
    size = MeshShape(**sizes).size
    if options["virtual_devices"]:
        jax.config.update("jax_platforms", "cpu")
        count = check_count("ep * tp * dcp", size, maximum=MAX_VIRTUAL_DEVICES)
        jax.config.update("jax_num_cpu_devices", -(-count // (options.get("num_processes") or 1)))
    return make_mesh(**sizes) if size > 1 else None


def open_llm(options: Values, max_num_seqs: int | None, *, caching: bool = True) -> LLM:
    SamplingParams(**_settings(options))  # checked before the slow part
    return load_llm(options, max_num_seqs=max_num_seqs, enable_prefix_caching=caching)


def load_llm(options: Values, *, owns_the_device: bool = False, **others: Any) -> LLM:
    mesh = mesh_of(options)
    if owns_the_device and others["cache_memory_fraction"] is None:  # after the mesh, which may choose the platform
        others["cache_memory_fraction"] = server_fraction()
    enable_compilation_cache()
    note(f"Loading {options['model']}")
    settings = _given(options, "revision", "dtype", "quantization", "kv_cache_dtype", "kernels", "max_model_len")
    settings |= _given(options, "num_speculative_tokens", "drafter")
    llm = LLM(options["model"], mesh=mesh, **settings, **others)
    if options["verbose"]:
        note(f"{llm}\n{llm.kernels}")
    return llm


def sampling_params(llm: LLM, options: Values, **own: Any) -> SamplingParams:
    """With no sampling setting, in the options or a prompt's `own`, the checkpoint's generation config applies."""
    given = _settings(options) | own
    base = SamplingParams() if given.keys() & RANGES.keys() else llm.default_sampling_params
    return dataclasses.replace(base, **given)


def _settings(options: Values) -> dict[str, Any]:
    settings = _given(options, *RANGES, *_AS_GIVEN)
    settings |= {f"{name}s": options[name] for name in ("bad_word", "allowed_token_id") if options[name]}
    if options["logit_bias"] is not None:
        try:
            settings["logit_bias"] = json.loads(options["logit_bias"])
        except (ValueError, RecursionError):
            raise ValueError('--logit-bias must be a JSON object, such as {"42": -5}.') from None
    forms = _given(options, "regex") | {name: options[name] for name in ("choice", "json_object") if options[name]}
    if (schema := options["json_schema"]) is not None:
        forms["json"] = schema if schema.lstrip().startswith("{") else _schema_file(schema)
    if len(forms) > 1:
        raise ValueError("Give only one of --json-schema, --json-object, --regex and --choice.")
    return settings | ({"structured_outputs": forms} if forms else {})


@functools.cache  # it may be a pipe, and each prompt needs it
def _schema_file(path: str) -> Any:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        return json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read the schema in {excerpt(path)}: {excerpt(str(error))}") from None


def opening_messages(options: Values) -> list[dict[str, str]]:
    return [] if options["system"] is None else [{"role": "system", "content": options["system"]}]


def template_arguments(options: Values) -> dict[str, Any]:
    return {} if options["thinking"] is None else {"enable_thinking": options["thinking"]}


def _given(options: Values, *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if options[name] is not None}
