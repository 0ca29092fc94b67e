"""Times the gradient of a batch's log-probabilities, for all the weights or for an adapter."""

import statistics
import time
from typing import Any

import jax

from jaxinfer.bench.decoding import Run, random_prompts
from jaxinfer.bench.timing import seconds
from jaxinfer.checkpoint.adapters import init_lora
from jaxinfer.models.decoder import Model
from jaxinfer.models.lora import with_adapter
from jaxinfer.models.scoring import token_logprobs


def measure(model: Model, batch: int, run: Run) -> dict[str, Any]:
    if model.config.quantization and not run.lora_rank:
        raise ValueError("Quantised weights are frozen, so --gradient needs --lora-rank for them.")

    def loss(trained: Any, frozen: Any, tokens: jax.Array) -> jax.Array:
        return -token_logprobs(with_adapter(frozen, trained) if run.lora_rank else trained, tokens).mean()

    trained, frozen = (init_lora(model, rank=run.lora_rank), model) if run.lora_rank else (model, None)
    arguments = trained, frozen, random_prompts(model.config.vocab_size, batch, run.context)
    start = time.perf_counter()
    program = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    _, *times = (seconds(lambda: program(*arguments)) for _ in range(1 + run.repeats))
    memory: Any = program.memory_analysis()
    temporaries = memory.temp_size_in_bytes
    return {
        "batch": batch,
        "context": run.context,
        **({"lora_rank": run.lora_rank} if run.lora_rank else {}),
        "gradient_ms": statistics.median(times) * 1e3,
        "compile_s": compile_seconds,
        "temporaries_gb": temporaries / 1e9,
        "peak_memory_gb": (memory.argument_size_in_bytes + temporaries + memory.output_size_in_bytes) / 1e9,
    }
