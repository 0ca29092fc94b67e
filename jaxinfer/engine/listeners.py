"""Runs the engine for callers that do not wait in a thread of their own, and hands their results to an event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from jaxinfer.engine.request import Request
from jaxinfer.engine.thread import EngineThread


class Mailbox:
    """The latest result of each of a call's requests, so a reader that falls behind costs no memory and no time."""

    def __init__(self, requests: Sequence[Request], *, only_ends: bool) -> None:
        self.requests, self.only_ends = requests, only_ends
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        self._results: dict[Request, tuple[Any, bool]] = {}
        self._error: BaseException | None = None

    def put(self, requests: Sequence[Request], error: BaseException | None = None) -> bool:
        """From the engine's thread. Returns whether the loop is still there."""
        results = {each: (each.result(), bool(each.ended)) for each in requests if each.ended or not self.only_ends}
        if results or error:
            with contextlib.suppress(RuntimeError):  # which a closed loop raises
                self._loop.call_soon_threadsafe(self._receive, results, error)
        return not self._loop.is_closed()

    async def __aiter__(self) -> AsyncIterator[tuple[Request, Any]]:
        remaining = len(self.requests)
        while remaining:
            await self._has_news.wait()
            self._has_news.clear()
            results, self._results = self._results, {}
            for request, (result, has_ended) in results.items():
                remaining -= has_ended
                yield request, result
            if self._error and remaining and not self._results:
                raise self._error

    def _receive(self, results: dict[Request, tuple[Any, bool]], error: BaseException | None) -> None:
        self._results |= results
        self._error = self._error or error
        self._has_news.set()


class Listeners:
    """While a mailbox is open, a job runs one round and then queues itself again, behind whatever has come since."""

    def __init__(self, engine: EngineThread) -> None:
        self._engine = engine
        self._open: dict[int, tuple[Mailbox, int]] = {}  # by call, with the engine's failures before it began
        self._is_queued = False

    def open(self, mailbox: Mailbox) -> None:
        def add() -> None:
            try:
                self._engine.core.check_usable()
                self._engine.core.add(mailbox.requests)
                self._engine.note_changes(each for each in mailbox.requests if each.ended)
                self._open[mailbox.requests[0].call_id] = mailbox, self._engine.num_failures
                self._queue_round()
            except Exception as error:
                mailbox.put((), error)

        self._engine.post(add)

    def close(self, mailbox: Mailbox) -> None:
        """Aborts what is unfinished, and does not wait."""
        self._engine.post(lambda: self._open.pop(mailbox.requests[0].call_id, None))
        self._engine.abandon(mailbox.requests)

    def _queue_round(self) -> None:
        if self._open and not self._is_queued:
            self._is_queued = True
            self._engine.post(self._run_round)

    def _run_round(self) -> None:
        engine, failure, self._is_queued = self._engine, None, False
        try:
            with engine.computing():
                engine.note_changes(engine.core.run_round(lambda: bool(self._open)))
        except Exception as error:  # also that of an engine that is closed
            failure = error.with_traceback(None)  # which would hold the step's arrays
        for call_id, (mailbox, since) in list(self._open.items()):
            if not self._deliver(mailbox, engine.take_changes(call_id), engine.failure_since(since) or failure):
                del self._open[call_id]
                engine.abandon(mailbox.requests)
        self._queue_round()

    def _deliver(self, mailbox: Mailbox, changed: list[Request], error: BaseException | None) -> bool:
        """Returns whether there is more to come."""
        try:
            is_heard = mailbox.put(changed, error)
        except Exception as unreadable:
            is_heard = mailbox.put((), error := unreadable)
        return is_heard and not error and not (changed and all(each.ended for each in reversed(mailbox.requests)))
