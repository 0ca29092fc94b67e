"""N-gram lookup, and what `drafter=` refuses."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxinfer as ji
from jaxinfer.speculation.ngram import LONGEST_MATCH, NgramDrafter
from tests.tiny import random_tokens

KEY = jax.random.key(0)


def looked_up(tokens, count):
    for size in range(min(LONGEST_MATCH, len(tokens) - 1), 0, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[:count]
    return [-1] * count


def test_lookup_follows_the_latest_longest_match():
    rng = np.random.default_rng(0)
    tokens, lengths = rng.integers(rng.integers(1, 12, (300, 1)), size=(300, 40)), rng.integers(1, 41, 300)
    context = types.SimpleNamespace(tokens=jnp.asarray(tokens), lengths=jnp.asarray(lengths), num_speculative_tokens=5)
    drafts, _ = NgramDrafter().propose(context, None)
    assert drafts.tolist() == [looked_up(row[:length], 5) for row, length in zip(tokens.tolist(), lengths, strict=True)]


@pytest.mark.slow
def test_a_model_with_no_head_drafts_by_lookup_under_jit(checkpoint):
    model, tokens = ji.load(checkpoint("llama"), dtype="float32"), random_tokens(2, 9)

    def run(model, count):
        return ji.generate(model, tokens, [9, 4], KEY, max_new_tokens=60, num_speculative_tokens=count)

    plain, drafted = run(model, 0), jax.jit(run, static_argnums=1)(model, 8)
    assert drafted.tokens.tolist() == plain.tokens.tolist() and drafted.num_accepted.sum() > 10
    np.testing.assert_allclose(drafted.logprobs, plain.logprobs, atol=1e-4)


class Lazy(ji.Drafter):
    pass


class Fixed(ji.Drafter):
    answer: object = struct.field(pytree_node=False)

    def propose(self, context, state):
        return self.answer(jnp.zeros((len(context.lengths), context.num_speculative_tokens), jnp.int32))


@pytest.mark.parametrize(
    ("count", "drafter", "message"),
    [
        (2, "mtp", "has none. Train one with jaxinfer.training.train_head"),
        (9, "auto", "=9 must be an integer from 0 to 8"),
        (-1, "auto", "from 0 to 8"),
        (2.0, "auto", "from 0 to 8"),
        (2, "eagle", "neither a folder nor one of auto, mtp, ngram"),
        (2, Lazy, "an instance of a subclass"),
        (2, Lazy(), "must implement propose"),
        (2, Fixed(lambda drafts: drafts), r"must return \(drafts, state\)"),
        (2, Fixed(lambda drafts: (drafts[:, :1], None)), r"shape \[1, 2\]"),
        (2, Fixed(lambda drafts: (drafts, drafts)), "a state like that of its init_state"),
    ],
)
def test_bad_drafters(hybrid, count, drafter, message):
    with pytest.raises(ValueError, match=message):
        ji.generate(hybrid, [[1]], [1], KEY, num_speculative_tokens=count, drafter=drafter)


@pytest.mark.slow
def test_drafts_outside_the_vocabulary_are_passed_over(hybrid, hybrid_reference):
    drafter = Fixed(lambda drafts: (drafts + 10**6, None))
    output = ji.generate(hybrid, [[1]], [1], KEY, max_new_tokens=6, num_speculative_tokens=2, drafter=drafter)
    assert output.tokens[0].tolist() == hybrid_reference.greedy([1], 6) and output.num_drafted[0] == 0
