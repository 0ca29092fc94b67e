"""What the scheduler asks of the runner in one step, and what it gets back. It is all plain data on the host."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.core.status import Status
from jaxinfer.engine.results import FinishReason

MAX_STEPS = 64  # of decoding, in one plan


class Work(NamedTuple):
    request: Any  # a Request
    row: int
    cached: int  # tokens
    to_prefill: int = 0


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """It prefills or decodes, after its copies and arrivals. Every block that it will write is in its tables."""

    tables: dict[str, BlockTable]  # by group, with a last row that is empty
    copies: dict[str, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)  # source and target, in order
    arrivals: Sequence[Work] = ()  # the rows that have a new request
    prefill: Sequence[Work] = ()
    decode: Sequence[Work] = ()
    steps: int = 0  # of decoding
    adapters: Sequence[Any] = ()  # of all running requests
    # The work that is on its way, for which a program's size should be good too.
    expected_tokens: int = 0
    expected_rows: int = 0


class Prefilled(NamedTuple):
    """What a run of prefill gave a row."""

    logprobs: list[float]  # of a scored continuation's new tokens
    is_greedy: bool
    non_finite: bool  # whether a hidden state was
    top_logprobs: Sequence[dict[int, float]] = ()  # if any row asked for them


class Produced(NamedTuple):
    """What some steps of decoding gave a row."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    ended: FinishReason | None
    trials: list[list[int]]  # see Emitted
    status: Status = Status.OK
