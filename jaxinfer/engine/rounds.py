"""How many steps of decoding a plan takes. Each plan has a cost of its own, and a new request waits for its end."""

from jaxinfer.engine.config import MAX_STEPS, EngineConfig
from jaxinfer.engine.request import STREAMING, OutputMode

ROUND_STEPS = 16
STREAM_STEPS = 4  # on an accelerator, where a visit to the host costs about as much as a step
SHORT_BYTES = 40 * 10**9  # of weights that a short plan reads: about 13 ms on an H100
ROWS_PER_STEP = 16  # the streams that the host can serve in the time of a step


def round_steps(config: EngineConfig, mode: OutputMode, num_rows: int) -> int:
    """By sizes and not by the clock, so that a call is repeatable."""
    if config.on_cpu:
        return 1 if mode in STREAMING else ROUND_STEPS
    short = max(1, SHORT_BYTES // config.weight_bytes)
    if mode == OutputMode.LISTEN:
        return max(min(short, STREAM_STEPS), min(num_rows // ROWS_PER_STEP, 2 * short, ROUND_STEPS))
    if mode == OutputMode.END:
        return min(8 * short, MAX_STEPS)
    return STREAM_STEPS if mode == OutputMode.STREAM else ROUND_STEPS
