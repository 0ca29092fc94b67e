"""Runs the engine a step at a time, for any number of callers.

Only the requests are precious. After a step that did not finish, the scheduler and the donated arrays are made anew,
and the requests are recomputed.
"""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxinfer.cache.occupancy import Occupancy
from jaxinfer.core.errors import EngineClosed
from jaxinfer.core.interrupts import interruptible
from jaxinfer.engine.compiled_sizes import CompiledSizes, DecodeSize, PrefillSize
from jaxinfer.engine.config import Counters, EngineConfig
from jaxinfer.engine.request import GenerateRequest, Inbox, Request, ScoreRequest
from jaxinfer.engine.results import Stats
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.weights import Weights
from jaxinfer.sampling.packing import stop_columns
from jaxinfer.sampling.params import SamplingParams

Result = TypeVar("Result")


class EngineCore:
    def __init__(self, weights: Weights, settings: EngineConfig) -> None:
        self.weights, self.settings = weights, settings
        self._counters = Counters(*np.zeros((2, settings.num_drafts), np.int64))
        self._sizes = CompiledSizes(settings, weights.model.config.vocab_size)
        self._unfinished: dict[Request, None] = {}
        self._abandoned: collections.deque[Sequence[Request]] = collections.deque()
        self._scheduler = Scheduler(settings, self._counters, ())
        self._batch: Runner | None = None
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._in_doubt = False  # set while the state changes, and so still set after an exception
        self._closed = False
        self._made_at = time.perf_counter()
        self._histories: dict[int, list[Stats]] = {}  # those being recorded

    def submit(self, requests: Sequence[Request]) -> None:
        def enqueue() -> None:
            live = dict.fromkeys(request for request in requests if not request.ended)  # another thread may abort one
            self._unfinished |= live
            self._scheduler.waiting.update(live)

        self._exclusively(enqueue, computes=True)

    def advance(
        self, inbox: Inbox, read: Callable[[Any], Result], waits: Callable[[], bool] = lambda: True
    ) -> list[Result]:
        """Reads what has changed for a caller, after a step if nothing has and it `waits` for more."""

        def step_and_read() -> list[Result]:
            if not inbox and waits():
                self._step()
            return [read(request) for request in inbox]

        return self._exclusively(step_and_read, computes=True, then=inbox.clear)

    def abandon(self, requests: Sequence[Request]) -> None:
        """Aborts them before anything else happens. It takes no lock, so the garbage collector may call it."""
        self._abandoned.append(requests)

    def read(self, reader: Callable[[], Result]) -> Result:
        return self._exclusively(reader)

    def replace_weights(self, weights: Weights) -> None:
        def replace() -> None:
            self.weights = weights
            self._forget()

        self._exclusively(replace)

    def warm_up(self, row_counts: Iterable[int] | None) -> None:
        def run_idle() -> None:
            batch, model, pools = self._ready_batch(), self.weights.placed, self._scheduler.pools
            batch.edit(model, pools, even_if_idle=True)
            for chunk in self._sizes.chunks:
                batch.prefill(model, pools, {}, PrefillSize(chunk, False))
                self._sizes.used.add(PrefillSize(chunk, False))
            for rows in self._sizes.row_counts if row_counts is None else map(self._sizes.rows_for, row_counts):
                batch.decode(model, pools, {}, 0, size := DecodeSize(rows, 0, stop_columns([SamplingParams()])))
                self._sizes.used.add(size)

        self._exclusively(run_idle, computes=True)

    def stats(self) -> Stats:
        return self._exclusively(self._stats)

    def occupancy(self) -> list[Occupancy]:
        return self._exclusively(lambda: self._scheduler.occupancy())  # the scheduler may be replaced on the way

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Stats]]:
        history = [self.stats()]
        self._histories[id(history)] = history
        try:
            yield history
        finally:
            del self._histories[id(history)]
            history.append(self.stats())

    def close(self) -> None:
        def release() -> None:
            self._closed = True
            for request in self._unfinished:
                request.abort()
            self._discard_batch()

        self._exclusively(release)

    @interruptible
    def _exclusively(
        self, action: Callable[[], Result], *, computes: bool = False, then: Callable[[], None] = lambda: None
    ) -> Result:
        # A thread that comes back for its next step would win the lock again, but one that waits is past the turnstile.
        with self._turnstile, self._lock:
            pass
        with self._lock:
            if computes and self._closed:
                raise EngineClosed("This LLM is closed. Make a new one.")
            if computes:
                self.weights.check_alive()
            in_doubt, self._in_doubt = self._in_doubt, True
            if in_doubt:
                self._discard_batch()
            while self._abandoned:
                for request in self._abandoned[0]:
                    request.abort()
                    self._scheduler.remove(request)
                    self._unfinished.pop(request, None)
                self._abandoned.popleft()
            result = action()
            self._in_doubt = False
            then()
            return result

    def _stats(self) -> Stats:
        counters, scheduler = self._counters, self._scheduler
        return Stats(
            pools={name: pool.use for name, pool in scheduler.pools.items()},
            num_running=len(scheduler.seats),
            num_waiting=len(scheduler.waiting),
            num_prompt_tokens=counters.prompt_tokens,
            num_cached_tokens=counters.cached_tokens,
            num_generated_tokens=counters.generated_tokens,
            num_preemptions=counters.preemptions,
            drafted_by_position=counters.drafted.tolist(),
            accepted_by_position=counters.accepted.tolist(),
            num_compilations=len(self._sizes.used) + bool(self._sizes.used),  # `edit` has one size
            seconds=time.perf_counter() - self._made_at,
        )

    def _record(self) -> None:
        for history in list(self._histories.values()):
            history.append(self._stats())

    def _discard_batch(self) -> None:
        if self._batch is not None:
            self._batch.close()
        self._batch = None
        self._forget()

    def _forget(self) -> None:
        """Drops all that is cached, and sends the running requests back to wait."""
        self._unfinished = {request: None for request in self._unfinished if not request.ended}
        self._scheduler = Scheduler(self.settings, self._counters, self._unfinished)

    def _ready_batch(self) -> Runner:
        if self._batch is None:
            self._batch = Runner(self.weights.placed, self.settings)
        return self._batch

    def _step(self) -> None:
        if not self._unfinished:
            return
        batch = self._ready_batch()
        batch.edit(self.weights.placed, self._scheduler.pools, self._scheduler.admit())
        # Not before the edit: a program respells the cache's shardings, and decode would compile for both spellings.
        with self._first_decode_compiling(batch):
            advanced = self._prefill(batch)
        advanced += self._decode(batch)
        for request in advanced:
            if request.ended:
                self._unfinished.pop(request, None)
        self._record()

    @contextlib.contextmanager
    def _first_decode_compiling(self, batch: Runner) -> Iterator[None]:
        """Beside the first prefill, which has to compile too. A GPU's compiler times kernels, so it runs alone."""
        samples = (
            [] if self._sizes.used else [each for each in self._scheduler.seats if isinstance(each, GenerateRequest)]
        )
        if not samples or not self.settings.on_cpu:
            yield
            return
        size = self._sizes.for_decode(_size_for(samples), 1, len(self._unfinished))
        compiling = batch.start_compiling_decode(self.weights.placed, self._scheduler.pools, size)
        yield
        compiling.join()
        self._sizes.used.add(size)

    def _prefill(self, batch: Runner) -> list[Request]:
        scheduler, settings = self._scheduler, self.settings
        if not (runs := scheduler.plan_prefill()):
            return []
        tiles = sum(map(settings.tiles_for, runs.values()))
        expected = [seat.to_prefill for seat in runs]
        expected += [len(each.tokens) for each in itertools.islice(scheduler.waiting, settings.layout.num_seqs)]
        scoring = any(isinstance(seat.request, ScoreRequest) for seat in runs)
        expected_tokens = min(settings.budget, settings.tile_width * sum(map(settings.tiles_for, expected)))
        size = self._sizes.for_prefill(tiles * settings.tile_width, scoring, expected_tokens)
        scores, non_finite = batch.prefill(self.weights.placed, scheduler.pools, runs, size)
        for request, new in scores.items():
            request.extend(*new)
        self._sizes.used.add(size)
        self._record()  # before those that have ended give their blocks back
        for seat, count in runs.items():
            # A NaN may have spread to the earlier tokens of its chunk, and other prompts must not inherit it.
            seat.shares = seat.shares and not non_finite[seat.row]
            scheduler.settle(seat, seat.cached + count)
        return [seat.request for seat in runs]

    def _decode(self, batch: Runner) -> list[GenerateRequest]:
        scheduler, counters = self._scheduler, self._counters
        ready, steps = scheduler.plan_decode()
        if not (seats := {seat.request: seat for seat in ready if isinstance(seat.request, GenerateRequest)}):
            return []
        size = self._sizes.for_decode(_size_for(seats), steps, len(self._unfinished))
        produced = batch.decode(self.weights.placed, scheduler.pools, seats, steps, size)
        self._sizes.used.add(size)
        self._record()
        for (sample, seat), new in zip(seats.items(), produced, strict=True):
            before = len(sample.tokens)
            drafted, accepted = sample.extend(new)
            scheduler.settle(seat, seat.cached + len(new.tokens))
            counters.generated_tokens += len(sample.tokens) - before
            counters.drafted += np.bincount(np.array(drafted, int), minlength=len(counters.drafted))
            counters.accepted += np.bincount(np.array(accepted, int), minlength=len(counters.accepted))
        return list(seats)


def _size_for(samples: Iterable[GenerateRequest]) -> DecodeSize:
    params = [sample.params for sample in samples]
    return DecodeSize(len(params), max(each.logprobs or 0 for each in params), stop_columns(params))
