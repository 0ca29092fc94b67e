"""Turns `LLM`'s completions into the arrays that `ji.generate` returns, for a loss."""

from collections.abc import Iterable

import numpy as np
from flax import struct
from jaxtyping import Bool, Float, Int

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_CALL_TOKENS, MAX_REQUESTS, MAX_TOKENS, bounded_list, check_limit
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count, is_list
from jaxinfer.engine.results import Completion


@struct.dataclass
class Rollouts:
    """A pytree of NumPy arrays with a row for each completion, from `ji.stack_completions`.

    Its attributes mean what they do in a `GenerateOutput`, so one loss can take either.

    Attributes:
        sequences: `[rows, length]`, each prompt and its completion, padded on the right with 0.
        completion_mask: True where `sequences` holds a generated token.
        sequence_logprobs: The log-probabilities that the sampler reported for those tokens, in the same columns, and 0
            elsewhere.
        lengths: `[rows]`, the number of generated tokens in each row.
        stopped: `[rows]`, whether the row ended on a stop token or a stop string.
    """

    sequences: Int[np.ndarray, "rows length"]
    completion_mask: Bool[np.ndarray, "rows length"]
    sequence_logprobs: Float[np.ndarray, "rows length"]
    lengths: Int[np.ndarray, " rows"]
    stopped: Bool[np.ndarray, " rows"]


def stack_completions(completions: Iterable[Completion], *, length: int | None = None) -> Rollouts:
    """Turns the completions of an `LLM` into the padded arrays that a loss needs, like those of `ji.generate`.

    Args:
        completions: Finished `Completion` objects, as from `LLM.generate` or `LLM.chat`.
        length: The width to pad each prompt and its completion to. The default is the longest. A fixed one lets a
            jitted loss compile only once.

    Returns:
        A `Rollouts` with a row for each completion.

    Raises:
        RequestError: A completion is unfinished, or does not fit in `length` with its prompt.

    Example:
        >>> completions = llm.generate("The sky is", ji.SamplingParams(n=4, max_tokens=8))
        >>> batch = ji.stack_completions(completions, length=32)
        >>> batch.sequences.shape, batch.completion_mask.shape
        ((4, 32), (4, 32))
    """
    rows = bounded_list("completions", completions, MAX_REQUESTS, "entries") if is_list(completions) else []
    if not rows or not all(isinstance(each, Completion) for each in rows):
        raise RequestError(f"Expected a list of completions, as from llm.generate, not {quoted(completions)}.")
    if any(each.finish_reason is None for each in rows):
        raise RequestError("Some of these completions are unfinished, as those of a stream are. Use llm.generate's.")
    starts = np.array([len(each.prompt_token_ids) for each in rows], np.int32)
    lengths = np.array([len(each.token_ids) for each in rows], np.int32)
    longest = int((starts + lengths).max())
    length = longest if length is None else check_count("length", length, maximum=MAX_TOKENS)
    if length < longest:
        raise RequestError(f"length={length} is too short: the longest prompt and completion have {longest} tokens.")
    check_limit("The batch, once padded,", len(rows) * length, MAX_CALL_TOKENS, "tokens", "Split it.")
    filled = np.arange(length) < (starts + lengths)[:, None]
    mask = filled & (np.arange(length) >= starts[:, None])
    sequences, logprobs = np.zeros(mask.shape, np.int32), np.zeros(mask.shape, np.float32)
    sequences[filled] = [token for each in rows for token in each.prompt_token_ids + each.token_ids]
    logprobs[mask] = [logprob for each in rows for logprob in each.logprobs]
    stopped = np.array([each.finish_reason == "stop" for each in rows])
    return Rollouts(sequences, mask, logprobs, lengths, stopped)
