"""`AsyncLLM`, against each request's solo run."""

import asyncio
import threading
import unittest.mock

import pytest

import jaxinfer as ji
from jaxinfer.engine import listeners
from tests.engine.audit import around_decoding, audit, greedy, ids, solo
from tests.tiny import random_tokens

PROMPTS = [random_tokens(3 + 2 * seed, seed=seed).tolist() for seed in range(8)]


async def tokens_of(stream):
    return [token async for piece in stream for token in piece.token_ids]


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.num_running, stats.num_waiting, sum(pool.in_use for pool in stats.pools.values())) == (0, 0, 0)
    assert not llm._engine._changed
    audit(llm)


def test_tasks_and_a_thread_share_the_batch_and_get_their_solo_tokens(engine, drafting):
    llm, params = ji.AsyncLLM(engine()), ji.SamplingParams(max_tokens=30, seed=3, ignore_eos=True)

    async def main():
        calls = [llm.generate(PROMPTS[:3], params), *(tokens_of(llm.stream(each, params)) for each in PROMPTS[3:7])]
        return await asyncio.gather(*calls, asyncio.to_thread(llm.llm.generate, PROMPTS[7], params))

    with llm.llm.record() as history:
        together, *streamed, blocking = asyncio.run(main())
    assert [*ids(together), *streamed, *ids(blocking)] == [solo(drafting, each, params)[0] for each in PROMPTS]
    assert max(stats.num_running for stats in history) > 2
    assert_idle(llm.llm)


def test_pieces_that_are_not_due_are_gathered_but_for_the_first_and_the_last(engine, drafting, monkeypatch):
    monkeypatch.setattr(listeners, "SECONDS_PER_STREAM", 1e9)
    monkeypatch.setattr(listeners, "MAX_DELAY_SECONDS", 1e12)

    async def main():
        return [piece async for piece in ji.AsyncLLM(engine()).stream(PROMPTS[0], greedy(30))]

    pieces = asyncio.run(main())
    assert len(pieces) <= 2
    assert [token for each in ids(pieces) for token in each] == solo(drafting, PROMPTS[0], greedy(30))[0]


def test_the_first_tokens_of_each_request_of_a_call_go_out_at_once():
    first, second = (unittest.mock.Mock(ended=None) for _ in range(2))

    async def main():
        mailbox = listeners.Mailbox([first, second], only_ends=False)
        return [mailbox.pack([each], is_due=False) is not None for each in (first, first, second, second)]

    assert asyncio.run(main()) == [True, False, True, False]


def test_chat_and_loglikelihood_equal_the_blocking_calls(engine):
    llm, messages = ji.AsyncLLM(engine()), [{"role": "user", "content": "Hi"}]
    assert ids(asyncio.run(llm.chat(messages, greedy(5)))) == ids(llm.llm.chat(messages, greedy(5)))
    got, expected = asyncio.run(llm.loglikelihood("ab", ["cd", ""])), llm.llm.loglikelihood("ab", ["cd", ""])
    assert [each.total for each in got] == pytest.approx([each.total for each in expected], abs=1e-4)
    assert asyncio.run(llm.generate([])) == []
    with pytest.raises(ji.RequestError, match="Prompt 0 is empty"):
        asyncio.run(llm.generate([[]]))


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_a_task_aborts_its_request_and_no_other(engine, drafting, monkeypatch, streams):
    llm, running, cancelled = ji.AsyncLLM(engine()), threading.Event(), threading.Event()
    around_decoding(monkeypatch, lambda run: (running.set(), cancelled.wait(60), run())[-1])

    async def main():
        task = asyncio.create_task(tokens_of(llm.stream([5], greedy(60))) if streams else llm.generate([5], greedy(60)))
        await asyncio.to_thread(running.wait)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        return task.cancelled(), ids(await llm.generate(PROMPTS[0], greedy(20)))

    assert asyncio.run(main()) == (True, solo(drafting, PROMPTS[0], greedy(20)))
    assert llm.llm.stats().num_generated_tokens <= 20 + 4
    assert_idle(llm.llm)


def test_a_reader_that_is_away_holds_no_row_and_then_gets_the_rest_at_once(engine, drafting):
    llm = ji.AsyncLLM(engine())

    async def main():
        stream = llm.stream(PROMPTS[1], greedy(20, logprobs=1))
        first = await anext(stream)
        await llm.generate(PROMPTS[2], greedy(50))
        while (await asyncio.to_thread(llm.llm.stats)).num_running:
            pass
        return [first, *[piece async for piece in stream]]

    pieces = asyncio.run(main())
    assert len(pieces) <= 2 and [sum(ids(pieces), [])] == solo(drafting, PROMPTS[1], greedy(20))  # noqa: RUF017
    assert sum(len(each.top_logprobs) for each in pieces) == 20


def test_a_failure_and_a_close_reach_each_task(engine, drafting, monkeypatch):
    llm = ji.AsyncLLM(engine())

    async def outcomes(*more):
        calls = llm.generate([5], greedy(60)), tokens_of(llm.stream([6], greedy(60)))
        return [repr(each) for each in await asyncio.gather(*calls, *more, return_exceptions=True)][:2]

    around_decoding(monkeypatch, lambda run: 1 / 0)
    assert asyncio.run(outcomes()) == ["ZeroDivisionError('division by zero')"] * 2
    monkeypatch.undo()
    assert ids(asyncio.run(llm.generate([5], greedy(3)))) == solo(drafting, [5], greedy(3))
    assert all(each.startswith("EngineClosed") for each in asyncio.run(outcomes(llm.close())))


def test_a_loop_that_is_closed_under_a_request_aborts_it(engine, monkeypatch):
    llm, loop, closed = ji.AsyncLLM(engine()), asyncio.new_event_loop(), threading.Event()
    stream, steps = llm.stream([5], greedy(60)), []
    around_decoding(monkeypatch, lambda run: (steps and closed.wait(60), steps.append(1), run())[-1])
    loop.run_until_complete(anext(stream))
    loop.close()
    closed.set()
    llm.llm.stats(), llm.llm.stats()  # behind the round, and behind the abort that it queues
    assert_idle(llm.llm)
    assert llm.llm.stats().num_generated_tokens <= 12


def test_options_go_with_a_model_and_not_with_an_llm(engine, attention_only):
    assert ji.AsyncLLM(attention_only, max_model_len=32).llm.max_model_len == 32
    with pytest.raises(ValueError, match="cannot take max_model_len"):
        ji.AsyncLLM(engine(), max_model_len=32)
