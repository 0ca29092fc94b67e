"""The rows of the tables in docs/reference/performance.md, so that one command can measure them all again."""

from typing import Any, NamedTuple

from jaxinfer.bench.decoding import Run


class Steps(NamedTuple):
    """A timing of prefill and decoding on random weights, in bfloat16. These compile side by side."""

    model: str
    batch: int = 1
    run: Run = Run(context=1024, steps=128, repeats=3, kernels="auto")


def _with(model: str, batch: int = 1, **changes: Any) -> Steps:
    return Steps(model, batch, Run(**vars(Steps(model).run) | changes))


SHORT_MOE = "8 layers of Qwen3-30B-A3B"
CONFIGS = {
    SHORT_MOE: {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    }
}
_COMPARED = [("Qwen3.5-4B", 1), ("Qwen3.5-4B", 64), (SHORT_MOE, 32)]

# A row that is text holds the options of a `jaxinfer bench`, which runs by itself.
GPU_TABLES: dict[str, list[Steps | str]] = {
    "decoding": [
        *(Steps(model) for model in ("Qwen3.5-0.8B", "Llama-3.2-1B", "Qwen3.5-9B", "Qwen3.5-35B-A3B")),
        *(Steps(*each) for each in _COMPARED),
        _with("Qwen3.5-9B", context=8192, steps=16),
        _with("Qwen3.5-9B", num_drafts=3),
    ],
    "families": [*map(Steps, ("gemma-3-12b", "gpt-oss-20b", "GLM-4.7-Flash")), Steps("granite-4.0-h-micro", 32)],
    "other-gpus": [_with(*each, kernels=kernels) for kernels in ("portable", "plain") for each in _COMPARED],
    "quantized": [
        _with(model, quantization=kind) for model in ("Qwen3.5-9B", "Qwen3.5-35B-A3B") for kind in ("fp8", "int4")
    ],
    "startup": ["--model Qwen3.5-9B --startup"],
    "ops": ["--op all", "--op decode-attention --op prefill-attention --kernels portable"],
    "serving": [
        "--model Qwen3.5-9B --serve 512 --request-rate 4 --request-rate 16",
        "--model Qwen3.5-9B --throughput 512 --default-sizes",
    ],
    "gradients": [
        "--model Llama-3.2-1B --gradient --batch 4 --context 2048 --transformers",
        "--model Qwen3.5-4B --gradient --batch 4 --context 2048",
        "--model Qwen3.5-4B --batch 64 --lora-rank 16 --schema",
    ],
}
_FORMS = ("", " --dtype bfloat16", *(f" --quantization {kind}" for kind in ("int8", "fp8", "int4")))
CPU_TABLES: dict[str, list[Steps | str]] = {
    "cpu": [
        *(f"--steps 64 --repeats 5{form}" for form in _FORMS),
        "--model ibm-granite/granite-3.1-1b-a400m-instruct --context 64 --steps 32 --repeats 5 --transformers",
        "--requests --batch 16",
    ],
}
