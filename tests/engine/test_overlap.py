"""Running requests do not wait for the host, nor for the compiler."""

import asyncio
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import jaxinfer as ji
from jaxinfer.engine.compilation import Compilation
from jaxinfer.engine.runner import Runner
from tests.engine.audit import around_decoding, audit, greedy, ids, solo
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
        late = asyncio.create_task(both.generate(Y, params, adapter=adapter))
        assert await asyncio.to_thread(slow_compiler.begun.wait, 60)
        others = await asyncio.wait_for(both.generate([X, X[:2]], greedy(20)), 50)
        assert not late.done()
        slow_compiler.allowed.set()
        return others, await late

    others, late = asyncio.run(main())
    assert ids(others) == [solo(attention_only, each, greedy(20))[0] for each in (X, X[:2])]
    assert ids(late) == ids(llm.generate(Y, params, adapter=adapter))
    audit(llm)


@pytest.mark.slow
@pytest.mark.parametrize("news", ["more rows", "no adapter"])
def test_a_stream_goes_on_with_the_programs_that_there_are(attention_only, slow_compiler, monkeypatch, news):
    """A batch of two needs a larger program. A stream with no adapter makes do with the program that takes one."""
    llm, adapter = ji.LLM(attention_only, max_model_len=64), trained(attention_only) if news == "no adapter" else None
    llm.generate(X[:4], greedy(2), adapter=adapter)
    slow_compiler.hold()
    stream, steps = llm.stream(X, greedy(50)), threading.Semaphore(0)
    around_decoding(monkeypatch, lambda run: (steps.release(), run())[-1])
    with ThreadPoolExecutor(1) as pool:
        first, late = pool.submit(next, stream).result(50), pool.submit(llm.generate, Y, greedy(3))
        assert all(steps.acquire(timeout=50) for _ in range(40)) and slow_compiler.begun.wait(60) and not late.done()
        slow_compiler.allowed.set()
        assert ids(late.result()) == solo(attention_only, Y, greedy(3))
    assert [[token for piece in (first, *stream) for token in piece.token_ids]] == solo(attention_only, X, greedy(50))
