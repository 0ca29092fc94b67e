"""A thread that runs jobs one at a time, in order. It ends when its owner lets go of it, or else at exit."""

import atexit
import contextlib
import functools
import logging
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
SIGNAL_CHECK_SECONDS = 0.1
_queues: weakref.WeakKeyDictionary[threading.Thread, Any] = weakref.WeakKeyDictionary()  # of jobs


class Worker:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()  # whose `put` is safe in a finaliser
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True)
        self._thread.start()
        _queues[self._thread] = self._jobs
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def start(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function to call at most once. That waits for the job, and returns or raises what the job did."""
        reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if self._thread.is_alive():
            self._jobs.put((job, reply))
        else:  # at exit, or after a fork
            reply.put((job(), None))
        return functools.partial(_receive, reply)

    def post(self, job: Callable[[], Any]) -> None:
        """A job that nobody waits for."""
        self._jobs.put((job, None))

    def wait(self) -> None:
        """For all the jobs so far."""
        self.start(lambda: None)()


def _receive(reply: queue.SimpleQueue[Any]) -> Any:
    outcome = None
    while outcome is None:  # a Ctrl-C does not wake a wait if it lands just before that starts, or on another thread
        with contextlib.suppress(queue.Empty):
            outcome = reply.get(timeout=SIGNAL_CHECK_SECONDS)
    try:
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
    finally:
        del outcome  # or the traceback and this frame would keep each other, and the caller's arrays, alive


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    """It holds nothing between jobs, so that an LLM that is dropped frees its memory and ends its threads."""
    while message := jobs.get():
        job, reply = message
        try:
            outcome: Any = job(), None
        except BaseException as error:
            outcome = None, error
            if reply is None:
                logger.exception("A job that nobody waits for failed.")
        del message, job
        if reply is not None:
            reply.put(outcome)
        del outcome, reply


@atexit.register
def _end_threads() -> None:
    """Python would kill one that still runs or frees an array inside XLA, and that aborts the process."""
    try:
        while _queues:
            thread, jobs = _queues.popitem()  # the newest first, since it may still send jobs to an older one
            jobs.put(None)
            thread.join()
    except KeyboardInterrupt:  # the user will not wait
        sys.stdout.flush()
        os._exit(130)
