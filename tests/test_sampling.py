"""The sampler against transformers' logits processors, and its draws against the intended distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import jaxinfer as ji
from jaxinfer.sampling.sampler import Ahead, History, sample, sample_keys, shape_logits

HISTORY, PROMPT_LENGTH = [3, 3, 5, 1, 1, 1, 3], 3
SETTINGS = [
    {},
    {"temperature": 0.4},
    {"top_k": 4},
    {"top_p": 0.7},
    {"min_p": 0.3},
    {"repetition_penalty": 2.0},
    {"presence_penalty": 1.0},
    {"frequency_penalty": -0.5},
    {"temperature": 1.6, "top_k": 9, "top_p": 0.85, "min_p": 0.1, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
]


def intended(logits, params, history=(0,), prompt_length=1):
    import torch
    import transformers

    ids, scores = torch.tensor([history]), torch.tensor(logits[None], dtype=torch.float64)
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(ids, scores)
    for token in set(history[prompt_length:]):
        scores[0, token] -= params.presence_penalty + params.frequency_penalty * history[prompt_length:].count(token)
    for warper in [
        transformers.TemperatureLogitsWarper(float(params.temperature)),
        transformers.TopKLogitsWarper(params.top_k or len(logits)),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ]:
        scores = warper(ids, scores)
    return scipy.special.softmax(scores[0].numpy())


@jax.jit
def draw(logits, sampling, history, keys):
    here = Ahead(history.tokens[:, :0], np.zeros(1, np.int32))
    return sample(jnp.tile(logits, (len(keys), 1, 1)), sampling, history, here, keys, np.ones(len(keys), bool))[:, 0]


def assert_frequencies(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    allowed = probabilities > 0
    assert not counts[~allowed].any()
    assert scipy.stats.chisquare(counts[allowed], probabilities[allowed] * len(tokens)).pvalue > 1e-3


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies(settings):
    draws, params = 20000, ji.SamplingParams(**settings)
    logits = np.array([0.3, 1.5, -1.0, 1.0, 0.8, -0.4, 0.1, -2.0, 0.6, -0.2, 1.2, -0.7], np.float32)
    history = History(np.tile([*HISTORY, 8], (draws, 1)), np.full(draws, len(HISTORY)), np.full(draws, PROMPT_LENGTH))
    keys = sample_keys(np.zeros((draws, 2), np.uint32), np.arange(draws))
    sampling = jax.tree.map(lambda x: x.repeat(draws, axis=0), ji.pack_sampling(params))
    tokens = draw(logits, sampling, history, keys)
    assert_frequencies(tokens, intended(logits, params, HISTORY, PROMPT_LENGTH))


def test_filters_keep_exactly_the_same_tokens_in_a_mixed_batch():
    rng = np.random.default_rng(0)
    logits = (rng.standard_normal((40, 5000)) * 3).astype(np.float32)
    params = [
        ji.SamplingParams(
            temperature=rng.choice([0.3, 1, 2]),
            top_k=rng.choice([0, 1, 50, 5000, 9999]),
            top_p=rng.choice([1, 1e-9, 0.5, 0.9]),
            min_p=rng.choice([0, 0, 0.01, 1]),
        )
        for _ in logits
    ]
    shaped = jax.jit(shape_logits)(logits, ji.pack_sampling(params), np.ones(40, bool))
    for row, each in enumerate(params):
        expected = intended(logits[row], each)
        np.testing.assert_array_equal(np.isfinite(shaped[row]), expected > 0)
        np.testing.assert_allclose(scipy.special.softmax(shaped[row]), expected, atol=1e-5)


@pytest.mark.slow
def test_generate_draws_independently_at_each_position(hybrid, hybrid_reference):
    params = ji.SamplingParams(temperature=0.7, top_k=3, n=1500)
    output = ji.generate(hybrid, [[5, 9]], [2], jax.random.key(0), max_new_tokens=2, sampling=params)
    first = intended(hybrid_reference.logits([[5, 9]])[0, -1], params)
    joint = np.zeros((len(first), len(first)))
    for token in np.flatnonzero(first):
        joint[token] = first[token] * intended(hybrid_reference.logits([[5, 9, token]])[0, -1], params)
    assert_frequencies(np.asarray(output.tokens) @ [len(first), 1], joint.ravel())


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "hot", None)),
        *({"top_k": value} for value in (-2, 1.5, True)),
        *({"top_p": value} for value in (0, 1.1)),
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"max_tokens": 0},
        {"n": 0},
        {"logprobs": -1},
        {"seed": -1},
        {"stop": ""},
        {"stop": [3]},
        {"stop_token_ids": [-1]},
        {"ignore_eos": "no"},
    ],
    ids=str,
)
def test_a_value_out_of_range_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))}="):
        ji.SamplingParams(**settings)


def test_draws_at_neighbouring_positions_are_independent():
    draws, logits = 20000, np.array([0.0, 0.5, 1.0], np.float32)
    keys = sample_keys(np.zeros((draws, 2), np.uint32), np.arange(draws))
    sampling = jax.tree.map(lambda x: x.repeat(draws, axis=0), ji.pack_sampling(ji.SamplingParams()))

    def draw_at(length):
        history = History(np.zeros((draws, 4), np.int32), np.full(draws, length), np.full(draws, 1))
        return draw(logits, sampling, history, keys)

    probabilities = scipy.special.softmax(logits.astype(float))
    assert_frequencies(3 * draw_at(2) + draw_at(3), np.outer(probabilities, probabilities).ravel())


def test_padding_does_not_count_against_the_limit_on_stop_tokens(monkeypatch):
    monkeypatch.setattr("jaxinfer.api.sampling.MAX_TOKENS", 66)
    assert ji.pack_sampling(ji.SamplingParams(stop_token_ids=range(33)), batch=2).stop_token_ids.shape == (2, 64)
    with pytest.raises(ValueError, match="stop tokens"):
        ji.pack_sampling(ji.SamplingParams(stop_token_ids=range(34)), batch=2)
