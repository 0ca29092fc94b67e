"""An MTP head drafts from narrow copies of matrices, and mostly picks what the wide ones would."""

import weakref

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.models.layers.context import StepContext
from jaxinfer.speculation import draft_head
from jaxinfer.speculation import draft_logits as drafting
from jaxinfer.speculation.mtp import MTPDrafter
from kernels_pallas.quantized.weight import widen
from tests.kernels.backends import BACKENDS, relative_error, skip_if_slow
from tests.tiny import CONFIGS, random_tokens

CONFIG = CONFIGS["qwen3_5"] | {"hidden_size": 128, "vocab_size": 768, "mtp_num_hidden_layers": 1}
CONFIG |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "intermediate_size": 384}


@pytest.fixture(autouse=True)
def copy_the_heads_mlp(monkeypatch):
    monkeypatch.setattr(draft_head, "MIN_ENTRIES", 128 * 384)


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
def test_the_heads_large_matrices_are_read_in_8_bits(backend):
    model = ji.random_model(CONFIG, dtype="bfloat16")
    ctx = StepContext(model.dtype, ji.select_kernels(model, kernels=only_the_projection(model, backend)))
    narrow, ctx = draft_head.with_copies(model, ctx, draft_head.narrow_copies(model, ctx.kernels, 1))
    assert all(copy is None for copy in draft_head.narrow_copies(narrow, ctx.kernels, 1))  # not rounded again
    wide, mlp = (each.mtp.layer.feed_forward for each in (model, narrow))
    assert narrow.mtp.join is model.mtp.join  # too small to gain
    for name in ("gate_up", "down"):
        (weight,), copy = getattr(wide, name).matrices, getattr(mlp, name)
        x = np.random.default_rng(0).standard_normal((2, weight.shape[1])).astype(model.dtype)
        assert (copy.weight.kind, ctx.backend(copy.op)) == ("int8", backend)
        expected = x.astype(float) @ np.asarray(weight, float).T
        assert relative_error(ctx.linear(x, copy, np.float32), expected) < 0.01


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_no_copies_of_experts_or_where_no_kernel_would_read_them(backend):
    sizes = {"hidden_size": 128, "vocab_size": 768, "moe_intermediate_size": 384, "mtp_num_hidden_layers": 1}
    model = ji.random_model(CONFIGS["qwen3_5_moe"] | sizes, dtype="bfloat16")
    report = ji.select_kernels(model, kernels=only_the_projection(model, backend))
    (copy,) = (each for each in draft_head.narrow_copies(model, report, 16) if each is not None)
    assert copy.shape == (640, 128)  # the attention's
    assert draft_head.narrow_copies(model, report, 17) is None
    fits, too_many = (MTPDrafter()._for_weights(model, report, rows, 3).head_copies for rows in (4, 5))
    assert fits and too_many is None
    model = ji.random_model(CONFIG, dtype="bfloat16", quantization="fp8")
    report = ji.select_kernels(model, kernels=only_the_projection(model, backend))
    assert draft_head.narrow_copies(model, report, 1) is None


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_an_llm_rounds_new_weights_too_and_plain_jax_gets_no_copy(backend):
    model, other = (ji.random_model(CONFIG, dtype="bfloat16", seed=seed) for seed in range(2))
    options = {"num_speculative_tokens": 1, "max_model_len": 64, "max_num_seqs": 1}
    llm = ji.LLM(model, kernels=only_the_projection(model, backend), **options)
    llm.update_weights(other)
    copy = weakref.ref(llm._engine.core.executor.plugins.drafter.output_copy)
    assert relative_error(widen(copy()), other._lm_head.weight) < 0.12
    down = weakref.ref([x for x in llm._engine.core.executor.plugins.drafter.head_copies if x is not None][-1])
    assert relative_error(widen(down()), other.mtp.layer.feed_forward.down.weight) < 0.01
    llm.close()
    assert copy() is down() is None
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
    with_copies, narrowed = draft_head.with_copies, []
    monkeypatch.setattr(draft_head, "with_copies", lambda *parts: narrowed.append(1) or with_copies(*parts))
    options = {"num_speculative_tokens": 2, "kernels": only_the_projection(model, backend)}
    sampling = ji.SamplingParams(temperature=2, seed=0, max_tokens=12, ignore_eos=True)
    output = ji.generate(model, prompt, [5], jax.random.key(0), max_new_tokens=12, sampling=sampling, **options)
    assert len(traced) == 2 and len(narrowed) == 1 and output.num_accepted[0] > 2  # the head shares the sampler's noise
    (completion,) = ji.LLM(model, max_model_len=64, max_num_seqs=1, **options).generate(prompt, sampling)
    assert len(traced) > 2 and len(narrowed) > 1 and completion.num_accepted > 2
    for tokens, logprobs in ((output.tokens[0], output.logprobs[0]), (completion.token_ids, completion.logprobs)):
        expected = ji.token_logprobs(model, [[*prompt[0], *np.asarray(tokens)]])[0, 5:]
        np.testing.assert_allclose(logprobs, expected, atol=0.01)
