"""A request while it holds a row: how far it has come, and how far it has been planned."""

import dataclasses

from jaxinfer.engine.plan import Work
from jaxinfer.engine.prefix_cache import PrefixLease
from jaxinfer.engine.request import Request


@dataclasses.dataclass(eq=False)
class RunningRequest:
    request: Request
    lease: PrefixLease
    cached: int
    resume_points: set[int]  # lengths still ahead that others are likely to resume from
    shares: bool  # whether what it computes goes into the prefix cache
    needs_snapshots: bool  # at its resume points
    lead: int  # the most tokens of prefill that it may have in flight
    # Its part in the plans whose results have not come.
    tokens_in_flight: int = 0
    steps_in_flight: int = 0

    @property
    def row(self) -> int:
        return self.lease.row

    @property
    def to_prefill(self) -> int:
        return len(self.request.tokens) - 1 - self.cached  # the last token enters through a decode step

    @property
    def planned(self) -> int:
        return self.cached + self.tokens_in_flight

    @property
    def is_in_flight(self) -> bool:
        return bool(self.tokens_in_flight or self.steps_in_flight)

    @property
    def is_sure_to_end(self) -> bool:
        return len(self.request.tokens) + self.steps_in_flight >= self.request.max_length

    @property
    def next_snapshot(self) -> int | None:
        """The length at which that is to be taken."""
        if not (self.needs_snapshots and self.resume_points):
            return None
        return min(self.resume_points - ({self.planned} if self.lease.snapshot else set()), default=None)

    @property
    def next_run(self) -> int:
        """The tokens that it can prefill in the next plan. A snapshot is taken between plans, so a run ends there."""
        end = self.next_snapshot
        return min(self.to_prefill if end is None else end - self.cached, self.lead) - self.tokens_in_flight

    def work(self, count: int = 0) -> Work:
        return Work(self.request, self.row, self.planned, count)
