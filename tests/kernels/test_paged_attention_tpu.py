"""The TPU kernel in the interpreter, on every JAX that we support, and lowered for a TPU."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import jaxinfer as ji
from kernels_pallas.paged_attention import TokenSplit, merge_parts, mosaic_tpu, paged_attention, select
from tests.kernels.test_paged_attention import PROBLEMS, Problem
from tests.tiny import CONFIGS, random_tokens

SHAPES = [PROBLEMS[name] for name in ("decode-64", "verify", "prefill-128", "large-pages", "float16")]


@pytest.mark.parametrize("shape", [*SHAPES, ((900, 0, 70), (64, 0, 50), 5, 1, 24, 16, jnp.float32)])
def test_matches_dense_attention(shape):
    problem = Problem(*shape)
    problem.check(*problem.run("tpu_interpret"))


def test_copies_are_awaited_before_their_buffers_are_read(monkeypatch):
    """This interpreter makes a copy only when it is awaited. It is too slow for the other tests."""
    attend, strict = mosaic_tpu.attend, pltpu.InterpretParams(detect_races=True)
    monkeypatch.setattr(mosaic_tpu, "attend", lambda *arguments, interpret: attend(*arguments, interpret=strict))
    problem = Problem((500, 0, 70), (3, 0, 2), 2, 1, 24, 16, jnp.float32)
    problem.check(*problem.run("tpu_interpret"))


def test_dcp_ranks_merge_to_the_unsplit_result():
    problem, split = Problem((1, 9, 150), (1, 3, 4), 2, 1, 64), TokenSplit(4, 8)
    outputs, lses = zip(*(problem.run("tpu_interpret", split, rank) for rank in range(4)), strict=True)
    problem.check(*merge_parts(jnp.stack(outputs), jnp.stack(lses)))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_generate_under_dcp_with_drafts():
    model = ji.random_model(CONFIGS["qwen2"], dtype="float32", mesh=ji.make_mesh(dcp=2))
    model = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, model)
    options = {"max_new_tokens": 9, "page_size": 8, "num_speculative_tokens": 2, "kernels": "tpu_interpret"}
    output = ji.generate(model, random_tokens(2, 70), [70, 1], jax.random.key(0), **options)
    assert output.kernels["paged_attention"].backend == "tpu_interpret"
    expected = np.asarray(ji.token_logprobs(model, output.sequences))[np.asarray(output.completion_mask)]
    np.testing.assert_allclose(np.ravel(output.logprobs), expected, atol=1e-4)


@pytest.mark.parametrize(("width", "dtype"), [(1, jnp.bfloat16), (64, jnp.bfloat16), (4, jnp.float32)])
def test_lowers_for_tpu(width, dtype):
    arrays = jnp.zeros((3, width, 16, 256), dtype), jnp.zeros((9, 2, 2, 64, 256), dtype)
    traced = paged_attention.trace(*arrays, jnp.zeros((3, 40), int), jnp.zeros((3, width), int), backend="mosaic_tpu")
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_it_is_opt_in():
    tpu = types.SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
    shapes = {"dtype": jnp.bfloat16, "head_dim": 128, "page_size": 64}
    assert [select(request, tpu, **shapes).backend for request in ("auto", "tpu")] == ["plain", "mosaic_tpu"]
    for message, device, changes in [
        ("needs a TPU", jax.devices("cpu")[0], {}),
        ("multiple of 128", tpu, {"head_dim": 64}),
        ("multiple of 16", tpu, {"page_size": 8}),
        ("bfloat16 or float32", tpu, {"dtype": jnp.float16}),
    ]:
        with pytest.raises(ValueError, match=message):
            select("tpu", device, **shapes | changes)
