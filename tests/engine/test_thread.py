"""The engine's thread: what a Ctrl-C, an exception and the end of the process do to it."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxinfer.engine.scheduler import Scheduler
from tests.engine.audit import around_decoding, audit, drain, greedy, ids, solo
from tests.tiny import random_tokens

X, Y = (random_tokens(20, seed=seed).tolist() for seed in (1, 2))


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread])
def test_a_ctrl_c_leaves_the_others_their_rows_and_their_prefix_cache(engine, drafting, monkeypatch, receiver):
    """The system may hand the signal to any thread, and then nothing wakes the caller."""
    llm, noticed = engine(), threading.Event()
    llm.generate(X, greedy(2))
    stream = llm.stream(Y[:3], greedy(9))
    first = next(stream).token_ids

    def press_ctrl_c(run):
        if not noticed.is_set():
            signal.pthread_kill(receiver().ident, signal.SIGINT)
            assert noticed.wait(60)  # so the caller is back while the step still runs
        return run()

    around_decoding(monkeypatch, press_ctrl_c)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate([9], greedy(40))
    finally:
        noticed.set()
        signal.signal(signal.SIGINT, handler)
    assert (llm.stats().num_running, llm.stats().num_waiting) == (1, 0)
    assert llm.generate(X, greedy(2))[0].num_cached_tokens == 19
    assert [first + [token for piece in stream for token in piece.token_ids]] == solo(drafting, Y[:3], greedy(9))
    audit(llm)


def test_an_exception_reaches_each_waiting_caller_and_no_other(engine, drafting, monkeypatch):
    llm, failed = engine(), threading.Event()
    idle = llm.add_request(X[:3], greedy(30))

    def fail_once_all_run(run):
        if len(llm._engine.core.scheduler.running) == 3 and not failed.is_set():
            failed.set()
            raise RuntimeError("out of memory")
        return run()

    around_decoding(monkeypatch, fail_once_all_run)
    held, gate = threading.Event(), threading.Event()
    llm._engine._jobs.put((lambda: held.set() or gate.wait(), None))  # so that both callers wait before any step
    held.wait()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(llm.generate, Y[:1], greedy(3)), pool.submit(next, llm.stream(Y[1:2], greedy(3)))]
        while llm._engine._jobs.qsize() < 2:
            gate.wait(0.01)
        gate.set()
        assert [str(call.exception(60)) for call in calls] == ["out of memory"] * 2
    assert ids(drain(llm).values()) == solo(drafting, X[:3], greedy(30)) and llm.abort(idle) == []
    assert ids(llm.generate(Y, greedy(5))) == solo(drafting, Y, greedy(5))


def test_a_failure_after_a_request_has_ended_still_reports_that_end(engine, drafting, monkeypatch):
    llm, settle = engine(), Scheduler._settle
    stream = llm.stream(X[:2], greedy(2))
    first = next(stream).token_ids

    def fail_at_an_end(scheduler, running, cached):
        if running.request.ended:
            raise RuntimeError("a fault")
        settle(scheduler, running, cached)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="a fault"):
        patch.setattr(Scheduler, "_settle", fail_at_an_end)
        llm.generate(Y[:1], greedy(30))
    assert [first + [token for piece in stream for token in piece.token_ids]] == solo(drafting, X[:2], greedy(2))


def test_a_failure_keeps_nothing_of_its_caller_alive(engine, monkeypatch):
    llm, alive = engine(), weakref.WeakSet()
    around_decoding(monkeypatch, lambda run: 1 / 0)

    def train():
        alive.add(optimiser_state := threading.Event())
        llm.generate(X[:1], greedy(3))
        return optimiser_state

    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            train()
        llm.stats()
        assert not alive
    finally:
        gc.enable()


def test_it_steps_only_while_a_caller_waits_and_ends_with_its_llm(engine):
    llm = engine()
    stream = llm.stream(X[:2], greedy(50))
    next(stream)
    before, thread = llm.stats(), llm._engine._thread
    thread.join(0.2)
    assert llm.stats() == before and before.num_running == 1
    gc.disable()  # the pools must not wait for a collection
    try:
        del llm, stream
        thread.join(60)
    finally:
        gc.enable()
    assert not thread.is_alive()


PROGRAM = """
import sys, threading, jaxinfer as ji
llm, params = ji.LLM(sys.argv[1], max_model_len=32), ji.SamplingParams(max_tokens=3, ignore_eos=True)
next(stream := llm.stream([1], params))

def after_the_main_thread():
    threading.main_thread().join()
    print(len(llm.generate([2], params)[0].token_ids))

class Closer:
    def __del__(self, llm=llm, write=sys.stdout.write):
        llm.close()
        write("closed")

closer = Closer()
threading.Thread(target=after_the_main_thread).start()
"""


def test_a_process_exits_though_it_is_open_and_can_use_it_to_the_last(checkpoint):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, checkpoint("llama")], capture_output=True, timeout=200, text=True
    )
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "3\nclosed", False)


LEAVES_JOBS_BEHIND = """
import atexit, sys, time
atexit.register(lambda: print(thread.is_alive()))  # it runs last
import jaxinfer as ji
llm = ji.LLM(sys.argv[1], max_model_len=32)
thread = llm._engine._thread
for job in (lambda: time.sleep(1), lambda: print("done")):
    llm._engine._jobs.put((job, None))
"""


def test_the_thread_finishes_its_jobs_and_ends_before_the_process(checkpoint):
    """Otherwise the process aborts, if the thread is freeing the pools just then."""
    command = [sys.executable, "-c", LEAVES_JOBS_BEHIND, checkpoint("llama")]
    assert subprocess.check_output(command, timeout=200, text=True) == "done\nFalse\n"


def test_a_ctrl_c_in_add_request_does_not_wait_for_the_engine(engine, monkeypatch):
    llm, waits = engine(), []

    def interrupted(job):
        waits.append(job)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine, "run", interrupted)
        llm.add_request(X, greedy(3))
    assert len(waits) == 1 and not llm.has_unfinished_requests() and llm.stats().num_waiting == 0
