"""Times a server with the sizes that `jaxinfer serve` chooses, from clients in another process."""

import json
import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.bench.decoding import Run
from jaxinfer.bench.engine import Caller, time_batches
from jaxinfer.bench.schema import made_up_tokenizer
from jaxinfer.engine.sizing import server_fraction
from jaxinfer.models.decoder import Model

MAX_SECONDS = 30  # for which requests arrive at each rate


def measure_serving(
    model: Model, batch: int, run: Run, *, num_requests: int, rates: Sequence[float]
) -> list[dict[str, Any]]:
    """All the requests at once, first with no HTTP. Then as a Poisson process of each rate, in requests a second.

    The server chooses its own `batch`.
    """
    if run.steps < 2:
        raise ValueError("--serve times the tokens after the first too, so it needs --steps 2 or more.")
    try:
        from jaxinfer.serve.server import Server, dedicate_the_process
    except ImportError as error:
        raise ValueError(str(error)) from None
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    call = Caller(model, run, tokenizer=tokenizer, cache_memory_fraction=server_fraction())
    with call.llm, Server(call.llm, port=0, max_queue=max(4096, num_requests)) as server:
        dedicate_the_process()
        results = [{"arrivals": "at once, no HTTP"} | time_batches(call, num_requests, run)]
        results.append({"arrivals": "at once"} | _time_streams(call, server.url, np.zeros(num_requests), run))
        for rate in rates:
            gaps = np.random.default_rng(0).exponential(1 / rate, min(num_requests, math.ceil(rate * MAX_SECONDS)))
            results.append({"arrivals": f"{rate:g} a second"} | _time_streams(call, server.url, gaps.cumsum(), run))
    return results


def summary(arrivals: np.ndarray, pieces: list[list[float]], new_tokens: int) -> dict[str, float]:
    """From when each request was due, and when each of its pieces came."""
    first, last = (np.array([each[end] for each in pieces]) for end in (0, -1))
    seconds = {
        "first_token_median_ms": np.median(first - arrivals),
        "first_token_p99_ms": np.percentile(first - arrivals, 99),
        "per_token_median_ms": np.median(last - first) / (new_tokens - 1),
        "longest_gap_ms": max(np.diff(each).max(initial=0) for each in pieces),
    }
    return {name: float(value) * 1e3 for name, value in seconds.items()}


def _time_streams(call: Caller, url: str, arrivals: np.ndarray, run: Run) -> dict[str, Any]:
    prompts = call.prompts(len(arrivals), run.context).tolist()
    job = json.dumps({"url": url, "prompts": prompts, "arrivals": arrivals.tolist(), "new_tokens": run.steps})
    with call.counting() as counts:
        command = [sys.executable, "-P", str(Path(__file__).with_name("clients.py"))]
        pieces = json.loads(subprocess.run(command, input=job, stdout=subprocess.PIPE, text=True, check=True).stdout)
    time = max(each[-1] for each in pieces) - arrivals[0]
    speed = {"requests": len(arrivals), "total_tokens_per_s": len(arrivals) * (run.context + run.steps) / time}
    return speed | summary(arrivals, pieces, run.steps) | counts
