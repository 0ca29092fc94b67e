"""Times transformers on the same prompts. It runs as a process of its own, so jaxinfer never imports torch."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
import types
from typing import Any

from jaxinfer.bench.decoding import random_prompts


def check_installed() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise ValueError("--transformers needs torch and transformers. Install them with pip.")


def tokens_per_second(checkpoint: str, **settings: Any) -> float:
    return float(_in_its_process(checkpoint=os.path.expanduser(checkpoint), **settings))


def gradient(config: dict[str, Any], **settings: Any) -> dict[str, float]:
    """On random weights, with gradient checkpointing."""
    return dict(_in_its_process(config=config, **settings))


def _in_its_process(**request: Any) -> Any:
    run = subprocess.run([sys.executable, "-m", __name__], input=json.dumps(request), capture_output=True, text=True)
    if run.returncode:
        raise ValueError(f"transformers failed: {run.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(run.stdout.splitlines()[-1])


def _time_gradient(config: dict[str, Any], device: str, batch: int, context: int, repeats: int) -> dict[str, float]:
    import torch
    import transformers

    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).train()
    model.gradient_checkpointing_enable()
    tokens = torch.tensor(random_prompts(config["vocab_size"], batch, context)).long().to(device)

    def run() -> float:
        model.zero_grad()
        start = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        next(model.parameters()).grad.ravel()[0].item()  # which waits for the device
        return time.perf_counter() - start

    _, *times = (run() for _ in range(1 + repeats))
    memory = {"peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9} if device == "cuda" else {}
    return {"gradient_ms": statistics.median(times) * 1e3, **memory}


def _time_transformers(
    checkpoint: str, dtype: str, device: str, batch: int, context: int, steps: int, repeats: int
) -> float:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).to(device)
    prompts = torch.tensor(random_prompts(model.config.get_text_config().vocab_size, batch, context)).long().to(device)

    def run() -> float:
        """From the first new token to the last. The prefill's time would drown a difference between two runs."""
        times: list[float] = []
        clock = types.SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        limits = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, streamer=clock, **limits)
        return times[-1] - times[-1 - steps]

    return batch * steps / statistics.median(run() for _ in range(repeats))


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    print(json.dumps(_time_gradient(**asked) if "config" in asked else _time_transformers(**asked)))
