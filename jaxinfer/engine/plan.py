"""What the scheduler asks of the runner in one step, and what it gets back. It is all plain data on the host."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.core.status import Status
from jaxinfer.engine.adapters import RequestAdapter
from jaxinfer.engine.results import FinishReason
from jaxinfer.sampling.automata import Automaton
from jaxinfer.sampling.constraints import Widths


class Work(NamedTuple):
    request: Any  # a Request
    row: int
    cached: int  # tokens, with those that the plan before this one prefills
    to_prefill: int = 0


class Needs(NamedTuple):
    """What a request asks of the programs that run it. Most requests ask the same."""

    adapter: RequestAdapter | None
    scored_top: int | None  # the likeliest tokens that its prefill reports, if that scores
    top: int | None = None  # those that its decoding reports, if it decodes
    stops: int = 0  # columns of stop tokens
    widths: Widths | None = None  # if it is constrained
    automaton: Automaton | None = None


class Demand(NamedTuple):
    """What all the running requests together ask of the programs."""

    needs: tuple[Needs, ...] = ()  # each kind once
    rows: int = 0
    # The work that is on its way, for which a program's size should be good too.
    expected_tokens: int = 0
    expected_rows: int = 0
    # Whether they serve one call that blocks. It waits for a compilation, so its numbers are repeatable.
    may_wait: bool = True


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """It prefills, decodes or does both, after its copies and arrivals. Every block that it writes is in its tables."""

    tables: dict[str, BlockTable]  # by group, with a last row that is empty
    copies: dict[str, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)  # source and target, in order
    arrivals: Sequence[Work] = ()  # the rows that have a new request
    prefill: Sequence[Work] = ()
    decode: Sequence[Work] = ()
    steps: int = 0  # of decoding; 1 beside a prefill
    demand: Demand = dataclasses.field(default_factory=Demand)

    def __bool__(self) -> bool:
        return bool(self.arrivals or self.prefill or self.decode)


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


class StepResults(NamedTuple):
    prefilled: list[Prefilled]  # one for each of the plan's rows
    produced: list[Produced]
