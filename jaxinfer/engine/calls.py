"""The three ways to wait for requests: for all of them, piece by piece, or a step at a time."""

import collections
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from jaxinfer.core.errors import RequestError
from jaxinfer.core.progress import ProgressBar, shows_bar
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_integer
from jaxinfer.engine.core import EngineCore
from jaxinfer.engine.request import GenerateRequest, Inbox, Request
from jaxinfer.engine.results import Completion

PROGRESS_DELAY = 2  # seconds before a bar appears


def finished(core: EngineCore, requests: Sequence[Request]) -> Iterator[Any]:
    """Yields the requests as they end. Leaving early aborts the rest."""
    pending = [request for request in requests if not request.ended]
    yield from (request for request in requests if request.ended)
    remaining = len(pending)
    try:
        core.submit(pending)
        while remaining:
            for request in filter(None, core.advance(pending[0].inbox, lambda each: each.ended and each)):
                remaining -= 1
                yield request
    finally:
        core.abandon(pending)


def wait_for_all(core: EngineCore, requests: Sequence[Request], progress: bool | None) -> None:
    several = bool(requests) and requests[-1].prompt_index > 0
    shown = several and shows_bar(progress)
    ending: Any = finished(core, requests)
    try:
        with ProgressBar(total=len(requests), unit="seq", delay=PROGRESS_DELAY, disable=not shown) as bar:
            for _ in ending:
                bar.update()
    finally:
        ending.close()


class Stream(Generator[Completion, None, None]):
    """The pieces of some samples. Unlike a generator function's, it can be closed while another thread waits in it."""

    def __init__(self, core: EngineCore, samples: list[GenerateRequest]) -> None:
        self._core, self._samples = core, samples
        self._sent = dict.fromkeys(samples, (0, 0))  # tokens and characters, of those that have not ended
        self._ready: collections.deque[Completion] = collections.deque()
        self._started = self._closed = False

    def send(self, value: None) -> Completion:
        try:
            if not self._started and not self._closed:
                self._started = True
                self._core.submit(self._samples)
            while self._sent and not self._ready and not self._closed:
                pieces = self._core.advance(self._samples[0].inbox, self._read)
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
            self._core.abandon(self._samples)
            self._closed = True

    __del__ = close

    def _read(self, sample: GenerateRequest) -> Completion:
        tokens, characters = self._sent.pop(sample)
        piece = sample.result(tokens, characters)
        if not sample.ended:
            self._sent[sample] = tokens + len(piece.token_ids), characters + len(piece.text or "")
        return piece


class Stepper:
    """The requests of `add_request`, until their ends have been reported."""

    def __init__(self, core: EngineCore) -> None:
        self.inbox: Inbox = {}
        self.open: set[GenerateRequest] = set()
        self._known: dict[int, list[weakref.ref[GenerateRequest]]] = {}  # by request; `open` keeps them alive
        self._core = core
        self._reporting = False  # still set after a step that was interrupted

    def add(self, samples: list[GenerateRequest]) -> int:
        try:
            self._known[samples[0].request_id] = list(map(weakref.ref, samples))
            self.open.update(samples)
            self._core.submit(samples)
        except BaseException:
            self.open.difference_update(samples)
            self._core.abandon(samples)
            raise
        return samples[0].request_id

    def step(self) -> list[Completion]:
        if self._reporting:
            self._core.read(lambda: self.inbox.update((sample, None) for sample in list(self.open) if sample.ended))
        self._reporting = True
        changed = self._core.advance(self.inbox, lambda sample: (sample, sample.result()), lambda: bool(self.open))
        completions = [completion for sample, completion in changed if sample in self.open]
        self.open -= {sample for sample, completion in changed if completion.finish_reason}
        self._reporting = False
        return completions

    def abort(self, request_id: Any) -> list[Completion]:
        if not is_integer(request_id) or request_id not in self._known:
            raise RequestError(f"request_id={quoted(request_id)} is not one that add_request returned.")
        samples = [sample for each in self._known[request_id] if (sample := each()) is not None and sample in self.open]
        self._core.abandon(samples)
        self.open.difference_update(samples)
        return sorted(self._core.read(lambda: [each.result() for each in samples]), key=lambda each: each.sample_index)
