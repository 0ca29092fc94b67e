import numpy as np
import pytest
import scipy.special

import jaxinfer as ji
from jaxinfer.engine.scheduler import Scheduler
from tests.engine.audit import audit, greedy, solo
from tests.tiny import Reference, random_tokens

CONTEXT = random_tokens(22).tolist()


@pytest.mark.slow_except("options0")
@pytest.mark.parametrize("options", [{}, {"num_speculative_tokens": 0, "max_num_batched_tokens": 256}])
def test_choices_equal_transformers_and_share_their_context(engine, drafting, with_mtp, options):
    llm, reference = engine(**options), Reference(with_mtp())
    (best,) = solo(drafting, CONTEXT, greedy(20))
    choices = [best, [*best[:11], 5, *best[12:]], [9], [], random_tokens(42, seed=5).tolist()]
    results = llm.loglikelihood(CONTEXT, choices)
    for choice, result in zip(choices, results, strict=True):
        logprobs = scipy.special.log_softmax(reference.logits([CONTEXT + choice])[0], axis=1)
        expected = [logprobs[len(CONTEXT) - 1 + place, token] for place, token in enumerate(choice)]
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)
        assert result.total == pytest.approx(sum(expected), abs=1e-3) and result.token_ids == choice
    assert [each.is_greedy for each in results] == [True, False, False, True, False]
    assert [each.num_cached_tokens for each in results] == [0, 21, 21, 0, 21]
    assert llm.loglikelihood(CONTEXT, best)[0].logprobs == pytest.approx(results[0].logprobs, abs=1e-4)
    audit(llm)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("caching", [True, False])
def test_it_resumes_after_a_preemption(engine, drafting, monkeypatch, caching):
    llm, tokens, admit, steps = engine(enable_prefix_caching=caching), random_tokens(3, 30), Scheduler._admit, []

    def preempt_twice(scheduler, *arguments):
        steps.append(None)
        if len(steps) in (3, 10):
            scheduler.preempt_newest()
        return admit(scheduler, *arguments)

    monkeypatch.setattr(Scheduler, "_admit", preempt_twice)
    logprobs = [each.logprobs for each in llm.loglikelihood(tokens[:, :1], tokens[:, 1:])]
    np.testing.assert_allclose(logprobs, ji.token_logprobs(drafting, tokens)[:, 1:], atol=1e-4)
    assert llm.stats().num_preemptions == 2


def test_one_early_token_makes_a_choice_not_greedy(engine, drafting):
    (rest,) = solo(drafting, [*CONTEXT, 5], greedy(20))
    assert [each.is_greedy for each in engine().loglikelihood([CONTEXT, [*CONTEXT, 5]], [[5, *rest], rest])] == [
        False,
        True,
    ]


def test_texts_and_bad_input(engine):
    llm = engine()
    (text,), (from_nothing,) = llm.loglikelihood("ab", " cd"), llm.loglikelihood("", "ab cd")
    assert llm.tokenizer.decode(text.token_ids) == " cd" and len(text.token_ids) == 3
    assert text.logprobs == pytest.approx(from_nothing.logprobs[2:], abs=1e-4)
    assert llm.loglikelihood([], []) == []
    for message, arguments in {
        "2 contexts for 3": (["a", "b"], ["c"] * 3),
        "Context 1 is empty": ([[1], []], [[2], [3]]),
        r"60 \+ 5 tokens.*64": ([1] * 60, [2] * 5),
        "token id 211": ([1], [211]),
        "Continuation 0 must be": ("a", None),
    }.items():
        with pytest.raises(ValueError, match=message):
            llm.loglikelihood(*arguments)
