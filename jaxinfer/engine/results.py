"""What `LLM` returns."""

import dataclasses
from typing import Literal

from jaxinfer.engine.ledger import PoolUse

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    text: str | None  # without the stop token or stop string; None when there is no tokenizer
    token_ids: list[int]  # a stop token is the last
    logprobs: list[float]  # one per token, before penalties, temperature and truncation
    top_logprobs: list[dict[int, float]] | None  # per token, the likeliest first, if `logprobs` was set
    finish_reason: FinishReason | None  # None while it is unfinished, in `stream` and `step`
    prompt_index: int
    sample_index: int
    prompt_token_ids: list[int]
    request_id: int = 0  # shared by the samples of a prompt
    num_cached_tokens: int = 0  # of the prompt, served by the prefix cache
    num_drafted: int = 0
    num_accepted: int = 0

    def __repr__(self) -> str:
        content = self.token_ids if self.text is None else self.text
        return f"Completion({content!r}, {len(self.token_ids)} tokens, finish_reason={self.finish_reason!r})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Likelihood:
    """Of a continuation, given its context."""

    token_ids: list[int]
    logprobs: list[float]  # one per token
    total: float
    is_greedy: bool  # whether greedy decoding would produce it
    prompt_index: int
    num_cached_tokens: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """The first three are as of now, and the rest are counts since the `LLM` was made."""

    pools: dict[str, PoolUse]  # by cache group
    num_running: int
    num_waiting: int
    num_prompt_tokens: int
    num_cached_tokens: int  # of those, the ones that the prefix cache served
    num_generated_tokens: int
    num_preemptions: int
    drafted_by_position: list[int]
    accepted_by_position: list[int]
    num_compilations: int  # distinct programs that it has run; a process compiles each once

    @property
    def hit_rate(self) -> float:
        return self.num_cached_tokens / max(1, self.num_prompt_tokens)

    @property
    def acceptance_rate(self) -> float:
        return sum(self.accepted_by_position) / max(1, sum(self.drafted_by_position))
