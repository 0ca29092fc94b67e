"""The kernels that every NVIDIA GPU from the A100 on gets.

Mosaic GPU lowers for the card at hand, and has no setting for another. So these tests tell it which one to assume. A
newer card can run what was lowered for an older one, which is how a Hopper GPU checks the A100's code.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.checkpoint.random_weights import find_config
from jaxinfer.decoding import journals, kernel_selection
from jaxinfer.models.presets import PRESETS
from kernels_pallas.backend import runs_portable_kernels
from kernels_pallas.paged_attention import TokenSplit, merge_parts, paged_attention
from tests.kernels.backends import needs_mosaic, relative_error
from tests.kernels.test_launches import launches
from tests.kernels.test_paged_attention import PROBLEMS, Problem
from tests.kernels.test_whole_model import CONFIG, mamba2_layer, run
from tests.tiny import random_tokens

pytestmark = needs_mosaic

ON_GPU = runs_portable_kernels(jax.devices()[0])
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU from the A100 on")
INTERPRETED = pytest.param("interpret", marks=[pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="there is a GPU")])
RUNS = [INTERPRETED, pytest.param("own", marks=needs_gpu), pytest.param("a100", marks=needs_gpu)]
ATTENTION = {"attention_inputs", "paged_attention_mma", "merge_splits"}


@pytest.fixture
def lower_for(monkeypatch):
    def assume(major, minor):
        monkeypatch.setattr("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (major, minor))
        monkeypatch.setattr("kernels_pallas.hopper.has_bulk_copies", lambda: major >= 9)
        jax.clear_caches()

    yield assume
    jax.clear_caches()


@pytest.fixture(params=RUNS)
def backend(request):
    if request.param == "a100":
        request.getfixturevalue("lower_for")(8, 0)
    return "portable_interpret" if request.param == "interpret" else "portable"


@pytest.mark.parametrize("name", [name for name, shape in PROBLEMS.items() if shape[4] <= 256])
def test_attention_matches_dense_attention(name, backend):
    problem = Problem(*PROBLEMS[name])
    problem.check(*problem.run(backend))


def test_attention_over_long_ragged_sequences_with_no_splits(backend, monkeypatch):
    monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 1)
    problem = Problem((70, 330, 0, 129), (1, 2, 0, 1), 4, 1, 128)
    problem.check(*problem.run(backend))
    paged_attention.clear_cache()


def test_attention_merges_over_dcp_ranks(backend):
    problem, split = Problem((1, 9, 150), (1, 3, 4), 2, 1, 64, has_sinks=True), TokenSplit(2, 8)
    outputs, lses = zip(*(problem.run(backend, split, rank) for rank in range(split.size)), strict=True)
    problem.check(*merge_parts(jnp.stack(outputs), jnp.stack(lses)))


def hybrid(**changes):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    model = ji.random_model(CONFIG | sizes | changes, dtype="bfloat16")
    return jax.tree.map(lambda x: x * 4 if x.ndim > 1 else x, model)


@needs_gpu
@pytest.mark.parametrize("lengths", [[70], [70, 63]], ids=["one row", "two rows"])
def test_a_whole_model_as_an_a100_runs_it(lengths, lower_for):
    lower_for(8, 0)
    arguments = hybrid(), random_tokens(len(lengths), 70), lengths
    logits, used = run(*arguments, "portable")
    assert used == {"portable", "mosaic_gpu", "plain"}
    assert relative_error(logits, run(*arguments, "plain")[0]) < 2e-2


@needs_gpu
def test_the_engine_drafts_and_resumes_as_on_an_a100(lower_for):
    lower_for(8, 0)
    model = hybrid(mtp_num_hidden_layers=1)
    llm = ji.LLM(model, kernels="portable", num_speculative_tokens=3, max_num_seqs=4, max_num_batched_tokens=256)
    completions = llm.generate(random_tokens(2, 130), ji.SamplingParams(temperature=2, seed=0, max_tokens=70, n=2))
    assert [each.num_cached_tokens for each in completions] == [0, 129, 0, 129]
    assert sum(each.num_accepted for each in completions) > 20  # the head shares the sampler's noise
    expected = ji.token_logprobs(model, [each.prompt_token_ids + each.token_ids for each in completions])[:, 130:]
    assert relative_error(np.array([each.logprobs for each in completions]), np.asarray(expected)) < 1e-2


@needs_gpu
def test_mamba2_keeps_its_journals_as_on_an_a100(lower_for):
    lower_for(8, 0)
    model, prompts = mamba2_layer(), random_tokens(journals.MIN_ROWS, 9)
    output = ji.generate(model, prompts, None, jax.random.key(0), max_new_tokens=7, kernels="portable")
    assert output.kernels["mamba2_mixer"].backend == "mosaic_gpu"
    np.testing.assert_allclose(output.logprobs, ji.token_logprobs(model, output.sequences)[:, 9:], atol=1e-4)


def on_card(monkeypatch, capability):
    card = types.SimpleNamespace(platform="gpu", device_kind="Card", compute_capability=capability)
    monkeypatch.setattr(kernel_selection, "model_devices", lambda model: [card])


@pytest.mark.parametrize(
    ("capability", "preset", "changes", "expected"),
    [
        (
            "8.0",
            "Qwen3.5-35B-A3B",
            {"layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 0},
            {"gemv", "mix_experts", "add_norm_logits", "routing", "gated_delta_step", *ATTENTION},
        ),
        ("8.6", "gpt-oss-20b", {}, {"gemv", "add_norm_logits", "routing", *ATTENTION}),
        (
            "8.9",
            "granite-4.0-h-micro",
            {"layer_types": ["mamba", "attention"]},
            {"gemv", "mamba2_fold", "mamba2_finish", *ATTENTION},
        ),
        ("10.0", "GLM-4.7-Flash", {}, {"gemv", "mix_experts", "add_norm_logits", "routing"}),
        ("12.0", "gemma-3-12b", {}, {"gemv", *ATTENTION}),
    ],
)
def test_published_shapes_lower_for_other_cards(capability, preset, changes, expected, lower_for, monkeypatch):
    def generate(model, cache, tokens, lengths):
        return ji.generate(model, tokens, lengths, jax.random.key(0), max_new_tokens=1024)

    on_card(monkeypatch, capability)
    lower_for(*map(int, capability.split(".")))
    monkeypatch.setattr("jaxinfer.cache.specs.storage_dtype", lambda dtype, platform: dtype)
    config = find_config(PRESETS[preset] | changes | {"num_hidden_layers": 2})
    one, many = (set(launches(generate, (rows, 128), (rows,), config=config)[0]) for rows in (1, journals.MIN_ROWS))
    assert one == {"add_norm", *expected} and {"add_norm"} < many <= one


def test_each_op_gets_its_next_candidate_and_says_why(monkeypatch):
    model = ji.random_model(CONFIG, dtype="bfloat16")
    on_card(monkeypatch, "8.0")
    report = ji.select_kernels(model)
    assert report["paged_attention"].backend == "portable" and "only on Hopper" in report["paged_attention"].reason
    assert report["grouped_matmul"].backend == "plain" and "needs a Hopper GPU" in report["grouped_matmul"].reason
    narrow = ji.select_kernels(model, kv_cache_dtype="fp8")
    assert all("FP8" in narrow[op].reason for op in ("paged_attention", "attention_inputs"))
    on_card(monkeypatch, "9.0")
    asked = ji.select_kernels(model, kernels="portable")
    assert [each.backend for each in asked.values()] == [each.backend for each in report.values()]
