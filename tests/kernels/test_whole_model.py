"""A whole model gives the same logits through the kernels as through plain JAX. Needs no transformers."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.cache.options import StepOptions
from jaxinfer.models.families import read_config
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.moe import MoE
from jaxinfer.models.layers.norm import Residual
from jaxinfer.models.presets import PRESETS
from jaxinfer.parallel.rules import MeshShape
from kernels_pallas.quantized.weight import is_quantized
from tests.engine.audit import SIZES, greedy, programs_run
from tests.engine.test_mixed import stagger
from tests.kernels.backends import BACKENDS, relative_error, skip_if_slow
from tests.speculation.scripted import scripted
from tests.tiny import CONFIGS, random_tokens

CONFIG = CONFIGS["qwen3_5_moe"] | {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 4}
CONFIG |= {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 3}  # all are chosen, so rounding picks none
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64, "q_lora_rank": 128}
LATENT |= {"num_key_value_heads": 2, "n_routed_experts": 3, "num_experts_per_tok": 3}


def run(model, tokens, lengths, kernels, **options):
    cache = ji.init_cache(model, num_seqs=len(tokens), max_model_len=tokens.shape[1] + 2, **options)
    cache, output = ji.prefill(model, cache, tokens, lengths, kernels=kernels)
    logits = [output.logits]
    for column in range(2):
        cache, output = ji.decode_step(model, cache, tokens[:, column], kernels=kernels)
        logits.append(output.logits)
    return np.stack(logits, axis=1), {choice.backend for choice in output.kernels.values()}


def in_float32(weight):
    """Widening it in bfloat16 would round each entry as the plain path does, and the kernels do not."""
    return dataclasses.replace(weight, dtype=np.dtype("float32")) if is_quantized(weight) else weight.astype("float32")


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_tiny_model_prefills_in_fp8(backend, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    model = ji.random_model(CONFIGS["llama"] | sizes, dtype="bfloat16")
    model, fused = ji.quantize(jax.tree.map(lambda x: x * 3 if x.ndim > 1 else x, model), "fp8"), []
    mlp = fusion.quantized.fp8_mlp
    monkeypatch.setattr(fusion.quantized, "fp8_mlp", lambda *a, **k: fused.append(1) or mlp(*a, **k))
    kernels = dict.fromkeys(ji.select_kernels(model), "plain") | {
        "fp8_products": backend.replace("mosaic_gpu", "pallas")
    }
    (got, _), (plain, _) = (run(model, random_tokens(2, 40), [40, 33], each) for each in (kernels, "plain"))
    assert fused and 0.01 < relative_error(got[:, 0], plain[:, 0]) < 0.1  # each rounding to FP8 is off by 0.026


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_tiny_hybrid(backend):
    model = ji.random_model(CONFIG, dtype="bfloat16")
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)  # so that the mixers outweigh the embedding
    tokens, lengths = random_tokens(2, 70), [70, 63]
    logits, used = run(model, tokens, lengths, "interpret" if backend == "interpret" else "auto")
    assert used == {backend}
    assert relative_error(logits, run(model, tokens, lengths, "plain")[0]) < 2e-2


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("family", ["qwen3", "qwen2"])
def test_tiny_dense_model(family, backend):
    """Its MLP takes the norm into its kernel. The second has biases, and no norms of its heads."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128, "num_hidden_layers": 2}
    model = ji.random_model(
        CONFIGS[family] | sizes | {"num_attention_heads": 2, "num_key_value_heads": 1}, dtype="bfloat16"
    )
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)
    tokens, lengths = random_tokens(2, 9), [9, 4]
    logits, used = run(model, tokens, lengths, "interpret" if backend == "interpret" else "auto")
    assert used == {backend}
    assert relative_error(logits, run(model, tokens, lengths, "plain")[0]) < 2e-2


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    "family", ["gpt_oss", "glm4_moe_lite", "smollm3", "gemma3", "olmo3", "gemma4", "gemma4-moe", "gpt2"]
)
def test_a_family_keeps_the_kernels_that_suit_its_layers(family, backend):
    """All experts are chosen, so rounding picks none."""
    if (
        backend == "interpret"
        and family not in ("gpt_oss", "glm4_moe_lite")
        and not os.environ.get("JAXINFER_LARGE_TESTS")
    ):
        pytest.skip("the interpreter is slow; set JAXINFER_LARGE_TESTS=1 to run it")
    sizes = dict.fromkeys(["hidden_size", "n_embd", "intermediate_size", "n_inner", "moe_intermediate_size"], 128)
    sizes |= {"head_dim": 128, "global_head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "n_head": 1}
    sizes |= {"num_local_experts": 3, "num_experts": 3, "sliding_window": 5, "query_pre_attn_scalar": 128}
    sizes |= {"gpt_oss": {"head_dim": 64}, "glm4_moe_lite": LATENT}.get(family, {})
    model = ji.random_model({key: sizes.get(key, value) for key, value in CONFIGS[family].items()}, dtype="bfloat16")
    is_small = family.startswith("gemma4")  # its scores are not scaled, so its heads' norms must keep them small
    model = jax.tree.map_with_path(
        lambda path, x: x * 6 if x.ndim > 1 else x / 16 if is_small and "query_norm" in str(path) else x, model
    )
    arguments, kernels = (model, random_tokens(2, 9), [9, 4]), "interpret" if backend == "interpret" else "auto"
    report = ji.select_kernels(model, kernels=kernels)
    assert {op for op, choice in report.items() if choice.backend != backend} == (
        {"add_norm"} if family == "gpt2" else set()
    )
    assert relative_error(run(*arguments, kernels)[0], run(*arguments, "plain")[0]) < 2e-2


def mamba2_layer():
    sizes = {"hybrid_override_pattern": "M", "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2}
    model = ji.random_model(CONFIGS["nemotron_h"] | sizes | {"ssm_state_size": 128}, dtype="float32")
    return jax.tree.map(lambda x: x * 6 if x.ndim == 2 else x, model)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_mamba2_decodes_through_its_kernel_in_a_mixed_step(backend, monkeypatch):
    skip_if_slow(backend)
    monkeypatch.setattr("jaxinfer.engine.config.EngineConfig.mixes", True)
    model, kernels = mamba2_layer(), {"mamba2_mixer": "interpret" if backend == "interpret" else "pallas"}
    llm, programs = ji.LLM(model, kernels=kernels, **SIZES | {"max_num_seqs": 2}), programs_run(monkeypatch)
    llm.warm_up([2])
    for each in stagger(llm, *(random_tokens(size, seed=size).tolist() for size in (3, 7)), greedy(20)):
        tokens = each.prompt_token_ids + each.token_ids
        np.testing.assert_allclose(each.logprobs, ji.token_logprobs(model, [tokens])[0, -20:], atol=1e-4)
    assert "mixed" in [program.kind for program in programs] and llm.kernels["mamba2_mixer"].backend == backend


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_mamba2_decodes_verifies_and_commits_through_its_kernel(backend):
    skip_if_slow(backend)
    model, prompts = mamba2_layer(), random_tokens(2, 9)
    key, lengths = jax.random.key(0), [9, 4]
    expected = ji.generate(model, prompts, lengths, key, max_new_tokens=7, kernels="plain")
    texts = [
        [*row[:length], *new, *row[length:]]
        for row, length, new in zip(prompts.tolist(), lengths, expected.tokens.tolist(), strict=True)
    ]
    kernels = {"mamba2_mixer": "interpret" if backend == "interpret" else "pallas"}
    for drafts in ({}, {"num_speculative_tokens": 2, "drafter": scripted(texts, [2, 0, 1])}):
        output = ji.generate(model, prompts, lengths, key, max_new_tokens=7, kernels=kernels, **drafts)
        assert output.kernels["mamba2_mixer"].backend == backend and output.tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(output.logprobs, expected.logprobs, atol=1e-4)
    assert 0 < output.num_accepted.sum() < output.num_drafted.sum()


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("family", "positions"),
    [("gpt_oss", [5, -1, 0]), ("nemotron_h", [5, -1, 0]), ("glm4_moe_lite", [5]), ("qwen3_5_moe", [5])],
)
def test_a_few_tokens_are_routed_and_meet_their_experts_unsorted(family, positions, backend):
    """One layer's experts alone, on a stream whose norm rounds alike in both paths. -1 marks padding."""
    if family != "glm4_moe_lite":
        skip_if_slow(backend)
    sizes = dict.fromkeys(["intermediate_size", "moe_intermediate_size", "moe_latent_size"], 64)
    sizes |= dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 64)
    sizes |= dict.fromkeys(["num_local_experts", "n_routed_experts", "num_experts"], 18)
    sizes |= {"hidden_size": 192, "n_group": 1, "topk_group": 1}
    model = ji.random_model({key: sizes.get(key, value) for key, value in CONFIGS[family].items()}, dtype="bfloat16")
    layer = next(layer for layer in model.layers if isinstance(layer.feed_forward, MoE))
    moe, positions = jax.tree.map(lambda x: x * 6, layer.feed_forward), np.array(positions)[:, None]
    stream, update = np.random.default_rng(0).integers(-4, 5, (2, len(positions), 1, 192)).astype(model.dtype)
    request = "interpret" if backend == "interpret" else "pallas"
    report = ji.select_kernels(model, kernels=dict.fromkeys(["routing", "projection", "add_norm"], request))
    fast, plain = (
        jax.jit(lambda x, each=each: moe(x, layer.feed_forward_norm, StepContext(model.dtype, each, positions)))
        for each in (report, None)
    )
    x, real = Residual(stream, 0.5, update), positions[:, 0] >= 0
    (total, got, load), (expected_total, expected, expected_load) = fast(x), plain(x)
    assert relative_error(got[real], expected[real]) < 1e-2 and (total.stream == expected_total.stream).all()
    assert load.tolist() == expected_load.tolist() and load.sum() == 3 * real.sum()


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_one_token_of_latent_attention_takes_its_queries_and_values_through_the_projection(backend):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    sizes |= {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model = ji.random_model(CONFIGS["glm4_moe_lite"] | sizes, dtype="bfloat16")
    mixer, rng = jax.tree.map(lambda x: x * 6, model.layers[0].mixer), np.random.default_rng(0)
    request = "interpret" if backend == "interpret" else "pallas"
    report = ji.select_kernels(model, kernels=dict.fromkeys(["projection", "add_norm"], request))
    for method, shape in ((mixer.project_queries, (1, 1, 256)), (mixer._values, (1, 1, 2, 64))):
        x, ctx = rng.standard_normal(shape).astype(model.dtype), StepContext(model.dtype, report, np.array([[5]]))
        assert relative_error(method(x, ctx), method(x, ctx.replace(kernels=None))) < 1e-2


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("quantization", "rows"), [("int4", 1), ("fp8", 2)])
def test_tiny_quantized_model_with_an_fp8_cache(quantization, rows, backend):
    """One row skips the sorting of experts. All are chosen, so rounding picks none."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "mlp_only_layers": [], "num_experts": 3}
    model = jax.tree.map(
        lambda x: x * 6 if x.ndim > 1 else x, ji.random_model(CONFIGS["qwen3_moe"] | sizes, dtype="bfloat16")
    )
    arguments = ji.quantize(model, quantization), random_tokens(rows, 9), [9, 4][:rows]
    kernels = dict.fromkeys(ji.select_kernels(arguments[0]), "interpret" if backend == "interpret" else "pallas")
    kernels |= {"fp8_products": "plain"} if quantization == "fp8" else {}
    logits, used = run(*arguments, kernels, kv_cache_dtype="fp8")
    assert used - {"plain"} == {backend}
    assert 0 < relative_error(logits, run(*arguments, "plain", kv_cache_dtype="fp8")[0]) < 2e-2


@pytest.mark.parametrize("backend", BACKENDS[2:])
def test_published_shape_is_as_near_float32_as_the_plain_path(backend):
    """Both paths are measured against the same weights in float32.

    One period of four layers: random layers amplify rounding, and more of them would drown a kernel's fault in it.
    """
    model = ji.random_model(PRESETS["Qwen3.5-0.8B"] | {"num_hidden_layers": 4}, dtype="bfloat16")
    tokens, lengths = random_tokens(4, 1500), [1500, 1, 64, 777]
    exact, _ = run(jax.tree.map(lambda x: x.astype("float32"), model), tokens, lengths, "plain")
    plain, _ = run(model, tokens, lengths, "plain")
    logits, used = run(model, tokens, lengths, "auto")
    errors = [relative_error(*pair) for pair in ((logits, exact), (plain, exact), (logits, plain))]
    print("kernels to float32 {:.1e}, plain to float32 {:.1e}, kernels to plain {:.1e}".format(*errors))
    assert used == {backend} and errors[0] < 1.2 * errors[1] < 0.1


@pytest.mark.parametrize("backend", BACKENDS[2:])
@pytest.mark.parametrize(("quantization", "rows"), [("int4", 1), ("fp8", 3)])
def test_a_quantized_published_shape_is_as_near_float32_as_the_plain_path(quantization, rows, backend):
    model = ji.random_model(PRESETS["Qwen3.5-0.8B"] | {"num_hidden_layers": 4, "vocab_size": 4096}, dtype="bfloat16")
    model, prompts = ji.quantize(model, quantization), (random_tokens(rows, 12), [12, 1, 7][:rows])
    exact, _ = run(jax.tree.map(in_float32, model, is_leaf=is_quantized), *prompts, "plain")
    kernels = dict.fromkeys(ji.select_kernels(model), "auto") | {"fp8_products": "plain"} if rows > 1 else "auto"
    (plain, _), (logits, used) = (run(model, *prompts, each) for each in ("plain", kernels))
    assert used - {"plain"} == {backend}
    assert relative_error(logits, exact) < 1.2 * relative_error(plain, exact) < 0.1


@pytest.mark.parametrize("backend", BACKENDS[2:])
def test_generate_runs_the_kernels_under_a_mesh(backend):
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, ji.random_model(CONFIG, mesh=ji.make_mesh()))
    sampling = ji.SamplingParams(top_k=20, top_p=0.9, repetition_penalty=1.1, seed=0, max_tokens=70)
    output = ji.generate(model, random_tokens(2, 70), [70, 3], jax.random.key(0), sampling=sampling)
    assert {choice.backend for choice in output.kernels.values()} == {backend}
    expected = np.asarray(ji.token_logprobs(model, output.sequences))[np.asarray(output.completion_mask)]
    assert relative_error(np.ravel(output.logprobs), expected) < 1e-2


@pytest.mark.parametrize("backend", BACKENDS[2:])
@pytest.mark.parametrize("budget", [24, 256])
def test_the_engine_drafts_and_resumes_through_the_kernels(backend, budget):
    """bfloat16 may round a near-tie either way, so the tokens are scored by the cacheless plain path."""
    model = ji.random_model(CONFIG | {"mtp_num_hidden_layers": 1})
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)
    llm = ji.LLM(model, num_speculative_tokens=3, max_num_seqs=4, max_num_batched_tokens=budget)
    assert {choice.backend for choice in llm.kernels.values()} == {backend}
    completions = llm.generate(random_tokens(2, 130), ji.SamplingParams(temperature=2, seed=0, max_tokens=70, n=2))
    assert [each.num_cached_tokens for each in completions] == [0, 129, 0, 129]
    assert sum(each.num_accepted for each in completions) > 20  # the head shares the sampler's noise
    expected = ji.token_logprobs(model, [each.prompt_token_ids + each.token_ids for each in completions])[:, 130:]
    assert relative_error(np.array([each.logprobs for each in completions]), np.asarray(expected)) < 1e-2


@pytest.mark.parametrize("backend", BACKENDS[2:])
@pytest.mark.parametrize(("drafts", "quantization"), [(0, None), (3, None), (0, "fp8")])
def test_mixed_steps_run_through_the_kernels(backend, drafts, quantization, monkeypatch):
    model = ji.random_model(CONFIG | {"mtp_num_hidden_layers": 1})
    model = ji.quantize(jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model), quantization or "none")
    llm = ji.LLM(model, num_speculative_tokens=drafts, max_num_seqs=2, max_num_batched_tokens=64, max_model_len=512)
    llm.warm_up([2])
    programs, params = programs_run(monkeypatch), ji.SamplingParams(temperature=2, seed=0, max_tokens=70)
    short, long = llm.stream(random_tokens(9), params), random_tokens(400, seed=1)
    pieces = [next(short), *llm.generate(long, params), *short]
    assert sum(program.kind == "mixed" for program in programs) == 7
    for prompt, own in ((random_tokens(9), [pieces[0], *pieces[2:]]), (long, pieces[1:2])):
        expected = ji.token_logprobs(model, [[*prompt, *(token for each in own for token in each.token_ids)]])
        logprobs = np.concatenate([each.logprobs for each in own])
        assert relative_error(logprobs, np.asarray(expected)[0, len(prompt) :]) < 1e-2


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="a CPU does not mix steps")
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_a_mixed_step_copies_no_pool(kernels):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "max_model_len": 512}
    llm = ji.LLM(ji.random_model(CONFIG), kernels=kernels, num_pages=4096, num_snapshots=512, **sizes)
    core = llm._engine.core
    (program,) = (each for each in core.runner.choice.for_warm_up(None) if each.kind == "mixed")
    temporaries = core.runner.compile(program).get().memory_analysis().temp_size_in_bytes
    largest = [
        max(pool.nbytes for pool in jax.tree.leaves(group)) for group in core.executor.arrays.cache.groups.values()
    ]
    assert temporaries < min(largest)


def test_a_head_size_with_no_prefill_kernel_is_reported():
    report = ji.select_kernels(ji.random_model(CONFIG | {"linear_key_head_dim": 64}, dtype="bfloat16"))
    assert report["gated_delta_chunks"].backend == "plain" and "not 64 and 128" in report["gated_delta_chunks"].reason


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_few_tokens_skip_the_sorting_of_experts(backend):
    """Routing follows one input that both paths hold exactly, so rounding cannot choose other experts."""
    model = ji.random_model(CONFIG | {"num_experts": 18}, dtype="bfloat16")
    layer = jax.tree.map(lambda x: x * 6, model.layers[0].feed_forward)
    x = jax.nn.one_hot(np.array([[3], [70], [9]]), 128, dtype="bfloat16") * 8
    x, real = x.at[1].set(np.nan), np.array([[True], [False], [True]])
    report = ji.select_kernels(model, kernels={"projection": "interpret" if backend == "interpret" else "pallas"})
    fast, plain = (
        jax.jit(lambda x, k=k: layer.mix(x, StepContext(x.dtype, k).at(np.where(real, 0, -1)))) for k in (report, None)
    )
    assert "sort" not in fast.trace(x).jaxpr.pretty_print().replace("_sorted", "")
    (mixed, load), (expected, expected_load) = fast(x), plain(x)
    assert relative_error(mixed[::2], expected[::2]) < 1e-2 and load.tolist() == expected_load.tolist()


@pytest.mark.parametrize(
    ("family", "op", "follower"),
    [
        ("qwen3_5", "gated_delta_step", "gated_delta_mixer"),
        ("qwen3_5", "paged_attention", "attention_inputs"),
        ("mistral", "sliding_attention", "attention_inputs"),
        ("deepseek_v3", "latent_attention", "attention_inputs"),
        ("granite_hybrid", "mamba2_scan", "mamba2_mixer"),
    ],
)
def test_a_plain_op_is_not_overruled_by_the_kernel_around_it(family, op, follower):
    report = ji.select_kernels(ji.random_model(CONFIGS[family], dtype="bfloat16"), kernels={op: "plain"})
    assert report[follower].reason == "asked for"


@pytest.mark.parametrize(("mesh", "suits"), [({"tp": 2}, True), ({"dcp": 2}, False), ({"tp": 4}, False)], ids=str)
def test_attentions_inputs_need_a_device_with_its_own_heads(mesh, suits):
    """With tp=4 a device projects both KV heads, and uses one."""
    config = read_config(CONFIG | {"num_attention_heads": 12, "num_key_value_heads": 2})
    options = StepOptions(128, jnp.dtype("bfloat16"), "gpu", MeshShape(**mesh))
    choice = config.mixers[1].kernel_selectors(options)["attention_inputs"]("auto", jax.devices()[0])
    assert ("dcp=1" not in choice.reason) == suits
