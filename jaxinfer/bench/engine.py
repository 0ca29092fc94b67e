"""Times `LLM`: its decoding, its throughput, its queue and its prefix cache."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxinfer.api.llm import LLM
from jaxinfer.bench.decoding import Run, random_prompts
from jaxinfer.bench.timing import seconds, short_and_extra
from jaxinfer.cache.options import PAGE_SIZE
from jaxinfer.models.decoder import Model
from jaxinfer.sampling.params import SamplingParams

REPEATED_TOKENS = 4096
QUEUE = {"context": 48, "new_tokens": 17}  # a request of the queue


class Caller:
    """Every call has new prompts, unless it names a seed."""

    def __init__(self, model: Model, run: Run, max_num_seqs: int | None = None, **sizes: Any) -> None:
        self.llm = LLM(model, max_num_seqs=max_num_seqs, **run.options, **sizes)
        self._seeds = itertools.count(1)

    def __call__(self, count: int, context: int, new_tokens: int, seed: int | None = None) -> list[Any]:
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=new_tokens)
        return self.llm.generate(self.prompts(count, context, seed), params, progress=False)

    def prompts(self, count: int, context: int, seed: int | None = None) -> np.ndarray:
        vocab_size = self.llm.model.config.vocab_size
        return random_prompts(vocab_size, count, context, next(self._seeds) if seed is None else seed)

    @contextlib.contextmanager
    def counting(self) -> Iterator[dict[str, int]]:
        """What would spoil a timing. The dict is filled as the block ends."""
        before, counts = self.llm.stats(), dict[str, int]()
        yield counts
        after = self.llm.stats()
        counts["preemptions"] = after.num_preemptions - before.num_preemptions
        counts["compilations_while_timed"] = after.num_compilations - before.num_compilations


def tokens_per_second(model: Model, batch: int, run: Run) -> float:
    call = Caller(model, run, batch)
    with call.llm:
        _, extra = short_and_extra(
            lambda: call(batch, run.context, 1), lambda: call(batch, run.context, 1 + run.steps), run.repeats
        )
        if call.llm.stats().num_preemptions:
            raise ValueError("LLM's default pool cannot hold this batch at once. Lower --batch or --context.")
    return batch * run.steps / extra


def measure_throughput(model: Model, batch: int, run: Run, *, num_requests: int) -> dict[str, Any]:
    """With a pool that holds `batch` requests at once. An untimed first run compiles."""
    length = run.context + run.steps
    call = Caller(model, run, batch, max_model_len=length, num_pages=batch * -(-length // PAGE_SIZE))
    with call.llm:
        call(min(batch, num_requests), run.context, 2)
        return _time_batch(call, num_requests, run)


def measure_defaults(model: Model, batch: int, run: Run, *, num_requests: int) -> dict[str, Any]:
    """The LLM chooses its own sizes, `batch` too."""
    call = Caller(model, run)
    with call.llm:
        call.llm.warm_up()
        return time_batches(call, num_requests, run)


def time_batches(call: Caller, num_requests: int, run: Run) -> dict[str, Any]:
    """The second, and how the first compares with it."""
    with call.counting() as counts:
        first, later = (_time_batch(call, num_requests, run) for _ in range(2))
    return later | {"first_batch_share": later["time_s"] / first["time_s"]} | counts


def _time_batch(call: Caller, num_requests: int, run: Run) -> dict[str, Any]:
    with call.counting() as counts:
        time = seconds(lambda: call(num_requests, run.context, run.steps))
    return {
        "batch": call.llm._config.layout.num_seqs,
        "requests": num_requests,
        "context": run.context,
        "new_tokens": run.steps,
        "time_s": time,
        "total_tokens_per_s": num_requests * (run.context + run.steps) / time,
        **counts,
    }


def measure_requests(model: Model, batch: int, run: Run) -> dict[str, Any]:
    """`batch` is the rows of the engine, and twice that many requests are the few."""
    call = Caller(model, run, batch)
    context = min(REPEATED_TOKENS, call.llm.max_model_len - 1)
    with call.llm:
        call.llm.warm_up([1, batch])
        few = statistics.median(seconds(lambda: call(2 * batch, *QUEUE.values())) for _ in range(run.repeats))
        few_bytes = _device_bytes()
        many = seconds(lambda: call(20 * batch, *QUEUE.values()))
        many_bytes = _device_bytes()
        first = seconds(lambda: call(1, context, 1, seed=0))
        again = statistics.median(seconds(lambda: call(1, context, 1, seed=0)) for _ in range(run.repeats))
        (repeated,) = call(1, context, 1, seed=0)
    return {
        "batch": batch,
        "few_requests": 2 * batch,
        "few_requests_s": few,
        "ten_times_as_many_s": many,
        "time_ratio": many / few,
        "memory_ratio": many_bytes / few_bytes,
        "prompt_tokens": context,
        "cached_tokens": repeated.num_cached_tokens,
        "first_token_s": first,
        "repeated_first_token_s": again,
        "times_sooner": first / again,
    }


def _device_bytes() -> int:
    """The peak so far, or on a CPU, which keeps none, what is alive."""
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return peak or sum(array.nbytes for array in jax.live_arrays())
