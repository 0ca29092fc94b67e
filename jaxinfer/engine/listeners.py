"""Runs the engine for callers that do not wait in a thread of their own, and hands their results to an event loop."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from jaxinfer.engine.request import Request
from jaxinfer.engine.thread import EngineThread

# Between a stream's pieces, for each stream that runs. The host spends up to a third of that on a piece, and must be
# free to keep the device busy.
SECONDS_PER_STREAM, MAX_DELAY_SECONDS = 0.0006, 0.2
Letter = Callable[[], None]  # for a mailbox's loop to call


class Mailbox:
    """The latest result of each of a call's requests, so a reader that falls behind costs no memory and no time."""

    def __init__(self, requests: Sequence[Request], *, only_ends: bool) -> None:
        self.requests, self.only_ends = requests, only_ends
        self._begun: set[Request] = set()
        self._unsent: dict[Request, None] = {}
        self.loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        self._results: dict[Request, tuple[Any, bool]] = {}
        self._error: BaseException | None = None

    def pack(self, changed: Sequence[Request], is_due: bool, error: BaseException | None = None) -> Letter | None:
        """In the engine's thread. Unless it `is_due`, only first tokens, an end or an error cannot wait."""
        self._unsent.update(dict.fromkeys(each for each in changed if each.ended or not self.only_ends))
        is_urgent = any(each.ended or each not in self._begun for each in changed)
        if not error and not (self._unsent and (is_due or is_urgent)):
            return None
        unsent, self._unsent = self._unsent, {}
        self._begun.update(unsent)
        return functools.partial(self._receive, {each: (each.result(), bool(each.ended)) for each in unsent}, error)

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
        self._is_queued, self._delivered_at = False, 0.0

    def open(self, mailbox: Mailbox) -> None:
        def add() -> None:
            try:
                self._engine.core.check_usable()
                self._engine.core.add(mailbox.requests)
                self._engine.note_changes(each for each in mailbox.requests if each.ended)
                self._open[mailbox.requests[0].call_id] = mailbox, self._engine.num_failures
                self._queue_round()
            except Exception as error:
                _send(mailbox.loop, [mailbox.pack((), True, error)])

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
        except Exception as raised:  # also that of an engine that is closed
            failure = raised.with_traceback(None)  # which would hold the step's arrays
        now, letters = time.perf_counter(), collections.defaultdict(list)
        streams = sum(not mailbox.only_ends for mailbox, _ in self._open.values())
        delay = min(SECONDS_PER_STREAM * min(streams, len(engine.core.scheduler.running)), MAX_DELAY_SECONDS)
        if is_due := now - self._delivered_at >= delay:
            self._delivered_at = now
        for call_id, (mailbox, since) in list(self._open.items()):
            changed, error = engine.take_changes(call_id), engine.failure_since(since) or failure
            try:
                letters[mailbox.loop].append(mailbox.pack(changed, is_due, error))
            except Exception as unreadable:
                letters[mailbox.loop].append(mailbox.pack((), True, error := unreadable))
            if (
                error
                or mailbox.loop.is_closed()
                or (changed and all(each.ended for each in reversed(mailbox.requests)))
            ):
                del self._open[call_id]
                engine.abandon(mailbox.requests)
        for loop, own in letters.items():
            _send(loop, own)
        self._queue_round()


def _send(loop: asyncio.AbstractEventLoop, letters: Sequence[Letter | None]) -> None:
    """Together, since waking a loop is a call to the system."""
    if own := list(filter(None, letters)):
        with contextlib.suppress(RuntimeError):  # which a closed loop raises
            loop.call_soon_threadsafe(lambda: [letter() for letter in own])
