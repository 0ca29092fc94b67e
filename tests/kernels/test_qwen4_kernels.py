"""Qwen4 through the kernels that it shares with Qwen3.5. Needs no transformers."""

import os

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.decoding import journals
from tests.kernels.backends import BACKENDS, relative_error
from tests.kernels.test_whole_model import run
from tests.tiny import CONFIGS, random_tokens

CONFIG = CONFIGS["qwen4_moe"] | dict.fromkeys(["hidden_size", "linear_key_head_dim", "linear_value_head_dim"], 128)
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
CONFIG |= {"head_dim": 128, "moe_intermediate_size": 64, "num_experts": 3}  # all are chosen, so rounding picks none
CONFIG |= {"indexer_budget": 63}  # only the second step of decoding is past it


def tiny_model(backend, gate):
    if backend == "interpret" and not os.environ.get("JAXINFER_LARGE_TESTS"):
        pytest.skip("the interpreter is slow; set JAXINFER_LARGE_TESTS=1 to run it")
    model = ji.random_model(CONFIG | {"output_gate_type": gate}, dtype="bfloat16")
    return jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)  # so that the mixers outweigh the embedding


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_sigmoid_gate_keeps_the_kernels_that_have_no_gate(backend):
    arguments = tiny_model(backend, "sigmoid"), random_tokens(2, 64), [64, 9]
    kernels = "interpret" if backend == "interpret" else "auto"
    plain_ops = {
        op for op, choice in ji.select_kernels(arguments[0], kernels=kernels).items() if choice.backend != backend
    }
    assert plain_ops == {"add_norm", "gated_delta_mixer", "sparse_attention"}
    assert 0 < relative_error(run(*arguments, kernels)[0], run(*arguments, "plain")[0]) < 2e-2


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_layer_with_n_grams_keeps_its_mixers_journal(backend, monkeypatch):
    monkeypatch.setattr(journals, "MIN_ROWS", 1)
    model, prompt = tiny_model(backend, "silu"), random_tokens(1, 5)
    kernels = dict.fromkeys(ji.select_kernels(model), "plain")
    kernels["gated_delta_mixer"] = backend.replace("mosaic_gpu", "pallas")
    output = ji.generate(model, prompt, [5], jax.random.key(0), max_new_tokens=journals.PERIOD + 2, kernels=kernels)
    expected = ji.token_logprobs(model, np.concatenate([prompt, output.tokens], axis=1))[:, 5:]
    assert relative_error(output.logprobs, expected) < 2e-2
