import contextlib
import dataclasses
import types

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxinfer as ji
from jaxinfer.engine import packer
from jaxinfer.engine.plan import Demand
from jaxinfer.engine.prefix_cache import PrefixCache
from jaxinfer.engine.program_choice import DecodeSize, Program, ProgramChoice
from tests.engine.audit import LENGTH, SIZES, audit, drain, greedy, ids, solo
from tests.speculation.scripted import scripted
from tests.tiny import random_tokens

X, Y = (random_tokens(40, seed=seed).tolist() for seed in (1, 2))
HOT = ji.SamplingParams(temperature=4, seed=0, frequency_penalty=0.5, max_tokens=24, ignore_eos=True)


def test_a_long_prompt_does_not_stall_those_that_run(engine):
    llm = engine(num_speculative_tokens=0)
    short = llm.add_request(X[:2], greedy(40))
    (before,) = llm.step()
    llm.add_request(Y, greedy(1))
    lengths = [[len(each.token_ids) for each in llm.step() if each.request_id == short] for _ in range(5)]
    assert lengths == [[len(before.token_ids) + count] for count in range(1, 6)]


@pytest.mark.parametrize("stop", [None, "never said"])
def test_a_call_prefills_its_own_prompts_before_it_decodes(engine, drafting, stop):
    llm, prompts = engine(num_speculative_tokens=0), [X[:2], Y, X[5:30]]
    with llm.record() as history:
        completions = llm.generate(prompts, greedy(4, stop=stop))
    assert {each.num_generated_tokens for each in history} == {0, 12}
    assert ids(completions) == [solo(drafting, prompt, greedy(4))[0] for prompt in prompts]


def test_a_call_does_not_make_a_stepped_request_wait_for_its_prompts(engine):
    llm = engine(num_speculative_tokens=0)
    llm.add_request(X[:1], greedy(30))
    with llm.record() as history:
        llm.generate([X[:1], Y], greedy(2))
    assert {1, 2, 3} & {each.num_generated_tokens for each in history}


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("caching", [True, False])
def test_preemption_at_each_step_in_turn(engine, drafting, caching):
    num_steps = len(list(engine().stream(X[:11], HOT)))
    for victim_step in range(num_steps - 1):
        llm, pieces = engine(enable_prefix_caching=caching), []
        for step, piece in enumerate(llm.stream(X[:11], HOT)):
            pieces.append(piece)
            if step == victim_step:
                llm._engine.core.scheduler.preempt_newest()
            audit(llm)
        assert [[token for piece in pieces for token in piece.token_ids]] == solo(drafting, X[:11], HOT)
    assert num_steps > 5


def test_pools_are_conserved_through_waiting_preemption_and_aborts(engine, drafting):
    llm, params = engine(), dataclasses.replace(HOT, max_tokens=None)
    prompts = [random_tokens(length, seed=length).tolist() for length in (3, 9, 5, 30, 1, 12)]
    requests = [llm.add_request(prompt, params) for prompt in prompts]
    llm.step()
    assert [each.finish_reason for each in llm.abort(requests[3]) + llm.abort(requests[3])] == ["abort"]
    finished = drain(llm)
    assert {key: [each.token_ids] for key, each in finished.items()} == {
        (request, 0): solo(drafting, prompt, params)
        for request, prompt in zip(requests, prompts, strict=True)
        if request != requests[3]
    }
    assert {each.finish_reason for each in finished.values()} == {"length"} and llm.abort(requests[0]) == []
    stats = llm.stats()
    assert stats.num_preemptions > 0 and not any(use.in_use for use in stats.pools.values())
    assert stats.num_generated_tokens == sum(len(each.token_ids) for each in finished.values())
    assert sum(stats.accepted_by_position) == sum(each.num_accepted for each in finished.values()) > 0
    assert sum(stats.drafted_by_position) == sum(each.num_drafted for each in finished.values())


def test_the_preempted_go_first_and_newcomers_wait_for_a_rounds_worth_of_room(engine):
    llm = engine(num_speculative_tokens=0)
    requests = [llm.add_request(random_tokens(3, seed=seed), greedy(61)) for seed in range(7)]
    assert [request for request, _ in drain(llm)] == requests
    preempted = llm.stats().num_preemptions

    llm.add_request(X[:3] + Y[:36], greedy(25))  # 10 pages now, and 14 within a round
    while not llm.step():
        pass
    llm.add_request(Y + X[:4], greedy(2))  # 11 pages: there are that many only until the first has grown
    llm.step()
    assert llm.stats().num_waiting == 1 and drain(llm) and llm.stats().num_preemptions == preempted > 0


def test_an_aborted_request_is_not_reported_again(engine):
    llm = engine()
    request = llm.add_request(X[:3], greedy(60))
    llm.generate(Y[:3], greedy(2))
    assert llm.abort(request)[0].token_ids and llm.step() == []


def test_followers_of_a_long_prompt_are_not_matched_at_every_step(engine, monkeypatch):
    llm, match, calls = engine(), PrefixCache.match, []
    monkeypatch.setattr(PrefixCache, "match", lambda *arguments: calls.append(None) or match(*arguments))
    assert [each.num_cached_tokens for each in llm.generate(X, greedy(1, n=4))] == [0, 39, 39, 39]
    assert len(calls) == 1 + 2 * 3


@pytest.mark.slow
def test_a_drafters_state_and_drafts_last_across_rounds_and_start_afresh_in_a_used_row(engine, drafting):
    (expected,) = solo(drafting, X[:5], greedy(58))
    options = {"num_speculative_tokens": 3, "drafter": scripted([X[:5] + expected], [0, 3, 1, 0, 0, -1, 2])}
    alone = ji.generate(drafting, [X[:5]], [5], jax.random.key(0), sampling=greedy(58), **options)
    llm = engine(**options)
    for _ in range(2):
        (completion,) = llm.generate(X[:5], greedy(58))
        assert completion.token_ids == expected
        assert (completion.num_drafted, completion.num_accepted) == (alone.num_drafted[0], alone.num_accepted[0])


@pytest.mark.slow
def test_edits_larger_than_one_call(engine, drafting, monkeypatch):
    monkeypatch.setattr(packer, "EDIT_TOKENS", 7)
    monkeypatch.setattr(packer, "EDIT_COPIES", 1)
    params = dataclasses.replace(HOT, n=3, max_tokens=5)
    assert ids(engine().generate(X[:18], params)) == solo(drafting, X[:18], params)


@pytest.mark.slow_except("None")
@pytest.mark.parametrize("axes", [None, AxisType.Auto, AxisType.Explicit])
def test_nothing_compiles_after_warm_up(engine, drafting, no_compilation, axes):
    if axes and jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = axes and jax.make_mesh((2, 1, 2), ("ep", "tp", "dcp"), (axes,) * 3)
    llm = engine(mesh=mesh, num_pages=12 if mesh else 24)
    compiled, long = llm.stats().num_compilations, dataclasses.replace(HOT, max_tokens=None, top_k=9, top_p=0.9, n=3)
    with no_compilation():
        completions = llm.generate([X[:7], Y, X[:7]], [long, greedy(3, stop="never"), greedy(50)])
        list(llm.stream(Y, HOT))
        llm.update_weights(llm.model)
        llm.generate(Y, HOT)
    stats = llm.stats()
    assert stats.num_preemptions and stats.num_cached_tokens and stats.num_compilations == compiled == 3
    assert ids(completions[:3]) == solo(drafting, X[:7], long)


@pytest.mark.parametrize("under_set_mesh", [False, True])
def test_the_first_decode_compiles_once_and_beside_the_prefill(attention_only, compilations, under_set_mesh):
    mesh = ji.make_mesh(dcp=2) if under_set_mesh else None
    llm = ji.LLM(attention_only, mesh=mesh, max_model_len=13)  # a size of its own
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        completions = llm.generate([X[:3], Y[:5]], [greedy(4), greedy(2, logprobs=1)])
    threads = [each for name, each in compilations if name in ("jit(prefill)", "jit(decode)")]
    assert len(threads) == len({*threads} - {llm._engine._thread}) == 2
    assert [len(each.token_ids) for each in completions] == [4, 2] and llm.stats().num_compilations == 3


def test_a_batch_shrinks_once_that_is_worth_a_compilation(drafting):
    started, config = {}, ji.LLM(drafting, **SIZES | {"max_num_seqs": 24})._config
    choice = ProgramChoice(config, 211, lambda: started, lambda program: None)

    def choose(size, expected_rows):
        program = choice.choose(Program(None, size), 16, Program(), Demand(expected_rows=expected_rows))
        started[program] = types.SimpleNamespace(is_done=True, has_failed=False)
        return program.decode

    choose(DecodeSize(2, 0, 16), 100)
    assert [choose(DecodeSize(3, 0, 16), 3).rows for _ in range(20)] == [24] * 12 + [4] * 8
    assert choose(DecodeSize(3, 20, 16), 3) == (4, 32, 16)


@pytest.mark.slow
def test_the_engine_moves_between_compiled_sizes(engine, drafting):
    llm = engine()
    llm.warm_up([1])
    prompts, params = [X[:6], Y[:3], X[9:12]], [greedy(2), greedy(LENGTH), greedy(2)]
    assert ids(llm.generate(prompts, params)) == [
        solo(drafting, *pair)[0] for pair in zip(prompts, params, strict=True)
    ]


def test_close_frees_the_pools(engine):
    def alive():
        return sum(array.nbytes for array in jax.live_arrays() if not array.is_deleted())

    with engine() as llm:
        stream, pools = llm.stream(X, HOT), llm._config.layout.device_bytes
        next(stream)
        before = alive()
    assert before - alive() >= pools
    llm.close()
    for call in (lambda: llm.generate(X), lambda: next(stream), llm.step):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert np.all([use.free == use.total for use in llm.stats().pools.values()])


def test_the_limit_on_one_calls_stop_tokens_does_not_apply_to_a_shared_batch(engine, drafting, monkeypatch):
    params = greedy(4, stop_token_ids=range(16))
    llm, expected = engine(), solo(drafting, X[:3], params)
    monkeypatch.setattr("jaxinfer.api.sampling.MAX_TOKENS", 16)  # one row's worth
    assert ids(llm.generate([X[:3]] * 2, params)) == expected * 2
