"""The one thread that owns an EngineCore. Callers send it jobs, so a Ctrl-C only ever interrupts their waiting.

It starts a step only while a caller waits: between calls, users may donate the weights that it shares with them.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxinfer.engine.core import EngineCore
from jaxinfer.engine.request import Request
from jaxinfer.engine.worker import Result, Worker

logger = logging.getLogger(__name__)


class EngineThread(Worker):
    def __init__(self, core: EngineCore) -> None:
        super().__init__("jaxinfer-engine")
        self.core = core
        self.num_failures = 0
        self._failure: BaseException | None = None
        self._changed: dict[int, dict[Request, None]] = {}  # by call, since it last looked

    def run(self, job: Callable[[EngineCore], Result]) -> Result:
        return self.start(lambda: job(self.core))()

    def submit(self, requests: Sequence[Request]) -> None:
        def add(core: EngineCore) -> None:
            core.check_usable()
            core.add(requests)

        self.run(add)

    def advance(
        self, call_id: int, read: Callable[[Any], Result], since: int, waits: Callable[[], bool] = lambda: True
    ) -> list[Result]:
        """Reads the call's requests that have changed, after a round if none has and it `waits` for more.

        `since` is `num_failures` as it was when the caller began to wait. Any later failure reaches it.
        """

        def step_and_read(core: EngineCore) -> list[Result]:
            if failure := self.failure_since(since):
                raise failure
            with self.computing():
                if call_id not in self._changed:
                    self.note_changes(core.run_round(lambda: not interrupted and waits()))
            return [read(request) for request in self.take_changes(call_id)]

        interrupted = False
        try:
            return self.run(step_and_read)
        finally:
            interrupted = True

    def abandon(self, requests: Sequence[Request]) -> None:
        """Aborts them before any later job. It does not wait, so the garbage collector may call it."""

        def abort() -> None:
            self.core.remove(requests)
            for request in requests:
                self._changed.get(request.call_id, {}).pop(request, None)
                if not self._changed.get(request.call_id):
                    self._changed.pop(request.call_id, None)

        self.post(abort)

    def failure_since(self, num_failures: int) -> BaseException | None:
        return copy.copy(self._failure) if self.num_failures > num_failures else None

    def take_changes(self, call_id: int) -> list[Request]:
        """Call it only from a job, on the engine's thread."""
        return list(self._changed.pop(call_id, ()))

    def note_changes(self, requests: Iterable[Request]) -> None:
        """Call it only from a job, on the engine's thread."""
        for request in requests:
            self._changed.setdefault(request.call_id, {})[request] = None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Around the part of a job that runs programs. One that fails may have taken the donated pools with it."""
        self.core.check_usable()
        try:
            yield
        except BaseException as error:
            logger.info("A step failed with %s, so the cache is made anew.", repr(error))
            self._failure, self.num_failures = RuntimeError(repr(error)), self.num_failures + 1
            with contextlib.suppress(Exception):  # not every exception can be copied
                self._failure = copy.copy(error)  # without the traceback, which holds the step's arrays
            self.note_changes(request for request in self.core.unfinished if request.ended)
            self.core.reset()
            raise
