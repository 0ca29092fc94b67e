"""The engine's step, and all its state. One thread owns it, so nothing here takes a lock.

Only the requests are precious. After a step that failed, the scheduler and the donated arrays are made anew, and the
requests are recomputed.
"""

import collections
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxinfer.cache.occupancy import Occupancy, Owner
from jaxinfer.core.errors import EngineClosed
from jaxinfer.engine.block_pool import BlockPool
from jaxinfer.engine.config import Counters, EngineConfig
from jaxinfer.engine.hosts import executor_for
from jaxinfer.engine.plan import StepPlan, StepResults
from jaxinfer.engine.request import AWAITED, Request
from jaxinfer.engine.results import Stats
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.weights import Weights
from jaxinfer.models.hooks import Hooks

logger = logging.getLogger(__name__)
IDLE_SECONDS = 0.01


class EngineCore:
    def __init__(self, weights: Weights, config: EngineConfig) -> None:
        self.config, self._counters = config, Counters()
        self.executor = executor_for(weights, config)
        self.scheduler, self.runner = Scheduler(config, self._counters), Runner(self.executor, config)
        self.histories: dict[int, list[Stats]] = {}  # those being recorded
        self.unfinished: dict[Request, None] = {}
        self._wanted: set[Request] = set()  # those of them whose next step is sure to be wanted
        self._in_flight: collections.deque[tuple[StepPlan, Callable[[], StepResults]]] = collections.deque()
        self._closed = False
        self._made_at = time.perf_counter()

    def run_round(self, is_wanted: Callable[[], bool]) -> Iterator[Request]:
        """Prefills a chunk and decodes a few tokens. Yields the requests that have something new."""
        while self.unfinished and is_wanted():
            yield from self._step()
            if not self.scheduler.mid_round:
                self._record()
                return

    def _step(self) -> list[Request]:
        """Takes in one plan's results. If more are sure to be wanted, it first starts the plan after that."""
        overlaps = bool(self._wanted)
        while len(self._in_flight) < (2 if overlaps else 1):
            if not (plan := self.scheduler.plan(self.runner.prepare, overlaps=overlaps)):
                break
            self._in_flight.append((plan, self.runner.start(plan)))
        if not self._in_flight:
            if not self.scheduler.running:  # all wait for the compiler
                time.sleep(IDLE_SECONDS)
            return []
        plan, results = self._in_flight.popleft()
        changed = self.scheduler.apply(plan, results())
        if plan.prefill or plan.decode:
            self._record()  # before those that have ended give their blocks back
        self.remove([request for request in changed if request.ended])
        return changed

    def add(self, requests: Iterable[Request]) -> None:
        live = dict.fromkeys(request for request in requests if not request.ended)
        self.unfinished |= live
        self._wanted.update(request for request in live if request.output_mode in AWAITED)
        self.scheduler.waiting.update(live)

    def remove(self, requests: Sequence[Request]) -> None:
        """Those that have not ended are aborted."""
        for request in requests:
            request.ended = request.ended or "abort"
            self.scheduler.remove(request)
        for request in requests:  # last, so that after a failure `unfinished` still shows whose end is not reported
            self.unfinished.pop(request, None)
        self._wanted.difference_update(requests)
        if self._in_flight and not self._wanted:  # the callers may now donate the weights
            self.runner.wait()
            if not self.scheduler.running:
                self._drop_in_flight()

    def replace_weights(self, weights: Weights) -> None:
        if weights.model._adapter is not None and any(request.adapter for request in self.unfinished):
            raise ValueError("The new model has an adapter, and so do unfinished requests. Let those finish first.")
        self._forget()
        self.executor.use_weights(weights)

    def replace_hooks(self, hooks: Hooks | None) -> None:
        self._forget()
        self.executor.use_hooks(hooks)

    def reset(self) -> None:
        self._in_flight.clear()
        self.runner.release()
        self._forget()

    def close(self) -> None:
        self._closed = True
        self.remove(list(self.unfinished))
        self.runner.wait()
        self.executor.close()
        self.reset()

    def check_usable(self) -> None:
        if self._closed:
            raise EngineClosed("This LLM is closed. Make a new one.")
        self.executor.check_alive()

    def stats(self) -> Stats:
        counters, scheduler, positions = self._counters, self.scheduler, range(self.config.num_drafts)
        return Stats(
            pools={name: pool.use for name, pool in scheduler.pools.items()},
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_prompt_tokens=counters.prompt_tokens,
            num_cached_tokens=counters.cached_tokens,
            num_generated_tokens=counters.generated_tokens,
            num_preemptions=counters.preemptions,
            drafted_by_position=[counters.drafted[position] for position in positions],
            accepted_by_position=[counters.accepted[position] for position in positions],
            num_compilations=self.executor.num_compilations,
            seconds=time.perf_counter() - self._made_at,
        )

    def occupancy(self) -> list[Occupancy]:
        def owners(pool: BlockPool) -> list[Owner]:
            return [
                Owner(each.request.label, each.cached, pool.held(each.row)) for each in self.scheduler.running.values()
            ]

        return [Occupancy(name, pool.spec, owners(pool), pool.pins > 0) for name, pool in self.scheduler.pools.items()]

    def _record(self) -> None:
        for history in self.histories.values():
            history.append(self.stats())

    def _drop_in_flight(self) -> None:
        try:
            while self._in_flight:
                self._in_flight.popleft()[1]()
        except Exception as error:  # which may have taken the pools with it
            logger.info("A step that nobody waits for failed with %s, so the cache is made anew.", repr(error))
            self.reset()

    def _forget(self) -> None:
        """Drops all that is cached, and sends the running requests back to wait."""
        self._drop_in_flight()
        self.unfinished = {request: None for request in self.unfinished if not request.ended}
        self._wanted.intersection_update(self.unfinished)
        self.scheduler = Scheduler(self.config, self._counters, self.unfinished)
