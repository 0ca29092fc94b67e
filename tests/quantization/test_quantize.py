"""`ji.quantize` and `quantization=`, alone and with every other feature."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import jaxinfer as ji
from jaxinfer.checkpoint import weight_files
from kernels_pallas.quantized.weight import widen
from tests import tiny
from tests.checkpoint_files import assert_same_model, halved
from tests.quantization import writers

KINDS = ["fp8", "int8", "int4"]
TOKENS = tiny.random_tokens(2, 12)
GREEDY = ji.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.fixture(scope="module")
def hybrid_moe(wide):
    return wide("qwen3_5_moe", mtp=True)


@pytest.mark.slow_except("int4")
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_quantize_gives_the_same_model(hybrid_moe, kind):
    model, mesh = ji.load(hybrid_moe), ji.make_mesh(ep=2, tp=2)
    quantized = ji.quantize(model, kind)
    assert_same_model(ji.load(hybrid_moe, quantization=kind), quantized)
    on_mesh = ji.load(hybrid_moe, quantization=kind, mesh=mesh)
    assert_same_model(ji.reshard(quantized, mesh), on_mesh)
    assert_same_model(ji.quantize(ji.reshard(model, mesh), kind), on_mesh)
    assert_same_model(ji.reshard(on_mesh, None), quantized)
    assert_same_model(ji.reshard(ji.quantize(on_mesh, "none"), None), ji.quantize(quantized, "none"))
    assert_same_model(ji.random_model(hybrid_moe, quantization=kind), ji.quantize(ji.random_model(hybrid_moe), kind))
    assert ji.quantize(quantized, kind) is quantized and f"{kind} with float32" in repr(quantized)
    assert quantized.embedding is model.embedding and quantized.num_parameters == model.num_parameters


@pytest.mark.parametrize(("kind", "share", "error"), [("fp8", 0.53, 0.03), ("int8", 0.53, 0.008), ("int4", 0.3, 0.085)])
def test_size_and_error(wide, kind, share, error):
    model = ji.load(wide("llama"), dtype="bfloat16")
    quantized = ji.quantize(model, kind)
    assert size(quantized.layers) <= share * size(model.layers)
    assert ji.plan_placement(wide("llama"), quantization=kind).weight_bytes == size(quantized)
    old, new = (
        np.asarray(each.layers[1].feed_forward.down.weight, float) for each in (model, ji.quantize(quantized, "none"))
    )
    assert 0 < np.linalg.norm(new - old) / np.linalg.norm(old) < error


@pytest.mark.filterwarnings("ignore:compressed-tensors has no form", "ignore:You passed `quantization_config`")
@pytest.mark.slow_except("llama-int8", "qwen3_5_moe-int4")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "qwen3_5_moe", "qwen3_next", "granite_hybrid_moe"])
def test_transformers_reads_what_save_writes(wide, tmp_path, monkeypatch, family, kind):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 100_000)
    ji.save(model := ji.load(wide(family), quantization=kind), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["quant_method"] == "compressed-tensors" and ("lm_head" in config["ignore"]) == (kind != "int8")
    for options in ({}, {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}):
        tiny.assert_close(ji.forward(model, TOKENS), tiny.Reference(tmp_path, **options).logits(TOKENS))
    if "granite" not in family:  # whose stacks of experts are widened
        assert_same_model(*(jax.tree.leaves(each) for each in (ji.load(tmp_path), model)))


def test_int8_gives_a_tied_model_a_copy_of_its_embedding_as_the_head(wide):
    model = ji.load(path := wide("llama"))
    quantized = ji.quantize(model, "int8")
    assert quantized.embedding is model.embedding and quantized.num_parameters == model.num_parameters
    assert np.abs(widen(quantized.head) - model.embedding).max() < np.abs(model.embedding).max() / 200
    assert ji.quantize(model, "int4").head is None
    tiny.assert_close(ji.forward(ji.quantize(quantized, "none"), TOKENS), ji.forward(quantized, TOKENS))
    assert_same_model(ji.load(path, quantization="int8"), quantized)
    assert_same_model(ji.random_model(path, quantization="int8"), ji.quantize(ji.random_model(path), "int8"))


def test_swapping_an_adapter_copies_no_quantized_weight(wide):
    model = ji.load(wide("llama"), quantization="int4")
    llm = ji.LLM(model, max_model_len=32)
    llm.update_weights(ji.with_adapter(model, ji.init_lora(model)))
    pairs = zip(jax.tree.leaves(llm.model._bare), jax.tree.leaves(model), strict=True)
    assert all(new.unsafe_buffer_pointer() == old.unsafe_buffer_pointer() for new, old in pairs)


def test_a_tied_model_updates_its_saved_int8_self(wide, tmp_path):
    ji.save(ji.load(wide("llama"), quantization="int8"), tmp_path)
    new = halved(ji.load(wide("llama")))
    expected = jax.tree.leaves(ji.quantize(new, "int8"))
    with ji.LLM(tmp_path, max_model_len=32) as untied, ji.LLM(ji.quantize(new, "int8"), max_model_len=32) as tied:
        tied.update_weights(saved := untied.model)
        assert_same_model(jax.tree.leaves(tied.model), jax.tree.leaves(saved))
        untied.update_weights(new)
        assert_same_model(jax.tree.leaves(untied.model), expected)
    with ji.LLM(new, max_model_len=32) as llm, pytest.raises(ValueError, match="tied_head"):
        llm.update_weights(saved)  # whose head would be lost


@pytest.mark.slow_except("fp8")
@pytest.mark.parametrize("kind", KINDS)
def test_decoding_keeps_no_wide_matrices(kind):
    """XLA likes to move the widening out of the loop."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 3}
    model = ji.random_model(tiny.CONFIGS["llama"] | sizes, dtype="float32", quantization=kind)
    generate = jax.jit(lambda model: ji.generate(model, [[1]], [1], jax.random.key(0), max_new_tokens=4).tokens)
    assert generate.lower(model).compile().memory_analysis().temp_size_in_bytes < model.num_parameters


def test_what_the_format_cannot_hold_is_saved_wide_with_a_warning(wide, tmp_path):
    stored, exact = writers.gptq(wide("llama"), tmp_path, desc_act=True)
    with pytest.warns(UserWarning, match="no form for these tensors.*float32: model.layers.0.mlp.down_proj.weight"):
        ji.save(ji.load(stored), stored)
    assert_same_model(ji.load(stored), ji.load(exact))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int4", "act-order"])
def test_one_devices_tokens_with_drafts_a_prefix_hit_an_fp8_cache_and_every_mesh_axis(hybrid_moe, tmp_path, scheme):
    path = hybrid_moe if scheme == "int4" else writers.gptq(hybrid_moe, tmp_path, desc_act=True)[0]
    cache = {"kv_cache_dtype": "fp8" if scheme == "int4" else "auto", "page_size": 4}
    model, prompts = ji.load(path, quantization="int4"), tiny.random_tokens(2, 21)
    expected = ji.generate(model, prompts, [21, 21], jax.random.key(0), max_new_tokens=8, **cache).tokens.tolist()
    mesh = ji.make_mesh(ep=2, tp=2, dcp=2)
    with ji.LLM(path, quantization="int4", mesh=mesh, num_speculative_tokens=2, max_model_len=40, **cache) as llm:
        first, again = (llm.generate(prompts, GREEDY) for _ in range(2))
        assert llm.model.config.mtp.schemes
    assert [each.token_ids for each in first] == [each.token_ids for each in again] == expected
    assert [each.num_cached_tokens for each in again] == [20, 20]


@pytest.mark.slow_except("qwen3_moe-int4")
@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3_moe", "int4"), ("qwen3_5_moe", "fp8"), ("granite_hybrid", "int8"), ("llama", "int8")]
)
def test_gradients_flow_through_frozen_weights(wide, family, kind):
    def gradient(model):
        return jax.grad(lambda table: ji.token_logprobs(model.replace(embedding=table), TOKENS).sum())(model.embedding)

    model = ji.load(wide(family), quantization=kind)
    tiny.assert_close(np.ravel(gradient(model)), np.ravel(gradient(ji.quantize(model, "none"))))


@pytest.mark.slow_except("int8")
@pytest.mark.parametrize("stored", ["int8", "awq"])
def test_update_weights_quantizes_as_the_llm_is(wide, tmp_path, stored, compilations):
    path, options = (
        (wide("llama"), {"quantization": "int8"}) if stored == "int8" else (writers.awq(wide("llama"), tmp_path)[0], {})
    )
    new = halved(ji.load(wide("llama")))
    with ji.LLM(path, max_model_len=32, **options) as llm:
        schemes, before = llm.model.config.schemes, llm.generate(TOKENS[0], GREEDY)[0].logprobs
        compiled = llm.stats().num_compilations
        llm.update_weights(new)
        after = llm.generate(TOKENS[0], GREEDY)[0]
        assert llm.stats().num_compilations == compiled and llm.model.config.schemes == schemes
        widened = ji.quantize(llm.model, "none")
    if stored == "int8":
        assert_same_model(llm.model, ji.quantize(new, "int8"))
    for got, expected in zip(jax.tree.leaves(widened.layers), jax.tree.leaves(new.layers), strict=True):
        assert np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)
    expected = ji.token_logprobs(llm.model, [[*TOKENS[0], *after.token_ids]])[0, 12:]
    assert after.logprobs == pytest.approx(expected.tolist(), abs=1e-4) and after.logprobs != before


@pytest.mark.slow
def test_a_head_is_trained_and_saved_wide(hybrid_moe, tmp_path):
    model = ji.load(hybrid_moe, quantization="int8")
    ji.training.save_head(model, tmp_path)
    assert_same_model(ji.training.load_head(model, tmp_path).mtp, ji.quantize(model, "none").mtp)
    trained = ji.training.train_head(model, texts=TOKENS.tolist(), epochs=1)
    assert trained.config.schemes == model.config.schemes and not trained.config.mtp.schemes


def test_an_fp8_cache_takes_a_byte_for_each_entry_and_stays_near(wide):
    def last_logits(**options):
        cache, _ = ji.prefill(model, ji.init_cache(model, num_seqs=2, max_model_len=16, **options), TOKENS[:, :-1])
        return size(cache.groups["full_attention"].pools), ji.decode_step(model, cache, TOKENS[:, -1])[1].logits

    model = ji.load(wide("llama"))
    (wide_bytes, exact), (fp8_bytes, logits) = last_logits(), last_logits(kv_cache_dtype="fp8")
    assert wide_bytes == 4 * fp8_bytes and 1e-3 < np.abs(logits - exact).max() / np.abs(exact).max() < 0.1
    pages = [ji.plan_placement(wide("llama"), num_pages=9, kv_cache_dtype=each).page_bytes for each in ("auto", "fp8")]
    assert pages[0] == 2 * pages[1]


def test_bad_options_and_casts_are_refused(wide):
    model = ji.load(path := wide("llama"), quantization="int8")
    for call in (ji.load, ji.LLM, ji.random_model, ji.plan_placement):
        with pytest.raises(ValueError, match="quantization='awq' is not one of fp8, int8, int4, none"):
            call(path, quantization="awq")
    with pytest.raises(ValueError, match="quantization=None"):
        ji.quantize(model, None)
    with pytest.raises(ValueError, match="kv_cache_dtype='int8' must be"):
        ji.LLM("no such model", kv_cache_dtype="int8")
    with pytest.raises(ValueError, match="groups of 32 inputs, which do not divide a device's 16"):
        ji.load(path, quantization="int4", mesh=ji.make_mesh(tp=8))
    for cast in (lambda x: x.astype(jnp.bfloat16), lambda x: x / 2):
        with pytest.raises(ValueError, match="quantised model was cast"):
            ji.forward(jax.tree.map(cast, model), TOKENS)
    with pytest.raises(ValueError, match="no longer describes it"):
        ji.quantize(dataclasses.replace(model, layers=ji.quantize(model, "none").layers), "fp8")


PEAK = """
import sys, jax, jaxinfer as ji
def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024
ji.load(sys.argv[1], quantization="int4", dtype="bfloat16")  # the same shapes in one layer, so that they are compiled
open("/proc/self/clear_refs", "w").write("5")
before, model = peak(), ji.load(sys.argv[2], quantization="int4", dtype="bfloat16")
print(peak() - before, sum(leaf.nbytes for leaf in jax.tree.leaves(model)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_loading_never_holds_the_wide_model(tmp_path):
    config = tiny.CONFIGS["llama"] | {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 16384}
    for layers in (1, 16):
        ji.save(ji.random_model(config | {"num_hidden_layers": layers}, dtype="bfloat16"), tmp_path / str(layers))
    ji.save(ji.load(tmp_path / "16", quantization="int4", dtype="bfloat16"), tmp_path / "stored")
    # Left to itself, glibc keeps some of the large blocks that were freed, and more in one run than in the next.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    for name in ("16", "stored"):
        command = [sys.executable, "-c", PEAK, tmp_path / "1", tmp_path / name]
        peak, model = map(int, subprocess.check_output(command, env=variables).split())
        assert peak <= model + 2 * 16384 * 1024 * 2
