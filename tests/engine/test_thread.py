"""The engine's thread: what a Ctrl-C, an exception and the end of the process do to it."""

import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxinfer.engine import programs
from tests.engine.audit import audit, drain, greedy, ids, solo
from tests.tiny import random_tokens

X, Y = (random_tokens(20, seed=seed).tolist() for seed in (1, 2))


def test_a_ctrl_c_leaves_the_others_their_rows_and_their_prefix_cache(engine, drafting, monkeypatch):
    llm, decode, noticed = engine(), programs.decode, threading.Event()
    llm.generate(X, greedy(2))
    stream = llm.stream(Y[:3], greedy(9))
    first = next(stream).token_ids

    def press_ctrl_c(*arguments, **options):
        if not noticed.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert noticed.wait(60)  # so the caller is back while the step still runs
        return decode(*arguments, **options)

    monkeypatch.setattr(programs, "decode", press_ctrl_c)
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
    llm, decode, failed = engine(), programs.decode, threading.Event()
    idle = llm.add_request(X[:3], greedy(30))

    def fail_once_all_run(*arguments, **options):
        if len(llm._engine.core.scheduler.running) == 3 and not failed.is_set():
            failed.set()
            raise RuntimeError("out of memory")
        return decode(*arguments, **options)

    monkeypatch.setattr(programs, "decode", fail_once_all_run)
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

threading.Thread(target=after_the_main_thread).start()
"""


def test_a_process_that_never_closes_it_exits(checkpoint):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, checkpoint("llama")], capture_output=True, timeout=200, text=True
    )
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "3\n", False)
