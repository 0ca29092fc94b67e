"""A loop that stores its recurrent states every few steps leaves the cache that it would leave otherwise."""

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.decoding import journals, program
from tests.kernels.backends import BACKENDS, relative_error
from tests.kernels.test_whole_model import CONFIG
from tests.tiny import random_tokens


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_rows_that_stop_between_stores_and_a_loop_that_ends_between_them(backend, monkeypatch):
    config = CONFIG | {"num_hidden_layers": 2, "linear_num_value_heads": 1}
    model = ji.random_model(config | {"layer_types": ["linear_attention", "full_attention"]}, dtype="bfloat16")
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)
    kernels = dict.fromkeys(ji.select_kernels(model), "plain")
    kernels["gated_delta_mixer"] = backend.replace("mosaic_gpu", "pallas")
    sampling = [ji.SamplingParams(seed=0, max_tokens=count, ignore_eos=True) for count in (2, journals.PERIOD + 1, 99)]
    prompts = random_tokens(3, 5), [1, 5, 3], jax.random.key(0)
    start = ji.start_generation(model, *prompts, sampling=sampling, kernels=kernels)

    def run(min_rows):
        monkeypatch.setattr(journals, "MIN_ROWS", min_rows)
        steps = jax.jit(lambda *arguments: program._run(*arguments, max_steps=journals.PERIOD + 2))
        traced = steps.trace(model, start.cache, start._progress)
        assert ("flush_row" in str(traced.jaxpr)) == (min_rows == 1)
        cache, progress = traced.lower().compile()(model, start.cache, start._progress)
        return cache.groups["recurrent"].pools[0]["states"], progress.emitted

    (states, emitted), (expected_states, expected) = run(min_rows=1), run(min_rows=99)
    assert np.array_equal(emitted.tokens, expected.tokens)
    assert all(relative_error(*pair) < 1e-5 for pair in zip(states, expected_states, strict=True))
