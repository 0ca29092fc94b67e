"""A sequence that a caller waits for. It is all that the engine needs to start the sequence again from nothing."""

import bisect
import dataclasses
import enum
import functools
import math

from jaxinfer.core.status import Status
from jaxinfer.engine.adapters import RequestAdapter
from jaxinfer.engine.config import Counters
from jaxinfer.engine.plan import Needs, Prefilled, Produced
from jaxinfer.engine.results import Completion, FinishReason, Likelihood
from jaxinfer.sampling.constraints import Constraint
from jaxinfer.sampling.packing import stop_columns
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.structured.compiler import Cursor
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.replies import Reply, ReplyReader, after_reasoning


class OutputMode(enum.Enum):
    """How soon the host wants to see a request's tokens."""

    STREAM = enum.auto()
    LISTEN = enum.auto()  # a stream that goes on whether or not its reader waits
    STEP = enum.auto()
    CHECK = enum.auto()  # the caller waits for the end, but the host looks for stop strings
    END = enum.auto()


STREAMING = (OutputMode.STREAM, OutputMode.LISTEN)
PATIENT = (OutputMode.CHECK, OutputMode.END)
AWAITED = (*PATIENT, OutputMode.LISTEN)  # their next step is sure to be wanted


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Request:
    tokens: list[int]  # the prompt, and what follows it
    prompt_length: int
    max_length: int  # that `tokens` can reach
    prompt_index: int
    call_id: int  # shared by the requests that one caller waits for
    output_mode: OutputMode = OutputMode.END
    next_turn_at: int = 0  # how much of a chat's prompt its next turn will start with
    logprobs: list[float] = dataclasses.field(default_factory=list)
    num_cached_tokens: int | None = None  # set when it first runs
    ended: FinishReason | None = None
    adapter: RequestAdapter | None = None

    @property
    def cache_key(self) -> list[int]:
        """The tokens as the prefix cache knows them. Every prefix has the first, so that stands for the adapter too."""
        return [self.adapter.digest << 32 | self.tokens[0], *self.tokens[1:]] if self.adapter else self.tokens

    @property
    def reusable(self) -> int:
        """The most tokens that the prefix cache may serve: after them, logits are needed."""
        return self.prompt_length - 1 + len(self.logprobs)

    @property
    def is_scoring(self) -> bool:
        """Whether its prefill must give log-probabilities."""
        return self.reusable < len(self.tokens) - 1

    @property
    def num_top(self) -> int:
        """How many of the likeliest tokens it wants beside those."""
        return 0

    @functools.cached_property
    def needs(self) -> Needs:
        return Needs(self.adapter, self.num_top if self.is_scoring else None)

    @property
    def is_guided_by_the_host(self) -> bool:
        return False

    @property
    def has_grammar(self) -> bool:
        """If so, the host tells each call of the device where the tokens so far have led."""
        return self.is_guided_by_the_host or self.needs.automaton is not None

    @property
    def label(self) -> str:
        return f"prompt {self.prompt_index}"

    def catch_up(self) -> None:
        """Does the part of `result` that need not wait for the end."""

    def result(self) -> Completion | Likelihood:
        raise NotImplementedError


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class ScoreRequest(Request):
    """Its tokens are all given, so prefill finishes it."""

    is_greedy: bool = True

    def extend(self, new: Prefilled, counters: Counters) -> None:
        self.logprobs += new.logprobs
        self.is_greedy &= new.is_greedy
        if self.prompt_length + len(self.logprobs) == len(self.tokens):
            self.ended = "error" if math.isnan(sum(self.logprobs)) else "length"

    def result(self) -> Likelihood:
        return Likelihood(
            token_ids=self.tokens[self.prompt_length :],
            logprobs=list(self.logprobs),
            total=math.fsum(self.logprobs),
            is_greedy=self.is_greedy,
            prompt_index=self.prompt_index,
            num_cached_tokens=self.num_cached_tokens or 0,
        )


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class GenerateRequest(Request):
    """One sample of one prompt."""

    params: SamplingParams  # with no stop strings, and with a seed, so that a recomputation draws the same tokens
    request_id: int
    sample_index: int
    has_siblings: bool
    detokenizer: Detokenizer | None  # may lag behind the tokens when there are no stop strings to look for
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    accepted_mask: list[bool] = dataclasses.field(default_factory=list)
    num_drafted: int = 0
    reader: ReplyReader | None = None  # of a chat
    with_specials: Detokenizer | None = None  # for the reader, if the model has a format of replies
    is_structured: bool = False  # then its answer is not searched for markers
    cursor: Cursor | None = None  # if its tokens are constrained
    prompt_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)  # from its second token on
    status: Status = Status.OK

    @property
    def reusable(self) -> int:
        is_scored = self.params.prompt_logprobs is None or len(self.prompt_logprobs) == self.prompt_length - 1
        return super().reusable if is_scored else len(self.prompt_logprobs)

    @property
    def num_top(self) -> int:
        return self.params.prompt_logprobs or 0

    @functools.cached_property
    def needs(self) -> Needs:
        needs = super().needs._replace(top=self.params.logprobs or 0, stops=stop_columns([self.params]))
        return needs._replace(widths=self.cursor.widths, automaton=self.cursor.automaton) if self.cursor else needs

    @property
    def is_guided_by_the_host(self) -> bool:
        return bool(self.cursor and self.cursor.on_host)

    @property
    def label(self) -> str:
        return f"request {self.request_id}" + f", sample {self.sample_index}" * self.has_siblings

    def constraint(self) -> Constraint | None:
        return self.cursor.after(self.tokens) if self.cursor else None

    def extend_prompt_logprobs(self, new: Prefilled) -> None:
        for logprob, top in zip(new.logprobs, new.top_logprobs or [{}] * len(new.logprobs), strict=True):
            self.prompt_logprobs.append({self.tokens[len(self.prompt_logprobs) + 1]: logprob} | top)

    def extend(self, new: Produced, counters: Counters) -> None:
        """Keeps the new tokens up to the one that completes a stop string."""
        count, self.ended, self.status = len(new.tokens), new.ended, new.status
        if (before := self.detokenizer) and before.stops:
            shown = count - (new.ended == "stop")
            self.detokenizer = before.feed(new.tokens[:shown])
            if self.detokenizer.first_stop:
                count = bisect.bisect(range(shown), False, key=lambda n: bool(before.feed(new.tokens[:n]).first_stop))
                self.ended, self.detokenizer = "stop", before.feed(new.tokens[:count])
        self.tokens += new.tokens[:count]
        self.logprobs += new.logprobs[:count]
        self.top_logprobs += new.top_logprobs[:count]
        self.accepted_mask += [bool(is_draft) for _, _, is_draft in new.trials[:count]] or [False] * count
        drafted, accepted = _tally(new.trials[:count], stopped=self.ended == "stop")
        self.num_drafted += len(drafted)
        counters.generated_tokens += count
        counters.drafted.update(drafted)
        counters.accepted.update(accepted)
        if self.ended and self.cursor:
            self.cursor.release()

    def catch_up(self) -> None:
        if self.detokenizer and (unread := self.tokens[self.prompt_length + self.detokenizer.num_tokens :]):
            hides_last = self.ended == "stop" and not self.params.include_stop_str_in_output
            self.detokenizer = self.detokenizer.feed(unread[:-1] if hides_last else unread)

    def result(self) -> Completion:
        text, has_prompt = self._text(), self.params.prompt_logprobs is not None
        return Completion(
            text=text,
            token_ids=self.tokens[self.prompt_length :],
            logprobs=self.logprobs[:],
            top_logprobs=None if self.params.logprobs is None else self.top_logprobs[:],
            prompt_logprobs=[None, *self.prompt_logprobs] if has_prompt else None,
            **vars(self._reply(text)) if self.reader and text is not None else {},
            finish_reason=self.ended,
            stop_reason=self._stop_reason(),
            prompt_index=self.prompt_index,
            sample_index=self.sample_index,
            prompt_token_ids=self.tokens[: self.prompt_length],
            request_id=self.request_id,
            num_cached_tokens=self.num_cached_tokens or 0,
            num_drafted=self.num_drafted,
            num_accepted=sum(self.accepted_mask),
            accepted_mask=self.accepted_mask[:],
        )

    def _text(self) -> str | None:
        self.catch_up()
        if self.detokenizer is None:
            return None
        return self.detokenizer.final_text if self.ended else self.detokenizer.certain_text

    def _reply(self, text: str) -> Reply:
        end = len(self.tokens) - isinstance(self._stop_reason(), int)  # a stop token is left out
        if self.is_structured and self.cursor and self.detokenizer:
            tokens, (opening, _) = self.tokens[self.prompt_length : end], self.cursor.markers
            if self.cursor.starts_thinking or tokens[:1] == [opening]:
                return after_reasoning(self.detokenizer.tokenizer, tokens, self.cursor.markers)
        if self.is_structured or self.reader is None or self.with_specials is None:
            return Reply(text, None, [])
        spelled = self.with_specials.feed(self.tokens[self.prompt_length + self.with_specials.num_tokens : end])
        self.with_specials = spelled
        return self.reader.read(spelled.final_text if self.ended else spelled.certain_text, final=bool(self.ended))

    def _stop_reason(self) -> str | int | None:
        if self.ended != "stop":
            return "no token is allowed" if self.status == Status.NO_TOKEN_LEFT else None
        found = self.detokenizer.first_stop if self.detokenizer else None
        return found[1] if found else self.tokens[-1]


def _tally(trials: list[list[int]], *, stopped: bool) -> tuple[list[int], list[int]]:
    """The position of each draft that counts, and of each accepted one."""
    drafted = [position for place, offered, _ in trials if place == 0 for position in range(offered)]
    if stopped and trials:  # the drafts after a stop were never judged
        place, offered, _ = trials[-1]
        del drafted[len(drafted) - max(0, offered - place - 1) :]
    return drafted, [place for place, _, accepted in trials if accepted]
