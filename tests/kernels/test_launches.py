"""A published shape reaches the kernels that the docs name, and lowers for CUDA. It needs no GPU or weights.

A model that missed a fused kernel would give the same logits, only later, so no comparison would notice.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import jaxinfer as ji
from jaxinfer.checkpoint.random_weights import find_config
from jaxinfer.models.families import read_config
from jaxinfer.models.presets import PRESETS
from jaxinfer.models.spmd import placed_specs
from jaxinfer.models.weights import array_specs
from kernels_pallas import gated_delta
from tests.kernels.backends import needs_mosaic
from tests.tiny import CONFIGS

pytestmark = needs_mosaic

# Three Gated DeltaNet layers and one of attention.
CONFIG = read_config(PRESETS["Qwen3.5-4B"] | {"num_hidden_layers": 4, "mtp_num_hidden_layers": 0})
ATTENTION = {"attention_inputs": 1, "paged_attention": 1, "merge_splits": 1}
LATENT_ATTENTION = {"latent_inputs": 1, "latent_attention": 1, "merge_splits": 1}


@pytest.fixture(autouse=True)
def as_on_hopper(monkeypatch):
    monkeypatch.setattr("kernels_pallas.backend._device_obstacle", lambda device: None)
    monkeypatch.setattr("jaxinfer.cache.specs.storage_dtype", lambda dtype, platform: dtype)
    monkeypatch.setattr("kernels_pallas.projection.api._for_gemv", lambda upcoming, backend: upcoming)  # as on an H100


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def launches(step, *shapes, config=CONFIG):
    """How often each kernel is launched, and how many of the launches prefetch."""
    specs = array_specs(placed_specs(config, None), jnp.dtype("bfloat16"))
    model = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), specs)
    cache = jax.eval_shape(lambda model: ji.init_cache(model, num_seqs=shapes[0][0], max_model_len=1024), model)
    traced = jax.jit(step).trace(model, cache, *(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    found = list(equations(traced.jaxpr.jaxpr))
    calls = [each.params for each in found if each.primitive.name == "mpmd_map"]
    assert all(size < 2**16 for call in calls for size in call["meshes"][0].grid[:-1])  # CUDA's limit for y and z
    kernels = collections.Counter(call["name"] for call in calls)
    gemvs = (call["jaxprs"][0] for call in calls if call["name"] in ("gemv", "mix_experts"))
    by_address = sum(each.primitive.name == "inline_mgpu_p" for gemv in gemvs for each in equations(gemv))
    return kernels, by_address + sum(each.primitive.name == "async_prefetch" for each in found)


@pytest.mark.parametrize(("rows", "product"), [(1, "gemv"), (2, "projection")])
def test_a_few_rows_have_their_norms_inside_their_projections(rows, product):
    kernels, prefetches = launches(ji.decode_step, (rows,))
    assert kernels == {product: 4 * 4 + 1, "add_norm": 1, "gated_delta_decode": 3, **ATTENTION}  # with the logits
    assert prefetches == 4 * 4


def test_a_batch_of_64_leaves_no_product_to_xla():
    kernels, prefetches = launches(ji.decode_step, (64,))
    assert (kernels["projection"], prefetches) == (4 * 4 + 1, 4 * 2)  # a layer's two output projections prefetch


@pytest.mark.parametrize(
    ("preset", "changes", "expected"),
    [
        ("gemma-3-12b", {}, {"gemv": 4, "add_norm": 2, **ATTENTION}),
        ("gpt-oss-20b", {}, {"projection": 3, "gemv": 1, "add_norm_logits": 1, "routing": 1, **ATTENTION}),
        (  # two more for the queries and the values, and none for the shared expert
            "GLM-4.7-Flash",
            {"mlp_layer_types": ["sparse"]},
            {"gemv": 5, "mix_experts": 1, "add_norm_logits": 1, "routing": 1, **LATENT_ATTENTION},
        ),
        ("granite-4.0-h-micro", {"layer_types": ["mamba"]}, {"gemv": 4, "mamba2_fold": 1, "mamba2_finish": 1}),
    ],
    ids=["gemma", "gpt-oss", "glm", "granite"],
)
def test_one_row_through_a_layer_of_another_family(preset, changes, expected):
    config = find_config(PRESETS[preset] | changes | {"num_hidden_layers": 1})
    head = "projection" if config.hidden_size % 256 else "gemv"
    kernels = launches(ji.decode_step, (1,), config=config)[0] - collections.Counter(["add_norm", head])
    assert {name: kernels[name] for name in expected} == expected  # less those for the logits


def test_the_mixing_of_experts_prefetches_the_next_layers_weight():
    config = find_config(PRESETS["Qwen3.5-35B-A3B"] | {"num_hidden_layers": 2, "mtp_num_hidden_layers": 0})
    kernels, prefetches = launches(ji.decode_step, (1,), config=config)
    assert (kernels["mix_experts"], prefetches) == (2, 2 * 3)  # with the mixer's two products


def test_a_hidden_size_too_small_for_the_mixing_kernel_goes_without():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    sizes |= {"max_position_embeddings": 1024}
    kernels, _ = launches(ji.decode_step, (1,), config=read_config(CONFIGS["qwen3_5_moe"] | sizes))
    assert kernels["gemv"] and not kernels["mix_experts"]


def test_prefill_convolves_and_folds_in_kernels():
    kernels, _ = launches(functools.partial(ji.prefill, max_num_batched_tokens=1024), (1, 1024), (1,))
    assert [kernels[f"gated_delta_{name}"] for name in ("conv", "solve", "fold")] == [3, 3, 3]
    assert kernels["paged_attention_prefill"] == 1


def test_a_pass_of_65536_tokens_fits_in_cudas_grid():
    kernels, _ = launches(functools.partial(ji.prefill, max_num_batched_tokens=2**16), (64, 1024), (64,))
    assert kernels["paged_attention_prefill"] == 1


def test_generate_draws_through_the_kernel_of_top_k_and_top_p_and_commits_with_no_output(monkeypatch):
    mix, calls = gated_delta.mix_tokens, set()
    monkeypatch.setattr(gated_delta, "mix_tokens", lambda *a, **k: calls.add((k["store"], k["emit"])) or mix(*a, **k))

    def generate(model, cache, tokens, lengths):
        return ji.generate(model, tokens, lengths, jax.random.key(0), max_new_tokens=4, num_speculative_tokens=2)

    assert launches(generate, (1, 16), (1,))[0]["truncation"] == 1
    assert calls == {(False, True), (True, False)}


def test_64_bit_mode_gets_plain_jax_and_the_reason():
    """Most kernels cannot be traced in it."""
    with jax.enable_x64(True):
        model = ji.random_model(CONFIGS["qwen3_5_moe"], dtype="bfloat16")
        report = ji.select_kernels(model)
        assert {each.backend for each in report.values()} == {"plain"}
        assert "jax_enable_x64" in report["truncation"].reason
        with pytest.raises(ValueError, match="jax_enable_x64"):
            ji.select_kernels(model, kernels="pallas")
