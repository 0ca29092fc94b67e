"""The ways to wait for an engine: for all of a call's requests, piece by piece, a step at a time, or to warm up."""

import collections
import dataclasses
import functools
import os
from collections.abc import Generator, Sequence
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.progress import ProgressBar, shows_bar
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_integer
from jaxinfer.engine.compilation import Compilation
from jaxinfer.engine.core import EngineCore
from jaxinfer.engine.program_choice import Program
from jaxinfer.engine.request import GenerateRequest, Request
from jaxinfer.engine.results import Completion
from jaxinfer.engine.thread import EngineThread

MAX_COMPILERS = 8  # each takes a core, and gigabytes for a large model
PROGRESS_DELAY = 2  # seconds before a bar appears
_GROWING = ("text", "content", "reasoning", "tool_calls", "token_ids", "logprobs", "top_logprobs", "accepted_mask")


def wait_for_all(engine: EngineThread, requests: Sequence[Request], progress: bool | None) -> None:
    def has_ended(request: Request) -> bool:
        request.catch_up()  # while the device runs the next plan
        return request.ended is not None

    shown = bool(requests) and requests[-1].prompt_index > 0 and shows_bar(progress)
    remaining, since = sum(not request.ended for request in requests), engine.num_failures
    engine.submit(requests)
    with ProgressBar(total=remaining, unit="seq", delay=PROGRESS_DELAY, disable=not shown) as bar:
        while remaining:
            ended = sum(engine.advance(requests[0].call_id, has_ended, since))
            remaining -= ended
            bar.update(ended)


def warm_up(engine: EngineThread, programs: Sequence[Program]) -> None:
    """Compiles them side by side, and runs each once. The engine's requests go on meanwhile, and Ctrl-C ends it."""

    def start(program: Program, core: EngineCore) -> Compilation:
        core.check_usable()
        return core.runner.compile(program)

    def run_idle(program: Program, core: EngineCore) -> None:
        with engine.computing():
            core.runner.run_idle(program)

    compiling: collections.deque[Compilation] = collections.deque()
    for program in programs:
        if len(compiling) == min(os.cpu_count() or 1, MAX_COMPILERS):
            compiling.popleft().wait()
        compiling.append(engine.run(functools.partial(start, program)))
    for each in compiling:
        each.wait()
    for program in programs:
        engine.run(functools.partial(run_idle, program))


class Stream(Generator[Completion, None, None]):
    """The pieces of some samples. Unlike a generator function's, it can be closed while another thread waits in it."""

    def __init__(self, engine: EngineThread, samples: list[GenerateRequest]) -> None:
        self._engine, self._samples = engine, samples
        self._sent = {sample: collections.Counter[str]() for sample in samples}  # by field, until it ends
        self._ready: collections.deque[Completion] = collections.deque()
        self._started = self._closed = False

    def send(self, value: None) -> Completion:
        try:
            since = self._engine.num_failures
            if not self._started and not self._closed:
                self._started = True
                self._engine.submit(self._samples)
            while self._sent and not self._ready and not self._closed:
                pieces = self._engine.advance(self._samples[0].call_id, self._read, since, lambda: not self._closed)
                self._ready.extend(piece for piece in pieces if piece.token_ids or piece.finish_reason)
            if self._closed or not self._ready:
                raise StopIteration
            return self._ready.popleft()
        except BaseException:
            self.close()
            raise

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> Completion:
        self.close()
        raise kind if value is None else value

    def close(self) -> None:
        if not self._closed:
            self._engine.abandon(self._samples)
            self._closed = True

    __del__ = close

    def _read(self, sample: GenerateRequest) -> Completion:
        piece = new_part(sample.result(), self._sent[sample])
        if sample.ended:
            del self._sent[sample]
        return piece


def new_part(whole: Completion, sent: collections.Counter[str]) -> Completion:
    """What it has beyond the lengths that are `sent`, which then grow to take that in."""
    new = {name: value[sent[name] :] for name in _GROWING if (value := getattr(whole, name)) is not None}
    piece = dataclasses.replace(whole, **new, prompt_logprobs=None if sent["token_ids"] else whole.prompt_logprobs)
    sent.update({name: len(value) for name, value in new.items()})
    return piece


class Stepper:
    """The requests of `add_request`, until their ends have been reported."""

    def __init__(self, engine: EngineThread, call_id: int) -> None:
        self.call_id = call_id
        self.open: set[GenerateRequest] = set()
        self._by_id: dict[int, list[GenerateRequest]] = {}
        self._last_id = -1
        self._engine = engine
        self._reporting = False  # still set after a step that was interrupted

    def add(self, samples: list[GenerateRequest]) -> int:
        request_id = samples[0].request_id
        try:
            self._by_id[request_id], self._last_id = samples, max(self._last_id, request_id)
            self.open.update(samples)
            self._engine.submit(samples)
        except BaseException:
            self._drop(request_id)
            raise
        return request_id

    def step(self) -> list[Completion]:
        engine, since = self._engine, self._engine.num_failures
        if self._reporting:
            engine.run(lambda _: engine.note_changes(sample for sample in list(self.open) if sample.ended))
        self._reporting = True
        changed = engine.advance(self.call_id, lambda sample: (sample, sample.result()), since, lambda: bool(self.open))
        completions = [completion for sample, completion in changed if sample in self.open]
        ended = {sample for sample, completion in changed if completion.finish_reason}
        for request_id in {sample.request_id for sample in ended}:
            if all(each in ended or each not in self.open for each in reversed(self._by_id.get(request_id, ()))):
                self._by_id.pop(request_id, None)
        self.open -= ended  # last, and in one statement, so that an interrupt loses no result
        self._reporting = False
        return completions

    def abort(self, request_id: Any) -> list[Completion]:
        if not is_integer(request_id) or not 0 <= request_id <= self._last_id:
            raise RequestError(f"request_id={quoted(request_id)} is not one that add_request returned.")
        samples = self._drop(request_id)
        return self._engine.run(lambda _: [sample.result() for sample in samples])

    def _drop(self, request_id: int) -> list[GenerateRequest]:
        """Aborts its open samples, and does not wait for the engine."""
        samples = [sample for sample in self._by_id.get(request_id, ()) if sample in self.open]
        self._engine.abandon(samples)
        self.open.difference_update(samples)
        self._by_id.pop(request_id, None)
        return samples
