"""A sequence that a caller waits for. It is all that the engine needs to start the sequence again from nothing.

Each update is one statement with no call in it, which a KeyboardInterrupt cannot split.
"""

import bisect
import dataclasses
import enum
import math
from typing import Any, NamedTuple

from jaxinfer.engine.results import Completion, FinishReason, Likelihood
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.text.detokenizer import Detokenizer

Inbox = dict[Any, None]  # a caller's requests that have changed since it last looked, in order


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Request:
    tokens: list[int]  # the prompt, and what follows it
    prompt_length: int
    max_length: int  # that `tokens` can reach
    prompt_index: int
    inbox: Inbox
    next_turn_at: int = 0  # how much of a chat's prompt its next turn will start with
    logprobs: list[float] = dataclasses.field(default_factory=list)
    num_cached_tokens: int | None = None  # set when it first runs
    ended: FinishReason | None = None

    @property
    def reusable(self) -> int:
        """The most tokens that the prefix cache may serve: after them, logits are needed."""
        return self.prompt_length - 1 + len(self.logprobs)

    @property
    def label(self) -> str:
        return f"prompt {self.prompt_index}"

    def abort(self) -> None:
        self.ended = self.ended or "abort"


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class ScoreRequest(Request):
    """Its tokens are all given, so prefill finishes it."""

    is_greedy: bool = True

    def extend(self, logprobs: list[float], greedy: bool) -> None:
        start = len(self.logprobs)
        done = self.prompt_length + start + len(logprobs) == len(self.tokens)
        ended: FinishReason | None = (
            ("error" if math.isnan(sum(self.logprobs + logprobs)) else "length") if done else None
        )
        self.inbox[self] = None
        self.logprobs[start:], self.is_greedy, self.ended = logprobs, self.is_greedy and greedy, ended

    def result(self) -> Likelihood:
        return Likelihood(
            token_ids=self.tokens[self.prompt_length :],
            logprobs=list(self.logprobs),
            total=math.fsum(self.logprobs),
            is_greedy=self.is_greedy,
            prompt_index=self.prompt_index,
            num_cached_tokens=self.num_cached_tokens or 0,
        )


class OutputMode(enum.Enum):
    """How soon the host wants to see a sample's tokens."""

    STREAM = enum.auto()
    STEP = enum.auto()
    CHECK = enum.auto()  # the caller waits for the end, but the host looks for stop strings
    END = enum.auto()


class Produced(NamedTuple):
    """What one round of decoding gave a row."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    ended: FinishReason | None
    trials: list[list[int]]  # see Emitted


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class GenerateRequest(Request):
    """One sample of one prompt."""

    params: SamplingParams  # with no stop strings, and with a seed, so that a recomputation draws the same tokens
    request_id: int
    sample_index: int
    has_siblings: bool
    detokenizer: Detokenizer | None  # may lag behind the tokens when there are no stop strings to look for
    output_mode: OutputMode
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    accepted_mask: list[bool] = dataclasses.field(default_factory=list)  # an interrupt may leave it too long
    num_drafted: int = 0

    @property
    def label(self) -> str:
        return f"request {self.request_id}" + f", sample {self.sample_index}" * self.has_siblings

    def extend(self, new: Produced) -> tuple[list[int], list[int]]:
        """Returns the draft position of each draft that counts, and of each accepted one."""
        count, ended, detokenizer = len(new.tokens), new.ended, self.detokenizer
        if detokenizer and detokenizer.stops:
            before, shown = detokenizer, count - (ended == "stop")
            detokenizer = before.feed(new.tokens[:shown])
            if detokenizer.first_stop:
                count = bisect.bisect_left(
                    range(shown), True, key=lambda n: bool(before.feed(new.tokens[:n]).first_stop)
                )
                ended, detokenizer = "stop", before.feed(new.tokens[:count])
        length, start = len(self.tokens), len(self.logprobs)
        drafted, accepted = _tally(new.trials[:count], stopped=ended == "stop")
        self.num_drafted += len(drafted)
        self.accepted_mask[start:] = [bool(is_draft) for _, _, is_draft in new.trials[:count]] or [False] * count
        self.inbox[self] = None
        self.tokens[length:], self.logprobs[start:], self.top_logprobs[start:], self.detokenizer, self.ended = (
            new.tokens[:count],
            new.logprobs[:count],
            new.top_logprobs[:count],
            detokenizer,
            ended,
        )
        return drafted, accepted

    def result(self, first_token: int = 0, first_character: int = 0) -> Completion:
        text = self._text()
        return Completion(
            text=None if text is None else text[first_character:],
            token_ids=self.tokens[self.prompt_length + first_token :],
            logprobs=self.logprobs[first_token:],
            top_logprobs=None if self.params.logprobs is None else self.top_logprobs[first_token:],
            finish_reason=self.ended,
            stop_reason=self._stop_reason(),
            prompt_index=self.prompt_index,
            sample_index=self.sample_index,
            prompt_token_ids=self.tokens[: self.prompt_length],
            request_id=self.request_id,
            num_cached_tokens=self.num_cached_tokens or 0,
            num_drafted=self.num_drafted,
            num_accepted=sum(self.accepted_mask[: len(self.logprobs)]),
            accepted_mask=self.accepted_mask[first_token : len(self.logprobs)],
        )

    def _text(self) -> str | None:
        if self.detokenizer is None:
            return None
        unread = self.tokens[self.prompt_length + self.detokenizer.num_tokens :]
        self.detokenizer = self.detokenizer.feed(unread[:-1] if self.ended == "stop" else unread)
        return self.detokenizer.final_text if self.ended else self.detokenizer.certain_text

    def _stop_reason(self) -> str | int | None:
        if self.ended != "stop":
            return None
        found = self.detokenizer.first_stop if self.detokenizer else None
        return found[1] if found else self.tokens[-1]


def _tally(trials: list[list[int]], *, stopped: bool) -> tuple[list[int], list[int]]:
    drafted = [position for place, offered, _ in trials if place == 0 for position in range(offered)]
    if stopped and trials:  # the drafts after a stop were never judged
        place, offered, _ = trials[-1]
        del drafted[len(drafted) - max(0, offered - place - 1) :]
    return drafted, [place for place, _, accepted in trials if accepted]
