"""The products of a single token, against float64."""

import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.projection import AddNorm, SharedExpert, add_norm_linear, linear, linear_by_expert, mix_experts
from tests.kernels.backends import BACKENDS, relative_error
from tests.kernels.test_projection import exact, normal

pytestmark = pytest.mark.parametrize("backend", BACKENDS[1:])

INPUTS = [768, 2560, 5120]  # one, two and four warps side by side; with the norm, each takes several steps


@pytest.mark.parametrize(("inputs", "dtype"), list(zip(INPUTS, [jnp.float16, jnp.bfloat16, jnp.bfloat16], strict=True)))
def test_with_a_bias(inputs, dtype, backend):
    x, weight, bias = normal(1, inputs, dtype=dtype), normal(64, inputs, scale=inputs**-0.5, dtype=dtype), normal(64)
    result = linear(x, weight, bias, upcoming=weight, backend=backend)
    assert relative_error(result, exact(x, weight, False) + bias.astype(float)) < 1e-5


@pytest.mark.parametrize(("inputs", "gated"), list(zip(INPUTS, [True, False, True], strict=True)))
def test_with_the_norm_and_further_columns(inputs, gated, backend):
    stream, update = normal(2, 1, inputs + 64)
    scale, weight = normal(inputs, dtype=np.float32), normal(64 + 64 * gated, inputs, scale=inputs**-0.5)
    stream[:, inputs:] = np.nan
    total, result = add_norm_linear(stream, AddNorm(update, scale, 0.5, 0.3, 1.0), weight, gated=gated, backend=backend)
    expected = (stream.astype(float) + 0.5 * update.astype(float))[:, :inputs].astype(jnp.bfloat16).astype(float)
    np.testing.assert_array_equal(np.asarray(total, float)[:, :inputs], expected)
    normed = expected / np.sqrt((expected**2).mean() + 0.3) * (1 + scale)
    assert relative_error(result, exact(normed, weight, gated)) < 3e-3


def test_a_shared_expert_is_the_last_choice(backend):
    x, weights, shared = normal(1, 1, 256), normal(3, 128, 256, scale=1 / 16), normal(128, 256, scale=1 / 16)
    result = linear_by_expert(x, weights, np.array([[2, 0]], np.int32), shared, gated=True, backend=backend)
    assert relative_error(result[0], [exact(x[0, 0], each, True) for each in (weights[2], weights[0], shared)]) < 3e-3


@pytest.mark.parametrize(("inputs", "has_gate"), [(512, True), (768, False)])
def test_a_tokens_experts_are_mixed(inputs, has_gate, backend):
    x, weights, shared = normal(2, 3, inputs), normal(4, 64, inputs), normal(64, inputs)
    experts, shares = np.array([[3, 0], [1, 3]], np.int32), np.array([[0.7, 0.2], [0.4, 1.5]], np.float32)
    hidden, gate = normal(2, 320), normal(320, scale=0.1)
    last = 1 / (1 + np.exp(-hidden.astype(float) @ gate.astype(float))) if has_gate else [1, 1]
    expected = np.einsum("tc,tci,tcoi->to", shares, x[:, :2].astype(float), weights[experts].astype(float))
    expected += np.einsum("t,ti,oi->to", last, x[:, 2].astype(float), shared.astype(float))
    shared = SharedExpert(shared, (hidden, gate) if has_gate else None)
    result = mix_experts(x, weights, experts, shares, shared, upcoming=weights, backend=backend)
    assert relative_error(result, expected) < 3e-3
