"""An MTP head drafts from a 4-bit copy of the output matrix, and mostly picks what the wide one would."""

import weakref

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.models.layers.context import StepContext
from jaxinfer.speculation import draft_logits as drafting
from kernels_pallas.quantized.weight import widen
from tests.kernels.backends import BACKENDS, relative_error, skip_if_slow
from tests.tiny import CONFIGS, random_tokens

CONFIG = CONFIGS["qwen3_5"] | {"hidden_size": 128, "vocab_size": 768, "mtp_num_hidden_layers": 1}
CONFIG |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}


def only_the_projection(model, backend):
    return dict.fromkeys(ji.select_kernels(model), "plain") | {"projection": backend.replace("mosaic_gpu", "pallas")}


def test_the_best_of_each_set_of_ids_is_scored_again():
    rng = np.random.default_rng(0)
    rough, hidden, weight = (rng.standard_normal(shape, np.float32) for shape in ((2, 192), (2, 8), (192, 8)))
    expected = rough.copy()
    for row, first in np.ndindex(2, 64):
        best = max(range(first, 192, 64), key=rough[row].__getitem__)
        expected[row, best] = hidden[row] @ weight[best]
    np.testing.assert_allclose(jax.jit(drafting.rescored)(rough, hidden, weight), expected, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("rows", [1, 5])
def test_the_likeliest_tokens_have_the_wide_matrixs_logits(rows, backend):
    model = ji.random_model(CONFIG, dtype="bfloat16")
    report = ji.select_kernels(model, kernels=only_the_projection(model, backend))
    hidden = np.random.default_rng(0).standard_normal((rows, 128)).astype(model.dtype)
    ctx, copy = StepContext(model.dtype, report), drafting.narrow_copy(model, report)
    got = np.asarray(jax.jit(drafting.draft_logits)(model, copy, hidden, ctx))
    expected = hidden.astype(np.float64) @ np.asarray(model._lm_head.weight, np.float64).T
    assert 0.03 < relative_error(got, expected) < 0.12
    assert got.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(got.max(axis=1), expected.max(axis=1), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_an_llm_rounds_new_weights_too_and_plain_jax_gets_no_copy(backend):
    model, other = (ji.random_model(CONFIG, dtype="bfloat16", seed=seed) for seed in range(2))
    options = {"num_speculative_tokens": 1, "max_model_len": 64, "max_num_seqs": 1}
    llm = ji.LLM(model, kernels=only_the_projection(model, backend), **options)
    llm.update_weights(other)
    copy = weakref.ref(llm._engine.core.executor.plugins.drafter.output_copy)
    assert relative_error(widen(copy()), other._lm_head.weight) < 0.12
    llm.close()
    assert copy() is None
    assert ji.LLM(model, kernels="plain", **options)._engine.core.executor.plugins.drafter.output_copy is None


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_both_drivers_draft_from_the_copy_and_keep_the_models_own_logprobs(backend, monkeypatch):
    skip_if_slow(backend)
    model, prompt, traced, rescored = (
        ji.random_model(CONFIG, dtype="bfloat16"),
        random_tokens(1, 5),
        [],
        drafting.rescored,
    )
    monkeypatch.setattr(drafting, "rescored", lambda *arrays: traced.append(1) or rescored(*arrays))
    options = {"num_speculative_tokens": 2, "kernels": only_the_projection(model, backend)}
    sampling = ji.SamplingParams(temperature=2, seed=0, max_tokens=12, ignore_eos=True)
    output = ji.generate(model, prompt, [5], jax.random.key(0), max_new_tokens=12, sampling=sampling, **options)
    assert len(traced) == 2 and output.num_accepted[0] > 2  # the head shares the sampler's noise
    (completion,) = ji.LLM(model, max_model_len=64, max_num_seqs=1, **options).generate(prompt, sampling)
    assert len(traced) > 2 and completion.num_accepted > 2
    for tokens, logprobs in ((output.tokens[0], output.logprobs[0]), (completion.token_ids, completion.logprobs)):
        expected = ji.token_logprobs(model, [[*prompt[0], *np.asarray(tokens)]])[0, 5:]
        np.testing.assert_allclose(logprobs, expected, atol=0.01)
