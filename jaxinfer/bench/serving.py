"""Times streams through `AsyncLLM` while requests arrive at random."""

import asyncio
import time
from typing import Any

import numpy as np

from jaxinfer.api.async_llm import AsyncLLM
from jaxinfer.bench.decoding import Run, random_prompts
from jaxinfer.bench.engine import sized_for
from jaxinfer.models.decoder import Model
from jaxinfer.sampling.params import SamplingParams


def measure_latency(model: Model, batch: int, run: Run, *, num_requests: int, rate: float) -> dict[str, Any]:
    """The arrivals are a Poisson process of `rate` requests a second."""
    if run.steps < 2:
        raise ValueError("--request-rate times the tokens after the first too, so it needs --steps 2 or more.")
    prompts = random_prompts(model.config.vocab_size, num_requests, run.context)
    arrivals = np.random.default_rng(0).exponential(1 / rate, num_requests).cumsum()
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=run.steps)
    with sized_for(model, batch, run).llm as llm:
        llm.warm_up()
        compiled = llm.stats().num_compilations
        pieces = asyncio.run(_stream_all(AsyncLLM(llm), prompts, arrivals, params))
        stats = llm.stats()
    return {
        "batch": batch,
        "requests": num_requests,
        "requests_per_s": rate,
        "context": run.context,
        "new_tokens": run.steps,
        **summary(arrivals, pieces, run.steps),
        "total_tokens_per_s": num_requests
        * (run.context + run.steps)
        / (max(each[-1] for each in pieces) - arrivals[0]),
        "preemptions": stats.num_preemptions,
        "compilations_while_timed": stats.num_compilations - compiled,
    }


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


async def _stream_all(llm: AsyncLLM, prompts: np.ndarray, arrivals: np.ndarray, params: SamplingParams) -> Any:
    async def stream(prompt: np.ndarray, due: float) -> list[float]:
        await asyncio.sleep(start + due - time.perf_counter())
        return [time.perf_counter() - start async for _ in llm.stream(prompt, params)]

    start = time.perf_counter()
    return await asyncio.gather(*map(stream, prompts, arrivals))
