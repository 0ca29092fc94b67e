"""A loop that stores its recurrent states every few steps leaves the cache that it would leave otherwise."""

import os

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.decoding import journals, program
from tests.kernels.backends import BACKENDS, relative_error
from tests.tiny import CONFIGS, random_tokens


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp", "nemotron_h"])
def test_rows_that_stop_between_stores_and_a_loop_that_ends_between_them(family, backend, monkeypatch):
    """In Qwen4, the mixer shares its slot with the windows of the n-gram embedding."""
    if backend == "interpret" and family != "qwen3_5" and not os.environ.get("JAXINFER_LARGE_TESTS"):
        pytest.skip("the interpreter is slow; set JAXINFER_LARGE_TESTS=1 to run it")
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes |= {f"linear_{kind}_head_dim": 128 for kind in ("key", "value")}
    sizes |= {f"linear_num_{kind}_heads": 1 for kind in ("key", "value")}
    sizes |= {"ple_layer_ids": [1]} if family == "qwen4_exp" else {}
    if family == "nemotron_h":
        sizes = {"hybrid_override_pattern": "M-", "mamba_num_heads": 2, "mamba_head_dim": 64, "n_groups": 1}
        sizes |= {"ssm_state_size": 128}
    model = ji.random_model(CONFIGS[family] | sizes, dtype="bfloat16")
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)
    kernels = dict.fromkeys(ji.select_kernels(model), "plain")
    kernels[model.layers[0].mixer.op] = backend.replace("mosaic_gpu", "pallas")
    sampling = [ji.SamplingParams(seed=0, max_tokens=count, ignore_eos=True) for count in (2, journals.PERIOD + 1, 99)]
    prompts = random_tokens(3, 5), [1, 5, 3], jax.random.key(0)
    start = ji.start_generation(model, *prompts, sampling=sampling, kernels=kernels)

    def run(min_rows):
        monkeypatch.setattr(journals, "MIN_ROWS", min_rows)
        steps = jax.jit(lambda *arguments: program._run(*arguments, max_steps=journals.PERIOD + 2))
        traced = steps.trace(model, start.cache, start._progress)
        assert ("flush_row" in str(traced.jaxpr)) == (min_rows == 1)
        cache, progress = traced.lower().compile()(model, start.cache, start._progress)
        (pool,) = (group.pools[0] for group in cache.groups.values() if 0 in group.pools)
        return pool["states"], progress.emitted

    (states, emitted), (expected_states, expected) = run(min_rows=1), run(min_rows=99)
    assert np.array_equal(emitted.tokens, expected.tokens)
    assert all(relative_error(*pair) < 1e-5 for pair in zip(states, expected_states, strict=True))


def test_a_recurrent_mixer_that_names_no_kernel_decodes(monkeypatch):
    """As one from outside the package does."""
    model = ji.random_model(CONFIGS["nemotron_h"] | {"hybrid_override_pattern": "M"}, dtype="float32")
    monkeypatch.delattr(type(model.layers[0].mixer), "op")
    output = ji.generate(model, random_tokens(1, 3), [3], jax.random.key(0), max_new_tokens=2)
    np.testing.assert_allclose(output.logprobs, ji.token_logprobs(model, output.sequences)[:, 3:], atol=1e-4)
