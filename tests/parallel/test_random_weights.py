"""Meshes with no need of transformers, so that CI runs them on the kernels' newer JAX too."""

import jax
import pytest

import jaxinfer as ji
from tests.kernels.backends import needs_mosaic
from tests.kernels.test_whole_model import CONFIG
from tests.tiny import CONFIGS, random_tokens


def strong(model):
    return jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)


@pytest.mark.slow
def test_both_drivers_on_a_model_with_no_stop_token():
    model, tokens = strong(ji.random_model(CONFIGS["qwen3_5_moe"], dtype="float32")), random_tokens(1, 9)
    llm = ji.LLM(model, mesh=jax.make_mesh((2, 2, 2), ("ep", "tp", "dcp")), max_model_len=64)
    whole, split = (ji.generate(each, tokens, [9], jax.random.key(0), max_new_tokens=8) for each in (model, llm.model))
    (completion,) = llm.generate(tokens, ji.SamplingParams(temperature=0, max_tokens=8))
    assert whole.tokens.tolist() == split.tokens.tolist() == [completion.token_ids]


@needs_mosaic
def test_every_kernel_lowers_for_cuda_under_a_mesh(monkeypatch):
    config = CONFIG | {"num_experts": 4, "moe_intermediate_size": 128, "num_attention_heads": 4}
    model = ji.random_model(config, dtype="bfloat16", mesh=ji.make_mesh(ep=2, dcp=2))
    with pytest.raises(ValueError, match="several devices"):
        ji.select_kernels(model, kernels="interpret")

    monkeypatch.setattr("kernels_pallas.backend._device_obstacle", lambda device: None)
    program = jax.jit(lambda model: ji.generate(model, [[1, 2]], [2], jax.random.key(0), kernels="pallas"))
    text = program.trace(model).lower(lowering_platforms=("cuda",)).as_text()
    assert all(part in text for part in ("mosaic_gpu", "all_to_all", "reduce_scatter"))
