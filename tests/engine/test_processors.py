"""A logits processor with a state, in both drivers, with drafts and preemption."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from tests.engine.audit import audit, greedy
from tests.speculation.scripted import scripted
from tests.tiny import random_tokens

PROMPT, COUNT = random_tokens(5).tolist(), 30


class ByThirds(ji.LogitsProcessor):
    """Allows a third of the vocabulary. Which third depends on all the tokens before."""

    def init_state(self, num_rows):
        return jnp.zeros(num_rows, jnp.int32)

    def apply(self, state, logits):
        return jnp.where(jnp.arange(logits.shape[1]) % 3 == state[:, None] % 3, logits, -jnp.inf)

    def advance(self, state, tokens):
        return state + 1 + tokens // 3


@pytest.fixture(scope="module")
def expected(hybrid_reference):
    """Constrained greedy decoding on transformers' logits, with the raw log-probabilities."""
    tokens, logprobs = [], []
    for _ in range(COUNT):
        logits = hybrid_reference.logits([PROMPT + tokens])[0, -1]
        allowed = np.arange(len(logits)) % 3 == (len(tokens) + sum(token // 3 for token in tokens)) % 3
        tokens.append(int(np.where(allowed, logits, -np.inf).argmax()))
        logprobs.append(logits[tokens[-1]] - np.logaddexp.reduce(logits))
    return tokens, logprobs


@pytest.fixture
def options(expected):
    drafter = scripted([PROMPT + expected[0]], [0, 3, 1, 0, -1, 2])
    return {"num_speculative_tokens": 3, "drafter": drafter, "logits_processors": [ByThirds()]}


@pytest.mark.slow
def test_in_generate(hybrid, expected, options):
    output = ji.generate(hybrid, [PROMPT], [5], jax.random.key(0), sampling=greedy(COUNT), **options)
    assert output.tokens[0, :COUNT].tolist() == expected[0] and 0 < output.num_accepted[0] < output.num_drafted[0]
    np.testing.assert_allclose(output.logprobs[0, :COUNT], expected[1], atol=1e-4)


@pytest.mark.slow_except("alone")
@pytest.mark.parametrize("sizes", [{}, {"dcp": 2}], ids=["alone", "dcp2"])
def test_in_the_engine_its_state_is_replayed_after_a_preemption(engine, hybrid, expected, options, sizes):
    llm, tokens = engine(hybrid, mesh=ji.make_mesh(**sizes) if sizes else None, max_num_seqs=1, **options), []
    for step, piece in enumerate(llm.stream(PROMPT, greedy(COUNT))):
        tokens += piece.token_ids
        if step in (2, 5):
            llm._engine.core.scheduler.preempt_newest()
        audit(llm)
    assert tokens == expected[0] and piece.num_accepted and llm.stats().num_preemptions == 2
