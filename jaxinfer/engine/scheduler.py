"""Decides which requests hold the batch's rows and what they do next, so that the device never runs out of blocks.

First come, first served. When the pool runs short, the newest request goes back to wait, and is recomputed from
whatever the prefix cache still has of it.
"""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.engine.block_pool import BlockPool
from jaxinfer.engine.config import Counters, EngineConfig
from jaxinfer.engine.plan import Demand, Needs, StepPlan, StepResults
from jaxinfer.engine.prefix_cache import Hit, PrefixCache
from jaxinfer.engine.request import PATIENT, STREAMING, GenerateRequest, OutputMode, Request, ScoreRequest
from jaxinfer.engine.rounds import ROUND_STEPS, prefill_tokens, round_steps
from jaxinfer.engine.running import RunningRequest
from jaxinfer.text.pairs import common_length

logger = logging.getLogger(__name__)
Counts = collections.Counter[str]  # of blocks, by group
IsReady = Callable[[Demand], bool]  # whether the programs for it are compiled


class Scheduler:
    """A plan may be made while the one before it is in flight. It then holds only what no result of that can undo.

    When no plan is made ahead, a **round** is a plan that decodes, after one that only prefills if there is such.
    """

    def __init__(self, config: EngineConfig, counters: Counters, requests: Iterable[Request] = ()) -> None:
        self.pools = {name: BlockPool(spec, config.layout) for spec, name in config.layout.group_names.items()}
        self.waiting = collections.OrderedDict.fromkeys(requests)
        self.running: dict[Request, RunningRequest] = {}  # oldest first
        self.mid_round = False
        self._prefix_cache = PrefixCache(self.pools, config.layout, config.max_snapshots)
        self._config, self._counters = config, counters
        self._free_rows = list(reversed(range(config.layout.num_seqs)))
        self._awaited: dict[Request, tuple[RunningRequest, int]] = {}  # whose prefill it waits for, and up to where
        self._held_back: list[Request] = []  # some that wait only for other prompts to be prefilled

    @property
    def tables(self) -> dict[str, BlockTable]:
        return {name: pool.blocks for name, pool in self.pools.items()}

    def plan(self, is_ready: IsReady = lambda demand: True, *, overlaps: bool = False) -> StepPlan:
        """Assigns every block that the step may write, drafts and lookahead included.

        `overlaps` says that plans are made ahead, and not in rounds.
        """
        if self._needs_results():
            return StepPlan(self.tables)
        tiles = 0 if self.mid_round and not overlaps else self._prefill_tiles()
        arrivals = self._admit(tiles, is_ready) if tiles else []
        for each in self.running.values():
            if each.shares and each.next_snapshot == each.planned:
                self._prefix_cache.snapshot_early(each.lease)
        runs = self._choose_prefill(tiles)
        # A prompt that ends in a round also gets its first tokens in it, so the others' step waits for that.
        ends_a_prompt = not overlaps and any(count == each.to_prefill for each, count in runs.items())
        decoding, steps = ([], 0) if ends_a_prompt else self._choose_decode(overlaps)
        self.mid_round = bool(runs) and not decoding and not overlaps
        if not (arrivals or runs or decoding):
            return StepPlan(self.tables)
        lengths = {each.row: each.planned + count for each, count in runs.items()} | self._reaches(decoding, steps)
        self._prefix_cache.make_room({name: pool.missing(lengths) for name, pool in self.pools.items()})
        for pool in self.pools.values():
            pool.grow(lengths)
        plan = StepPlan(
            tables=self.tables,
            copies={name: pool.take_copies() for name, pool in self.pools.items()},
            arrivals=[each.work() for each in arrivals],
            prefill=[each.work(count) for each, count in runs.items()],
            decode=[each.work() for each in decoding],
            steps=steps,
            demand=self._demand(),
        )
        for each, count in runs.items():
            each.tokens_in_flight += count
        for each in decoding:
            each.steps_in_flight += steps
        return plan

    def apply(self, plan: StepPlan, results: StepResults) -> list[Request]:
        """Takes in the results of the oldest plan in flight. Returns the requests that have something new."""
        changed = []
        for work, prefilled in zip(plan.prefill, results.prefilled, strict=True):
            if running := self.running.get(request := work.request):  # unless it has ended since
                running.tokens_in_flight -= work.to_prefill
                # A NaN may have spread to the earlier tokens of its chunk, and other prompts must not inherit it.
                running.shares = running.shares and not prefilled.non_finite
                if isinstance(request, GenerateRequest):
                    request.extend_prompt_logprobs(prefilled)
                elif prefilled.logprobs:
                    request.extend(prefilled, self._counters)
                    changed.append(request)
                self._settle(running, running.cached + work.to_prefill)
        for work, produced in zip(plan.decode, results.produced, strict=True):
            if running := self.running.get(request := work.request):
                # The device leaves a row alone once it has ended there.
                running.steps_in_flight = 0 if produced.ended else running.steps_in_flight - plan.steps
                request.extend(produced, self._counters)
                changed.append(request)
                self._settle(running, running.cached + len(produced.tokens))
        return changed

    def remove(self, request: Request) -> None:
        """What it has computed stays in the prefix cache. Nobody goes on from an error or a scored choice."""
        self.waiting.pop(request, None)
        self._awaited.pop(request, None)
        if running := self.running.pop(request, None):
            length = min(running.cached, len(request.tokens) - 1)  # a stop string may have cut the tokens short
            has_moved_on = length < running.cached or running.is_in_flight
            dead_end = request.ended == "error" or (request.ended and isinstance(request, ScoreRequest))
            if running.shares and not (has_moved_on and self._prefix_cache.needs_snapshots) and not dead_end:
                self._prefix_cache.add_resume_point(running.lease, request.cache_key, length, leaving=True)
            self._prefix_cache.release(running.lease)
            self._free_rows.append(running.row)

    def preempt_newest(self) -> None:
        request = next(reversed(self.running))
        logger.debug("Preempting %s at %d tokens.", request.label, len(request.tokens))
        self.remove(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self._counters.preemptions += 1

    def _needs_results(self) -> bool:
        """Whether the next plan must wait for the one in flight: to follow a grammar, or to preempt."""
        in_flight = [each for each in self.running.values() if each.is_in_flight]
        has_grammar = any(each.steps_in_flight and each.request.has_grammar for each in in_flight)
        return bool(in_flight) and (has_grammar or not self._fits(self._needs(self.running.values(), 1)))

    def _demand(self) -> Demand:
        config, running = self._config, self.running.values()
        expected = [each.to_prefill - each.tokens_in_flight for each in running]
        expected += [len(each.tokens) for each in itertools.islice(self.waiting, config.layout.num_seqs)]
        callers = {(request.call_id, request.output_mode == OutputMode.LISTEN) for request in self.running}
        return Demand(
            needs=tuple(dict.fromkeys(request.needs for request in self.running)),
            rows=len(running),
            expected_tokens=config.tile_width * sum(map(config.tiles_for, expected)),
            expected_rows=len(running) + len(self.waiting),
            may_wait=len(callers) == 1 and not any(listens for _, listens in callers),
        )

    def _prefill_tiles(self) -> int:
        waiting = list(itertools.islice(self.waiting, self._config.layout.num_seqs))
        backlog = sum(each.to_prefill for each in self.running.values()) + sum(len(each.tokens) for each in waiting)
        requests = [*self.running, *waiting[: len(self._free_rows)]]
        return max(1, prefill_tokens(self._config, requests, backlog) // self._config.tile_width)

    def _admit(self, most_tiles: int, is_ready: IsReady) -> list[RunningRequest]:
        """Preempts until all can take a step, then starts those that fit."""
        while not self._fits(self._needs(self.running.values(), 1)):  # one request always fits
            self.preempt_newest()
        admitted: list[RunningRequest] = []
        self._held_back = []
        if not (self.waiting and self._free_rows):
            return admitted

        # Those that run are promised a whole round, or a newcomer would be preempted as soon as it was prefilled.
        promised = self._needs(self.running.values(), ROUND_STEPS)
        prefilling = [each for each in self.running.values() if each.to_prefill]
        for request in itertools.islice(self._compiled(admitted, is_ready), len(self._free_rows)):
            leader, shared = self._awaited.get(request, (None, 0))
            if leader and leader in prefilling and leader.cached < shared:
                self._held_back.append(request)
                continue
            self._awaited.pop(request, None)
            hit = self._prefix_cache.match(request.cache_key, request.reusable)
            if self._follows_another(request, hit, prefilling):
                self._held_back.append(request)
                continue
            if not self._fits(promised + self._needs_to_start(request, hit)):
                break
            tiles = sum(self._config.tiles_for(each.next_run) for each in prefilling)
            if hit.length < len(request.tokens) - 1 and tiles >= most_tiles:
                self._held_back.append(request)
                break
            admitted.append(running := self._start(request, hit))
            prefilling += [running] if running.to_prefill else []
            promised += self._needs([running], ROUND_STEPS)
        for running in admitted:
            del self.waiting[running.request]
        return admitted

    def _compiled(self, admitted: list[RunningRequest], is_ready: IsReady) -> Iterator[Request]:
        """The waiting requests that can join those `admitted`, and keep no other caller waiting for the compiler."""
        sent_back = itertools.takewhile(lambda request: request.num_cached_tokens is not None, self.waiting)
        calls, demand = {request.call_id for request in (*self.running, *sent_back)}, self._demand()

        @functools.cache
        def has_programs(needs: Needs, num_admitted: int) -> bool:
            kinds = dict.fromkeys([*demand.needs, *(each.request.needs for each in admitted), needs])
            rows, with_room = demand.rows + num_admitted + 1, 2 * demand.expected_rows
            return is_ready(Demand(tuple(kinds), rows, demand.expected_tokens, with_room, may_wait=False))

        for request in self.waiting:
            # A listener must expect others at any time.
            is_alone = request.output_mode != OutputMode.LISTEN and calls <= {request.call_id}
            if is_alone or has_programs(request.needs, len(admitted)):
                yield request

    def _choose_prefill(self, tiles: int) -> dict[RunningRequest, int]:
        """How many tokens each prefills now."""
        runs = {}
        for running in self.running.values():
            if count := min(running.next_run, tiles * self._config.tile_width):
                runs[running] = count
                tiles -= self._config.tiles_for(count)
        return runs

    def _choose_decode(self, overlaps: bool) -> tuple[list[RunningRequest], int]:
        """Who decodes, and for how many steps."""
        ready, prefilling = [], self._held_back[:]
        for each in self.running.values():
            if each.to_prefill > each.tokens_in_flight or each.next_snapshot is not None:
                prefilling.append(each.request)
            elif isinstance(each.request, GenerateRequest) and not each.is_sure_to_end:
                ready.append(each)
        # A call that returns all its answers at once is done sooner if it first fills the batch with its own prompts.
        calls = {request.call_id for request in prefilling}
        if all(each.request.call_id in calls and each.request.output_mode in PATIENT for each in ready):
            return [], 0
        streams = (each for each in ready if each.request.output_mode in STREAMING)
        awaits_first = any(not each.request.logprobs and not each.steps_in_flight for each in streams)
        if prefilling or awaits_first or any(each.request.is_guided_by_the_host for each in ready):
            return ready, 1
        modes = {each.request.output_mode for each in ready}
        steps = min(round_steps(self._config, mode, len(ready)) for mode in modes)
        if self.waiting:  # a row that has ended is idle until the host hears of it, a plan later if they overlap
            steps = min(steps, ROUND_STEPS // (1 + overlaps))
        while steps > 1 and not self._fits(self._needs(ready, steps)):
            steps -= 1
        return ready, steps

    def _settle(self, running: RunningRequest, cached: int) -> None:
        """Files what the row has cached up to that length, and takes back the blocks that it does not need."""
        running.cached, request = cached, running.request
        passed = sorted(length for length in running.resume_points if length <= cached)
        running.resume_points.difference_update(passed)
        if running.shares:
            self._prefix_cache.add_pages(running.lease, request.cache_key, min(cached, len(request.tokens) - 1))
            for length in passed:
                self._prefix_cache.add_resume_point(running.lease, request.cache_key, length)
        self._prefix_cache.drop_early_snapshot(running.lease)
        for name, pool in self.pools.items():
            reach = request.max_length if running.is_in_flight else cached + self._config.lookahead.get(name, 0)
            pool.shrink(running.row, pool.spec.first_live(cached), pool.spec.blocks_for(reach))

    def _start(self, request: Request, hit: Hit) -> RunningRequest:
        cache, caching = self._prefix_cache, self._config.caching
        lengths = {request.prompt_length - 1, request.next_turn_at - cache.next_tokens, self._whole_pages(hit.seen)}
        if cache.needs_snapshots:
            lengths.update(range(0, request.reusable, self._config.snapshot_interval))
        lengths = {length for length in lengths if hit.length < length < len(request.tokens) and caching}
        lease = cache.lease(self._free_rows.pop(), hit)
        lead = self._config.lead
        self.running[request] = RunningRequest(
            request, lease, hit.length, lengths, caching, cache.needs_snapshots, lead
        )
        if request.num_cached_tokens is None:
            request.num_cached_tokens = hit.length
            self._counters.prompt_tokens += request.prompt_length
            self._counters.cached_tokens += hit.length
        return self.running[request]

    def _follows_another(self, request: Request, hit: Hit, prefilling: list[RunningRequest]) -> bool:
        """Whether one of those is about to cache more of this request's prompt. If so, it is asked to keep that."""
        ahead = self._prefix_cache.next_tokens
        least = min(self._whole_pages(hit.length) + self._config.layout.options.page_size, request.reusable)
        if not self._config.caching or least == hit.length:
            return False
        nearby = slice(hit.length, least + ahead)
        for running in prefilling:
            if running.request.adapter == request.adapter and running.request.tokens[nearby] == request.tokens[nearby]:
                shared = min(
                    common_length(running.request.tokens, request.tokens) - ahead, len(running.request.tokens) - 1
                )
                shared = request.reusable if shared >= request.reusable else self._whole_pages(shared)
                if shared > max(hit.length, running.cached):
                    if shared >= running.planned or not self._prefix_cache.needs_snapshots:
                        running.resume_points.add(shared)
                    self._awaited[request] = running, shared
                    return True
        return False

    def _whole_pages(self, length: int) -> int:
        """Rounds down to whole pages of one rank, so that DCP does not move a snapshot."""
        return length - length % self._config.layout.options.page_size

    def _reach(self, request: Request, steps: int) -> int:
        """The length that its writes may reach in so many steps after prefill, whatever is cached or accepted."""
        return min(len(request.tokens) + self._config.growth(steps), request.max_length) - 1

    def _reaches(self, running: Iterable[RunningRequest], steps: int) -> dict[int, int]:
        return {each.row: self._reach(each.request, each.steps_in_flight + steps) for each in running}

    def _needs(self, running: Collection[RunningRequest], steps: int) -> Counts:
        """In a window, the rest of a long prompt takes the blocks that it leaves behind, unless others hold them."""
        long = [each for each in running if each.to_prefill > each.lead]
        reaches, counts = self._reaches(running, steps), Counts()
        far = {each.row: reaches.pop(each.row) for each in long}
        for name, pool in self.pools.items():
            most = self._config.most_blocks(pool.spec, steps)
            capped = (min(pool.missing({row: reach}), most - pool.num_own(row)) for row, reach in far.items())
            counts[name] = pool.missing(reaches) + sum(capped)
        return counts

    def _needs_to_start(self, request: Request, hit: Hit) -> Counts:
        counts = Counts({name: pool.spec.blocks_for(self._reach(request, 1)) for name, pool in self.pools.items()})
        most = Counts({name: self._config.most_blocks(pool.spec, 1) for name, pool in self.pools.items()})
        return (counts - Counts(self._prefix_cache.spared_by(hit))) & most

    def _fits(self, counts: Counts) -> bool:
        return all(count <= self.pools[name].num_available for name, count in counts.items())
