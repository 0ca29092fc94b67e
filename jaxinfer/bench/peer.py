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
    request = json.dumps({"checkpoint": os.path.expanduser(checkpoint), **settings})
    run = subprocess.run([sys.executable, "-m", __name__], input=request, capture_output=True, text=True)
    if run.returncode:
        raise ValueError(f"transformers failed: {run.stderr.strip().rpartition(chr(10))[2]}")
    return float(run.stdout.splitlines()[-1])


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
    print(_time_transformers(**json.load(sys.stdin)))
