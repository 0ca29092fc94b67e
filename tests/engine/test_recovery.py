"""Interrupts, threads, and weights that change or vanish."""

import dataclasses
import itertools
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import jaxinfer as ji
from jaxinfer.core.kernel_report import KernelReport
from tests.engine.audit import around_decoding, audit, drain, greedy, ids, solo
from tests.tiny import CONFIGS, random_tokens

PROMPTS = [random_tokens(length, seed=length).tolist() for length in (3, 14, 9)]
PARAMS = [greedy(2), greedy(30, stop="never"), greedy(20)]


@pytest.fixture(scope="module")
def expected(drafting):
    return [
        solo(drafting, prompt, greedy(params.max_tokens))[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)
    ]


def interrupted(call, at):
    """Raises KeyboardInterrupt at the n-th call or return in the engine's code. Returns how many there were."""
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if re.search("jaxinfer/(engine|api)", frame.f_code.co_filename) and event in ("call", "c_return"):
            count += 1
            if count == at:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that lands in a finaliser
def test_an_interrupt_anywhere_loses_and_leaks_nothing(engine, drafting, expected):
    llm, kept = engine(), 0
    total = interrupted(lambda: llm.generate(PROMPTS, PARAMS), None)
    for at in random.Random(0).sample(range(1, total), 40):
        llm.update_weights(drafting)
        bystander = llm.add_request(PROMPTS[1][:5], greedy(25))
        interrupted(lambda: llm.generate(PROMPTS, PARAMS), at)
        assert all(each.token_ids == expected[each.prompt_index] for each in llm.partial_results)
        kept += len(llm.partial_results)
        assert ids([drain(llm)[bystander, 0]]) == solo(drafting, PROMPTS[1][:5], greedy(25))
        stats = llm.stats()
        assert stats.num_running == stats.num_waiting == 0 and not any(use.in_use for use in stats.pools.values())
    assert kept and ids(llm.generate(PROMPTS, PARAMS)) == expected


def test_an_interrupted_step_loses_no_result(engine, expected):
    llm, reported = engine(), []
    for back in range(-1, 30):  # its last points, where the result is on its way out
        request = llm.add_request(PROMPTS[0], PARAMS[0])
        if back < 1:
            total = interrupted(lambda: reported.extend(llm.step()), None)
        else:
            interrupted(lambda: reported.extend(llm.step()), total - back + 1)
        reported.extend(drain(llm).values())
        assert ids(each for each in reported if each.request_id == request) == expected[:1]


def test_an_exception_after_donation_keeps_what_had_finished(engine, expected, monkeypatch):
    llm, calls = engine(), []

    def fail_late(run):
        calls.append(result := run())
        if len(calls) == 2:
            raise RuntimeError("out of memory")
        return result

    around_decoding(monkeypatch, fail_late)
    with pytest.raises(RuntimeError, match="out of memory"):
        llm.generate(PROMPTS, PARAMS)
    assert ids(llm.partial_results) == expected[:1]
    assert ids(llm.generate(PROMPTS, PARAMS)) == expected
    audit(llm)


def test_threads_share_the_batch(engine, expected):
    llm = engine()

    def work(index):
        if index % 2:
            return [token for piece in llm.stream(PROMPTS[index % 3], PARAMS[index % 3]) for token in piece.token_ids]
        return llm.generate(PROMPTS[index % 3], PARAMS[index % 3])[0].token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == expected * 4
    audit(llm)


def perturbed(model):
    return jax.tree.map(lambda weight: (weight * 1.3).astype(jnp.bfloat16), model)


@pytest.mark.parametrize("sizes", [{}, {"dcp": 2, "ep": 2}])
def test_new_weights_are_cast_and_resharded_and_the_cache_is_dropped(engine, drafting, expected, no_compilation, sizes):
    if sizes and jax.device_count() < 4:
        pytest.skip("needs four devices")
    llm = engine(**{"mesh": ji.make_mesh(**sizes), "num_pages": 12} if sizes else {})
    llm.generate(PROMPTS[1], greedy(9))
    llm.update_weights(new := perturbed(drafting))
    with no_compilation():
        (completion,) = llm.generate(PROMPTS[1], greedy(9))
    widened = jax.tree.map(lambda weight: weight.astype(jnp.float32), new)
    assert [completion.token_ids] == solo(widened, PROMPTS[1], greedy(9)) != [expected[1][:9]]
    assert completion.num_cached_tokens == 0 and llm.model.dtype == jnp.float32


def test_a_running_request_goes_on_under_the_new_weights(engine, drafting):
    llm, new = engine(), jax.tree.map(lambda weight: weight * 1.3, drafting)
    stream = llm.stream(PROMPTS[0], greedy(12))
    first = next(stream).token_ids
    llm.update_weights(new)
    assert [[token for piece in stream for token in piece.token_ids]] == solo(new, PROMPTS[0] + first, greedy(11))


def test_donated_weights_get_an_error_that_names_the_fix(engine, drafting, expected):
    llm = engine(model := jax.tree.map(jnp.copy, drafting))
    trained = jax.jit(lambda model: jax.tree.map(lambda weight: weight + 0, model), donate_argnums=0)(model)
    with pytest.raises(ValueError, match=r"donated.*update_weights"):
        llm.generate(PROMPTS, PARAMS)
    for call in (llm.update_weights, ji.LLM):
        with pytest.raises(ValueError, match=r"donated.*returned"):
            call(model)
    llm.update_weights(trained)
    assert ids(llm.generate(PROMPTS, PARAMS)) == expected


def test_a_model_without_the_head_keeps_it_and_another_model_is_refused(engine, drafting, checkpoint, hybrid, expected):
    llm = engine()
    llm.update_weights(ji.load(checkpoint("qwen3_5_moe"), dtype="float32"))
    assert llm.model.has_mtp_head and ids(llm.generate(PROMPTS, PARAMS)) == expected
    (plain := ji.LLM(drafting)).update_weights(drafting)
    assert jax.tree.structure(plain.model) == jax.tree.structure(drafting)
    for message, other in {
        "another architecture": hybrid,
        "takes a Model": {},
        r"embedding has shape \[5, 48\]": drafting.replace(embedding=drafting.embedding[:5]),
    }.items():
        with pytest.raises(ValueError, match=message):
            llm.update_weights(other)


def test_new_weights_of_another_shape_are_refused_by_their_difference(attention_only):
    llm, layers = ji.LLM(attention_only, max_model_len=64), attention_only.layers
    biased = ji.random_model(CONFIGS["llama"] | {"mlp_bias": True})
    for message, other in {
        "1 layers, not 2": ji.random_model(CONFIGS["llama"] | {"num_hidden_layers": 1}),
        r"feed_forwards\[0\]\.bias is True, not False": biased,
        "has 1 layers, and its config, with 2": attention_only.replace(layers=layers[:1]),
        r"model\.layers\[1\].*bias.* was added": attention_only.replace(layers=(layers[0], biased.layers[1])),
        r"model\.final_norm.* was taken": attention_only.replace(final_norm=None),
    }.items():
        with pytest.raises(ValueError, match=message):
            llm.update_weights(other)


def test_an_interrupt_while_jit_compares_its_static_values_stays_one(drafting, expected, monkeypatch):
    def interrupt(self, other):
        raise KeyboardInterrupt

    other = drafting.replace(config=dataclasses.replace(drafting.config))  # `expected` has compiled for an equal one
    for kind, call in [
        (type(other.config), lambda: solo(other, PROMPTS[0], greedy(2))),
        (KernelReport, lambda: solo(drafting, PROMPTS[0], greedy(2))),
    ]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(kind, "__eq__", interrupt)
            call()
    assert solo(other, PROMPTS[0], greedy(2)) == expected[:1]


def test_a_stream_can_be_closed_while_another_thread_waits_in_it(engine, monkeypatch):
    llm, decoding, closed = engine(), threading.Event(), threading.Event()

    def held_decode(run):
        decoding.set()
        assert closed.wait(60)
        return run()

    around_decoding(monkeypatch, held_decode)
    stream = llm.stream(PROMPTS[0], greedy(50))
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(list, stream)
        assert decoding.wait(60)
        try:
            stream.close()
        finally:
            closed.set()
        assert pieces.result() == []
    assert llm.stats().num_running == 0 and llm.stats().num_generated_tokens <= 4
    audit(llm)


def test_an_abort_does_the_same_work_however_long_the_queue(attention_only):
    def lines_run(queued):
        llm, count = ji.LLM(attention_only, max_model_len=64), itertools.count()
        requests = [llm.add_request([1], greedy(1)) for _ in range(queued)]

        def trace(*_):
            next(count)
            return trace

        llm._engine.run(lambda _: sys.settrace(trace))
        sys.settrace(trace)
        try:
            aborted = llm.abort(requests[queued // 2])
        finally:
            sys.settrace(None)
            llm._engine.run(lambda _: sys.settrace(None))
        assert [each.finish_reason for each in aborted] == ["abort"] and llm.stats().num_waiting == queued - 1
        return next(count)

    assert lines_run(2000) < 2 * lines_run(20)
