"""Times transformers on the same prompts. It runs as a process of its own, so jaxinfer never imports torch."""

import importlib.util
import json
import subprocess
import sys
from typing import Any

from jaxinfer.bench.decoding import random_prompts
from jaxinfer.bench.timing import short_and_extra


def check_installed() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise ValueError("--transformers needs torch and transformers. Install them with pip.")


def measure(checkpoint: str, **settings: Any) -> dict[str, Any]:
    request = json.dumps({"checkpoint": checkpoint, **settings})
    run = subprocess.run([sys.executable, "-m", __name__], input=request, capture_output=True, text=True)
    if run.returncode:
        raise ValueError(f"transformers failed: {run.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(run.stdout.splitlines()[-1])


def _time_transformers(checkpoint: str, device: str, batch: int, context: int, steps: int, repeats: int) -> dict:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).to(device)  # its own default dtype
    prompts = torch.tensor(random_prompts(model.config.get_text_config().vocab_size, batch, context)).long().to(device)

    def run(count: int) -> list:
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **limits).tolist()

    _, extra = short_and_extra(lambda: run(1), lambda: run(steps + 1), repeats)
    return {
        "transformers_dtype": str(model.dtype).removeprefix("torch."),
        "transformers_tokens_per_s": batch * steps / extra,
    }


if __name__ == "__main__":
    print(json.dumps(_time_transformers(**json.load(sys.stdin))))
