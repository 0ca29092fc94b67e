"""How much one plan does. Each has a cost of its own, but streams and new requests wait for its end."""

from collections.abc import Sequence

from jaxinfer.engine.config import MAX_STEPS, EngineConfig
from jaxinfer.engine.request import PATIENT, STREAMING, OutputMode, Request

ROUND_STEPS = 16
STREAM_STEPS = 4  # on an accelerator, where a visit to the host costs about as much as a step
SHORT_BYTES = 40 * 10**9  # of weights that a short plan reads: about 13 ms on an H100
ROWS_PER_STEP = 16  # the streams that the host can serve in the time of a step
LONG_BACKLOG = 4  # passes of prefill, from which on throughput matters more than a stream's pace
FLOOD = 16  # and from which on a plan takes two of them


def prefill_tokens(config: EngineConfig, requests: Sequence[Request], backlog: int) -> int:
    """Several passes for one call that returns its answers at once, and from half of one to two beside a listener."""
    if all(each.call_id == requests[0].call_id and each.output_mode in PATIENT for each in requests):
        return config.max_prefill
    is_heard = any(each.output_mode == OutputMode.LISTEN and each.logprobs for each in requests)
    if is_heard and backlog >= FLOOD * config.budget:
        return min(2 * config.budget, config.max_prefill)
    return config.budget // 2 if is_heard and backlog < LONG_BACKLOG * config.budget else config.budget


def round_steps(config: EngineConfig, mode: OutputMode, num_rows: int) -> int:
    """The decoding steps in one plan. They follow from sizes and not from the clock, so that a call is repeatable."""
    if config.on_cpu:
        return 1 if mode in STREAMING else ROUND_STEPS
    short = max(1, SHORT_BYTES // config.weight_bytes)
    if mode == OutputMode.LISTEN:
        return max(min(short, STREAM_STEPS), min(num_rows // ROWS_PER_STEP, 2 * short, ROUND_STEPS))
    if mode == OutputMode.END:
        return min(8 * short, MAX_STEPS)
    return STREAM_STEPS if mode == OutputMode.STREAM else ROUND_STEPS
