import numpy as np
import pytest
import scipy.special

import jaxinfer as ji
from tests.engine.audit import audit, greedy, solo
from tests.tiny import Reference, random_tokens

CONTEXT = random_tokens(22).tolist()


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


def test_it_is_preempted_and_resumed_beside_a_stream(engine, drafting):
    llm, tokens = engine(), random_tokens(3, 60, seed=3)
    stream = llm.stream(CONTEXT + CONTEXT[:6], greedy(36))
    first = next(stream).token_ids
    results = llm.loglikelihood(tokens[:, :1], tokens[:, 1:])
    np.testing.assert_allclose(
        [each.logprobs for each in results], ji.token_logprobs(drafting, tokens)[:, 1:], atol=1e-4
    )
    rest = [token for piece in stream for token in piece.token_ids]
    assert [first + rest] == solo(drafting, CONTEXT + CONTEXT[:6], greedy(36)) and llm.stats().num_preemptions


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
