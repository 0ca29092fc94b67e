"""Running requests do not wait for the host, nor for the compiler."""

import asyncio
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import jaxinfer as ji
from jaxinfer.engine.compilation import Compilation
from jaxinfer.engine.executor import Executor
from jaxinfer.engine.runner import Runner
from tests.engine.audit import around_decoding, audit, greedy, ids, programs_run, solo
from tests.research.adapters import trained
from tests.tiny import random_tokens

X, Y = (random_tokens(5, seed=seed).tolist() for seed in (1, 2))


def test_the_next_plan_is_started_while_this_one_runs(engine, drafting, monkeypatch):
    llm, start, started = engine(), Runner.start, threading.Semaphore(0)

    def note(runner, plan):
        results = start(runner, plan)
        if plan.decode:
            started.release()
        return results

    def hold_the_first(run):
        if not held:
            held.append(started.acquire(timeout=60) and started.acquire(timeout=60))
        return run()

    held = []
    monkeypatch.setattr(Runner, "start", note)
    around_decoding(monkeypatch, hold_the_first)
    assert ids(llm.generate(X, greedy(50))) == solo(drafting, X, greedy(50)) and held == [True]


@pytest.mark.parametrize("ending", ["stop token", "stop string"])
def test_a_call_that_ends_with_a_plan_in_flight_leaves_nothing_running(
    engine, drafting, tokenizer, monkeypatch, ending
):
    (tokens,), model = solo(drafting, X, greedy(50)), jax.tree.map(jnp.copy, drafting)
    last = next(index for index, token in enumerate(tokens) if tokenizer.decode([token]))
    params = greedy(
        50, **{"stop": tokenizer.decode([tokens[last]])} if "string" in ending else {"stop_token_ids": [tokens[last]]}
    )
    llm, calls, returned = engine(model), [], threading.Event()

    def linger(run):
        calls.append(len(calls) == 1 and returned.wait(0.5))
        return run()

    around_decoding(monkeypatch, linger)
    assert ids(llm.generate(X, params)) == [tokens[: last + 1]]
    assert calls == [False, False]  # so the weights may be donated
    returned.set()
    (again,) = llm.generate(X + tokens[: last + 1], greedy(9))  # from a snapshot that the second plan has not moved
    assert again.token_ids == tokens[last + 1 : last + 10]
    assert again.num_cached_tokens == (len(X) + last if "token" in ending else len(X) - 1)
    audit(llm)


def test_a_call_beside_a_paused_stream_leaves_nothing_running_and_nothing_stale(engine, attention_only, monkeypatch):
    llm, running = engine(attention_only, num_speculative_tokens=0), []
    stream, new = llm.stream(X, greedy(50)), jax.tree.map(lambda weight: weight * 1.3, attention_only)
    first = next(stream)
    around_decoding(monkeypatch, lambda run: (running.append(1), time.sleep(0.2), run(), running.pop())[2])
    llm.generate(Y[:1], greedy(2))
    assert llm._engine.core._in_flight and not running
    monkeypatch.undo()
    before = solo(attention_only, X, greedy(llm.stats().num_generated_tokens - 2))[0]
    llm.update_weights(new)  # the plan in flight had the old ones
    llm.generate(Y[:1], greedy(2))
    tokens = [token for piece in (first, *stream) for token in piece.token_ids]
    assert tokens == before + solo(new, X + before, greedy(50 - len(before)))[0]


@pytest.fixture
def slow_compiler(monkeypatch):
    """From its `hold()` on, no compilation ends until its `allowed` is set."""
    compile_now, gate = Compilation._compile, types.SimpleNamespace(begun=threading.Event(), allowed=threading.Event())

    def held(compilation):
        gate.begun.set()
        gate.allowed.wait(100)
        return compile_now(compilation)

    gate.hold = lambda: monkeypatch.setattr(Compilation, "_compile", held)
    yield gate
    gate.allowed.set()


NEWS = {
    "logprobs": {"logprobs": 2},
    "grammar": {"structured_outputs": {"regex": "[a-c]{9}"}, "stop_token_ids": [1]},
    "scoring": {"prompt_logprobs": 0},
    "adapter": {},
}


@pytest.mark.slow_except("logprobs")
@pytest.mark.parametrize("news", NEWS)
def test_others_pass_a_request_that_waits_for_its_programs(engine, attention_only, slow_compiler, news):
    llm, params = engine(attention_only, num_speculative_tokens=0), greedy(6, **NEWS[news])
    both, adapter = ji.AsyncLLM(llm), trained(attention_only) if news == "adapter" else None
    slow_compiler.hold()

    async def main():
        late = asyncio.create_task(both.generate([Y] * 4, params, adapter=adapter))  # as many as there are rows
        assert await asyncio.to_thread(slow_compiler.begun.wait, 60)
        others = await asyncio.wait_for(both.generate([X, X[:2]], greedy(20)), 50)
        assert not late.done()
        slow_compiler.allowed.set()
        return others, await late

    others, late = asyncio.run(main())
    assert ids(others) == [solo(attention_only, each, greedy(20))[0] for each in (X, X[:2])]
    assert ids(late) == ids(llm.generate(Y, params, adapter=adapter)) * 4
    audit(llm)


@pytest.mark.slow_except("more rows")
@pytest.mark.parametrize("news", ["more rows", "more rows after new weights", "no adapter"])
def test_a_stream_goes_on_with_the_programs_that_there_are(attention_only, slow_compiler, monkeypatch, news):
    """A batch of two needs a larger program. A stream with no adapter makes do with the program that takes one."""
    llm, adapter = ji.LLM(attention_only, max_model_len=64), trained(attention_only) if news == "no adapter" else None
    llm.generate(X[:4], greedy(2), adapter=adapter)
    slow_compiler.hold()
    if adapter:
        streamed = asyncio.run(asyncio.wait_for(ji.AsyncLLM(llm).generate(X, greedy(50)), 50))
        assert slow_compiler.begun.wait(60)
    else:
        stream, steps = llm.stream(X, greedy(50)), threading.Semaphore(0)
        around_decoding(monkeypatch, lambda run: (steps.release(), run())[-1])
        first = next(stream)
        if "new weights" in news:
            llm.update_weights(attention_only)
        with ThreadPoolExecutor(1) as pool:
            late = pool.submit(llm.generate, Y, greedy(3))
            assert (
                all(steps.acquire(timeout=50) for _ in range(40)) and slow_compiler.begun.wait(60) and not late.done()
            )
            slow_compiler.allowed.set()
            assert ids(late.result()) == solo(attention_only, Y, greedy(3))
        streamed = [first, *stream]
    assert [[token for piece in streamed for token in piece.token_ids]] == solo(attention_only, X, greedy(50))


def test_a_lone_stream_changes_its_program_at_a_step_that_the_clock_does_not_decide(
    engine, attention_only, monkeypatch
):
    llm, programs = engine(attention_only, num_speculative_tokens=0), programs_run(monkeypatch)
    llm._engine.core.runner.choice._compile_cost = 29  # each step wastes 3
    list(llm.stream(X, greedy(12)))
    assert [each.decode.rows for each in programs if each.decode] == [4] * 9 + [1] * 3


def test_a_program_that_has_never_run_is_not_chosen_again(engine, attention_only, monkeypatch):
    llm, run = engine(attention_only, num_speculative_tokens=0), Executor.run

    def fail_if_large(executor, call):
        if call.program.decode and call.program.decode.top > 8:
            raise RuntimeError("out of memory")
        return run(executor, call)

    monkeypatch.setattr(Executor, "run", fail_if_large)
    with pytest.raises(RuntimeError, match="out of memory"):
        llm.generate(X, greedy(3, logprobs=30))
    assert ids(llm.generate(X, greedy(3, logprobs=1))) == solo(attention_only, X, greedy(3))


def test_a_compilation_that_fails_ends_only_the_requests_that_need_it(engine, attention_only, monkeypatch):
    llm = ji.AsyncLLM(engine(attention_only, num_speculative_tokens=0))
    llm.llm._engine.core.runner.choice._compile_cost = 0
    monkeypatch.setattr(Compilation, "_compile", lambda compilation: 1 / 0)
    for _ in range(2):
        assert ids(asyncio.run(llm.generate(X, greedy(50)))) == solo(attention_only, X, greedy(50))
        with pytest.raises(ZeroDivisionError):
            asyncio.run(llm.generate(X, greedy(3, logprobs=1)))
