"""The bytes behind the benchmark's floor, against counts from each tiny model's config."""

import jax
import pytest

import jaxinfer as ji
from jaxinfer.bench.decoding import bytes_per_step
from jaxinfer.decoding.cache_setup import cache_layout, step_options
from tests.tiny import CONFIGS, VOCAB

KEYS_AND_VALUES = 2 * 2 * 16 * 2  # of one token in one layer, in bfloat16


def moved(model, batch, length):
    return bytes_per_step(model, cache_layout(model.config, step_options(model), batch, 128), length)


@pytest.mark.parametrize(
    ("name", "of_a_row"),
    [
        ("gemma3", (100 + 11) * KEYS_AND_VALUES),  # a full layer and a window
        ("deepseek_v3", 2 * 100 * (24 + 8) * 2),  # a latent and a rotary key
        ("nemotron_h", 100 * KEYS_AND_VALUES + 2 * 4 * (12 * 6 * 10 + 3 * (12 * 6 + 2 * 3 * 10))),  # read and written
    ],
)
def test_each_row_adds_its_cache(name, of_a_row):
    """Every token takes all the experts, so a second row adds no weights."""
    changes = {} if name == "gemma3" else {"num_experts_per_tok": 8, "topk_group": 4}
    model = ji.random_model(CONFIGS[name] | changes, dtype="bfloat16")
    assert moved(model, 2, 100) - moved(model, 1, 100) == of_a_row


def test_mxfp4_experts_count_as_they_are_held_and_as_far_as_tokens_reach_them():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    model = ji.random_model(
        CONFIGS["gpt_oss"] | sizes | {"quantization_config": {"quant_method": "mxfp4"}}, dtype="bfloat16"
    )
    expert = 3 * 64 * 32 * (1 / 2 + 2 / 32) + (2 * 32 + 64) * 2  # codes, a bfloat16 scale for 32 of them, and biases
    others = sum(leaf.nbytes for leaf in jax.tree.leaves(model)) - 8 * expert - VOCAB * 64 * 2  # but for the embedding
    assert moved(model, 1, 0) == others + 3 * expert
    assert moved(model, 2, 0) == others + (3 + 3 * 5 / 8) * expert
