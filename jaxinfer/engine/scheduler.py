"""Decides which requests hold the batch's rows and what they do next, so that the device never runs out of blocks.

First come, first served. When the pool runs short, the newest request goes back to wait, and is recomputed from
whatever the prefix cache still has of it.
"""

import collections
import dataclasses
from collections.abc import Iterable

from jaxinfer.cache.occupancy import Occupancy, Owner
from jaxinfer.engine.block_pool import new_pools
from jaxinfer.engine.config import Counters, EngineConfig
from jaxinfer.engine.prefix_cache import Hit, PrefixCache, PrefixLease
from jaxinfer.engine.request import GenerateRequest, OutputMode, Request, ScoreRequest
from jaxinfer.text.pairs import common_length

# Decode steps in a round trip to the host, which on an accelerator costs about as much as a step.
ROUND_STEPS = 16
CPU_STEPS = {
    OutputMode.STREAM: 1,
    OutputMode.STEP: ROUND_STEPS,
    OutputMode.CHECK: ROUND_STEPS,
    OutputMode.END: ROUND_STEPS,
}
ACCELERATOR_STEPS = {
    OutputMode.STREAM: 4,
    OutputMode.STEP: ROUND_STEPS,
    OutputMode.CHECK: ROUND_STEPS,
    OutputMode.END: 64,
}
MAX_STEPS = max(ACCELERATOR_STEPS.values())


@dataclasses.dataclass(eq=False)
class RunningRequest:
    request: Request
    lease: PrefixLease
    cached: int
    resume_points: set[int]  # lengths still ahead that others are likely to resume from
    shares: bool  # whether what it computes goes into the prefix cache

    @property
    def row(self) -> int:
        return self.lease.row

    @property
    def to_prefill(self) -> int:
        return len(self.request.tokens) - 1 - self.cached  # the last token enters through a decode step


class Scheduler:
    def __init__(self, settings: EngineConfig, counters: Counters, requests: Iterable[Request]) -> None:
        self.pools = new_pools(settings.layout)
        self.waiting = collections.OrderedDict.fromkeys(requests)
        self.seats: dict[Request, RunningRequest] = {}  # oldest first
        self._index = PrefixCache(self.pools, settings.layout)
        self._settings, self._counters = settings, counters
        self._budget_tiles = settings.budget // settings.tile_width
        self._free_rows = list(reversed(range(settings.layout.num_seqs)))
        self._awaited: dict[
            Request, tuple[RunningRequest, int]
        ] = {}  # whose prefill a request waits for, and up to where
        self._held_back: list[Request] = []  # some that wait only for other prompts to be prefilled

    def admit(self) -> list[RunningRequest]:
        """Preempts until all can take a step, then seats those that fit. Returns the new seats."""
        while not self._fits(self._needs(self.seats.values(), 1)):  # one request always fits
            self.preempt_newest()

        # Those that run are promised a whole round, or a newcomer would be preempted as soon as it was prefilled.
        promised = self._needs(self.seats.values(), ROUND_STEPS)
        prefilling = [seat for seat in self.seats.values() if seat.to_prefill]
        admitted: list[RunningRequest] = []
        self._held_back, open_rows = [], len(self._free_rows)
        for request, _ in zip(self.waiting, range(open_rows), strict=False):
            leader, shared = self._awaited.get(request, (None, 0))
            if leader and leader in prefilling and leader.cached < shared:
                self._held_back.append(request)
                continue
            self._awaited.pop(request, None)
            hit = self._index.match(request.tokens, request.reusable)
            if self._follows_another(request, hit, prefilling):
                self._held_back.append(request)
                continue
            if not self._fits(promised + self._needs_to_start(request, hit)):
                break
            tiles = sum(self._settings.tiles_for(self._next_run(seat)) for seat in prefilling)
            if hit.length < len(request.tokens) - 1 and tiles >= self._budget_tiles:
                self._held_back.append(request)
                break
            admitted.append(seat := self._seat(request, hit))
            prefilling += [seat] if seat.to_prefill else []
            promised += self._needs([seat], ROUND_STEPS)
        for seat in admitted:
            del self.waiting[seat.request]
        return admitted

    def plan_prefill(self) -> dict[RunningRequest, int]:
        """How many tokens each seat prefills now. Their blocks are free."""
        runs, tiles = {}, self._budget_tiles
        for seat in self.seats.values():
            if count := min(self._next_run(seat), tiles * self._settings.tile_width):
                runs[seat] = count
                tiles -= self._settings.tiles_for(count)
        self._index.make_room(self._missing((seat, seat.cached + count) for seat, count in runs.items()))
        return runs

    def plan_decode(self) -> tuple[list[RunningRequest], int]:
        """Who decodes, and for how many steps. The blocks of them all are free, drafts and lookahead included."""
        seats = [seat for seat in self.seats.values() if not seat.to_prefill]
        prefilling = self._held_back + [seat.request for seat in self.seats.values() if seat.to_prefill]
        # A call that returns all its answers at once is done sooner if it first fills the batch with its own prompts.
        calls_still_prefilling = {id(request.inbox) for request in prefilling}
        if not seats or all(id(seat.request.inbox) in calls_still_prefilling and _is_patient(seat) for seat in seats):
            return [], 0
        steps = 1 if prefilling else ROUND_STEPS if self.waiting else MAX_STEPS
        by_pace = CPU_STEPS if self._settings.on_cpu else ACCELERATOR_STEPS
        for sample in (seat.request for seat in seats if isinstance(seat.request, GenerateRequest)):
            awaits_first = sample.output_mode == OutputMode.STREAM and not sample.logprobs
            steps = min(steps, 1 if awaits_first else by_pace[sample.output_mode])
        while steps > 1 and not self._fits(self._needs(seats, steps)):
            steps -= 1
        self._index.make_room(self._needs(seats, steps))
        return seats, steps

    def settle(self, seat: RunningRequest, cached: int) -> None:
        """Takes note that a program has brought the seat's cache to that length."""
        seat.cached, request = cached, seat.request
        passed = sorted(mark for mark in seat.resume_points if mark <= cached)
        seat.resume_points.difference_update(passed)
        if seat.shares:
            self._index.add_pages(seat.lease, request.tokens, min(cached, len(request.tokens) - 1))
            for mark in passed:
                self._index.add_resume_point(seat.lease, request.tokens, mark)
        if request.ended:
            self.remove(request)

    def preempt_newest(self) -> None:
        request = next(reversed(self.seats))
        self.remove(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self._counters.preemptions += 1

    def remove(self, request: Request) -> None:
        """What it has computed stays in the prefix cache. Nobody goes on from an error or a scored choice."""
        self.waiting.pop(request, None)
        self._awaited.pop(request, None)
        if seat := self.seats.pop(request, None):
            length = min(seat.cached, len(request.tokens) - 1)  # a stop string may have cut the tokens short
            resumable = length == seat.cached or not self._index.needs_snapshots
            dead_end = request.ended == "error" or (request.ended and isinstance(request, ScoreRequest))
            if seat.shares and resumable and not dead_end:
                self._index.add_resume_point(seat.lease, request.tokens, length, leaving=True)
            self._index.release(seat.lease)
            self._free_rows.append(seat.row)

    def occupancy(self) -> list[Occupancy]:
        return [
            Occupancy(
                name,
                pool.spec,
                [Owner(request.label, seat.cached, pool.held(seat.row)) for request, seat in self.seats.items()],
                pool.pins > 0,
            )
            for name, pool in self.pools.items()
        ]

    def _seat(self, request: Request, hit: Hit) -> RunningRequest:
        resume_points = {
            request.prompt_length - 1,
            request.next_turn_at - self._index.next_tokens,
            self._whole_pages(hit.seen),
        }
        if self._index.needs_snapshots:
            resume_points.update(range(0, request.reusable, self._settings.snapshot_interval))
        resume_points = {
            mark for mark in resume_points if hit.length < mark < len(request.tokens) and self._settings.caching
        }
        self.seats[request] = RunningRequest(
            request, self._index.lease(self._free_rows.pop(), hit), hit.length, resume_points, self._settings.caching
        )
        if request.num_cached_tokens is None:
            request.num_cached_tokens = hit.length
            self._counters.prompt_tokens += request.prompt_length
            self._counters.cached_tokens += hit.length
        return self.seats[request]

    def _follows_another(self, request: Request, hit: Hit, prefilling: list[RunningRequest]) -> bool:
        """Whether one of those is about to cache more of this request's prompt. If so, it is asked to keep that."""
        ahead = self._index.next_tokens
        least = min(self._whole_pages(hit.length) + self._settings.layout.options.page_size, request.reusable)
        if not self._settings.caching or least == hit.length:
            return False
        nearby = slice(hit.length, least + ahead)
        for seat in prefilling:
            if seat.request.tokens[nearby] == request.tokens[nearby]:
                shared = min(common_length(seat.request.tokens, request.tokens) - ahead, len(seat.request.tokens) - 1)
                shared = request.reusable if shared >= request.reusable else self._whole_pages(shared)
                if shared > max(hit.length, seat.cached):
                    seat.resume_points.add(shared)
                    self._awaited[request] = seat, shared
                    return True
        return False

    def _whole_pages(self, length: int) -> int:
        """In the pages of one rank, so that DCP does not move a snapshot."""
        return length - length % self._settings.layout.options.page_size

    def _next_run(self, seat: RunningRequest) -> int:
        """A snapshot is taken between programs, so a run ends at the next mark."""
        return (
            min(seat.resume_points) - seat.cached
            if seat.resume_points and self._index.needs_snapshots
            else seat.to_prefill
        )

    def _reach(self, request: Request, steps: int) -> int:
        """The length that its writes may reach in so many steps after prefill, whatever is cached or accepted."""
        growth = steps * (self._settings.num_drafts + 1) + self._settings.lookahead
        return min(len(request.tokens) + growth, request.max_length) - 1

    def _needs(self, seats: Iterable[RunningRequest], steps: int) -> collections.Counter[str]:
        return self._missing((seat, self._reach(seat.request, steps)) for seat in seats)

    def _missing(self, lengths: Iterable[tuple[RunningRequest, int]]) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        for seat, length in lengths:
            for name, pool in self.pools.items():
                counts[name] += pool.missing(seat.row, length)
        return counts

    def _needs_to_start(self, request: Request, hit: Hit) -> collections.Counter[str]:
        """Only the pages that a running sequence holds already come at no cost."""
        reach = self._reach(request, 1)
        counts = collections.Counter({name: pool.spec.blocks_for(reach) for name, pool in self.pools.items()})
        counts.subtract(name for node in hit.path if node.users for name in node.blocks)
        return counts

    def _fits(self, counts: collections.Counter[str]) -> bool:
        return all(count <= self.pools[name].num_available for name, count in counts.items())


def _is_patient(seat: RunningRequest) -> bool:
    return isinstance(seat.request, GenerateRequest) and seat.request.output_mode in (OutputMode.CHECK, OutputMode.END)
