"""Times a new process up to its first token, weights aside: cold, then from the compilation cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import psutil

from jaxinfer.bench.decoding import Run, open_model
from jaxinfer.bench.engine import Caller
from jaxinfer.core.compilation_cache import enable_compilation_cache
from jaxinfer.core.devices import default_device


def measure(name: str, dtype: str, run: Run) -> dict[str, Any]:
    """The caller must not have used a GPU yet, or it would hold most of its memory."""
    request = json.dumps({"name": name, "dtype": dtype, "run": vars(run)})
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = (_in_new_process(request, cache) for _ in range(2))
    results = [{"context": run.context, "cold_s": cold["seconds"], "cached_s": cached["seconds"]}]
    return {"model": name, "device": cold["device"], "jax": jax.__version__, "results": results}


def _in_new_process(request: str, cache: str) -> dict[str, Any]:
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    done = subprocess.run(
        [sys.executable, "-m", __name__], input=request, capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise ValueError(done.stderr.strip().rpartition("\n")[2].removeprefix("ValueError: "))
    return json.loads(done.stdout.splitlines()[-1])


def _first_token(name: str, dtype: str, run: dict[str, Any]) -> dict[str, Any]:
    enable_compilation_cache()
    device, before = default_device().device_kind, time.time()
    model = jax.block_until_ready(open_model(name, dtype, None, run["quantization"]))
    loading = time.time() - before
    Caller(model, Run(**run))(1, run["context"], 1)
    return {"device": device, "seconds": time.time() - psutil.Process().create_time() - loading}


if __name__ == "__main__":
    print(json.dumps(_first_token(**json.load(sys.stdin))))
