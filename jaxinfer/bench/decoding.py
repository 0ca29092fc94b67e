"""Times prefill and the decode step of a model, through `generate`."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.api.generate import generate
from jaxinfer.api.sampling import pack_sampling
from jaxinfer.bench import schema
from jaxinfer.bench.timing import read_bandwidth, short_and_extra
from jaxinfer.cache.groups import CacheLayout
from jaxinfer.checkpoint.adapters import init_lora, load_model_or_adapter
from jaxinfer.checkpoint.gguf.source import open_source
from jaxinfer.checkpoint.random_weights import random_model
from jaxinfer.decoding.cache_setup import cache_layout, check_cache_fits, step_options
from jaxinfer.decoding.outputs import GenerateOutput
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.moe import MoE
from jaxinfer.models.layers.ngram_embedding import NgramLayer
from jaxinfer.models.lora import with_adapter
from jaxinfer.models.presets import PRESETS
from jaxinfer.models.spmd import model_sharding
from jaxinfer.sampling.params import SamplingParams


@dataclasses.dataclass(frozen=True)
class Run:
    context: int
    steps: int
    repeats: int
    kernels: str
    num_drafts: int = 0
    drafter: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    lora_rank: int | None = None
    schema: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """Those that `generate` and `LLM` share."""
        speculation = {"num_speculative_tokens": self.num_drafts, "drafter": self.drafter}
        return {"kernels": self.kernels, "kv_cache_dtype": self.kv_cache_dtype, **speculation}


def has_random_weights(name: str) -> bool:
    return name in PRESETS or name.endswith(".json")


def open_model(name: str, dtype: str, mesh: Mesh | None, quantization: str | None = None) -> Model:
    """`name` is a preset or a config file, for random weights, or else a checkpoint."""
    if has_random_weights(name):
        return random_model(name, dtype=dtype, mesh=mesh, quantization=quantization)
    try:
        return load_model_or_adapter(open_source(name), dtype, mesh, mtp=True, quantization=quantization)
    except ValueError as error:
        hint = "" if "/" in name or os.path.isdir(name) else f" The presets are: {', '.join(PRESETS)}."
        raise ValueError(f"{error}{hint}") from error


def random_prompts(vocab_size: int, batch: int, context: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(vocab_size, size=(batch, context), dtype=np.int32)


def measure(model: Model, batch: int, run: Run) -> dict[str, Any]:
    """The plain figures, and beside them what a step costs with an adapter, with a schema and with drafts."""
    plain = _measure(model, batch, without_drafts := dataclasses.replace(run, num_drafts=0))
    if run.lora_rank:
        step = _measure(with_adapter(model, init_lora(model, rank=run.lora_rank)), batch, without_drafts)["step_ms"]
        plain |= {"lora_rank": run.lora_rank, "lora_step_ms": step, "lora_step_ratio": step / plain["step_ms"]}
    if run.schema:
        tokenizer, times = schema.made_up_tokenizer(model.config.vocab_size), []
        for params in (SamplingParams(structured_outputs={"choice": ["a"]}), schema.endless(1)):
            start = time.perf_counter()
            pack_sampling(params, tokenizer=tokenizer)
            times.append(time.perf_counter() - start)  # the first grammar also reads the vocabulary
        step = _measure(model, batch, without_drafts, schema.endless, tokenizer)["step_ms"]
        plain |= {"schema_step_ms": step, "schema_step_ratio": step / plain["step_ms"]}
        plain |= {"first_grammar_s": times[0], "schema_compile_s": times[1]}
    if not run.num_drafts:
        return plain
    drafting = _measure(model, batch, run)
    return plain | {
        "num_speculative_tokens": run.num_drafts,
        "speculative_step_ratio": drafting["step_ms"] / plain["step_ms"],
        **{
            f"speculative_{name}": drafting[name] for name in ("step_ms", "tokens_per_s", "compile_s", "peak_memory_gb")
        },
    }


def _greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens)


def _measure(model: Model, batch: int, run: Run, params: Any = _greedy, tokenizer: Any = None) -> dict[str, Any]:
    return compile_steps(model, batch, run, params, tokenizer)(model)


def compile_steps(
    model: Model, batch: int, run: Run, params: Any = _greedy, tokenizer: Any = None
) -> Callable[[Model], dict[str, Any]]:
    """`model` may be only shapes. Returns what times the program on a model with weights.

    The program makes 1 token and then 1 + `steps`. The difference is the decode steps alone.
    """
    context, steps = run.context, run.steps
    if context + steps + 1 > model.config.max_model_len:
        raise ValueError(f"--context plus --steps must be below the model's {model.config.max_model_len} tokens.")
    layout = cache_layout(
        model.config, step_options(model, kv_cache_dtype=run.kv_cache_dtype), batch, context + steps + 1
    )
    check_cache_fits(model, layout, "Lower --batch or --context.")
    place = functools.partial(jax.device_put, device=model_sharding(model))
    prompts = place((random_prompts(model.config.vocab_size, batch, context), np.full(batch, context, np.int32)))
    short, long = (place(pack_sampling(params(count), batch=batch, tokenizer=tokenizer)) for count in (1, steps + 1))

    def call(model: Model, prompts: Any, sampling: Any) -> GenerateOutput:
        tokens, lengths = prompts
        key = jax.random.key(0)
        return generate(model, tokens, lengths, key, max_new_tokens=steps + 1, sampling=sampling, **run.options)

    start = time.perf_counter()
    program = jax.jit(call).lower(model, prompts, long).compile()
    compile_seconds = time.perf_counter() - start

    def time_steps(model: Model) -> dict[str, Any]:
        output = program(model, prompts, long)
        if (np.asarray(output.lengths) != steps + 1).any():
            raise ValueError(f"The model's logits are not finite in {model.dtype.name}, so there is nothing to time.")
        first_token, extra = short_and_extra(
            lambda: program(model, prompts, short), lambda: program(model, prompts, long), run.repeats
        )

        step = extra / (steps - int(np.asarray(output.num_accepted).min()))  # the slowest row sets the number of steps
        floor = bytes_per_step(model, layout, context + steps // 2) / read_bandwidth()
        memory: Any = program.memory_analysis()
        return {
            "batch": batch,
            "context": context,
            "step_ms": step * 1e3,
            "tokens_per_s": batch * steps / extra,
            "floor_ms": floor * 1e3,
            "floor_share": floor / step,
            "prefill_tokens_per_s": batch * context / first_token,
            "compile_s": compile_seconds,
            "peak_memory_gb": (memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes)
            / 1e9,
        }

    return time_steps


def bytes_per_step(model: Model, layout: CacheLayout, length: int) -> float:
    """The least that one device moves for a token of each sequence, after `length` others."""
    cached = sum(spec.bytes_per_step(length) for spec in layout.spec_by_layer.values())
    return _weight_bytes_per_step(model, layout.num_seqs) + layout.num_seqs * cached


def _weight_bytes_per_step(model: Model, batch: int) -> float:
    """Of the experts it counts those that `batch` tokens would reach if routed at random."""

    def size(tree: Any) -> int:
        return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))

    unread: float = size(model.mtp) + (0 if model.head is None else size(model.embedding))
    unread += size((model._positions, model._layer_embeddings and model._layer_embeddings.table))
    unread += size([layer.ngrams.table for layer in model.layers if isinstance(layer, NgramLayer)])
    for layer in (layer.feed_forward for layer in model.layers):
        if isinstance(layer, MoE):
            unread += size((layer.gate_up, layer.down)) * (1 - layer.config.top_k / layer.config.num_experts) ** batch
    return size(model) - unread
