"""Products of a few rows on a CPU, against NumPy in float64, and the copies that they must not make."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from kernels_pallas.grouped_matmul import grouped_matmul
from kernels_pallas.numerics import project
from kernels_pallas.quantized import plain
from tests.kernels.backends import relative_error
from tests.kernels.test_quantized import random_weight, reference

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU takes this way")

KINDS = ["float32", "bfloat16", "int8", "fp8"]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def matrices(kind, *shape):
    """A weight, and its values."""
    if kind in ("int8", "fp8"):
        return (weight := random_weight(kind, shape, np.float32)), reference(weight)
    return (weight := normal(*shape, dtype=jnp.dtype(kind))), wide(weight)


def compiled(function, *arguments):
    """As for a user. The other tests turn the optimiser off."""
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    options |= {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    return jax.jit(function).lower(*arguments).compile(options)


def wide(x):
    return np.asarray(x, np.float64)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (1, 67, 8191), (2, 131, 45), (4, 64, 576)])
def test_the_sum_keeps_float32(dtype, rows, outputs, inputs):
    """8,191 terms in a row would be off by 1e-6, so this also shows that the loop has vectors."""
    x, weight = normal(rows, inputs, dtype=dtype), normal(outputs, inputs, dtype=dtype)
    assert relative_error(compiled(project, x, weight)(x, weight), wide(x) @ wide(weight).T) < 5e-7


def test_what_is_not_finite_stays_in_its_row_and_column():
    x, weight = np.ones((2, 100), np.float32), np.ones((3, 100), np.float32)
    x[0, 99], weight[1, 99] = np.nan, np.inf
    np.testing.assert_array_equal(jax.jit(project)(x, weight), [[np.nan] * 3, [100, np.inf, 100]])


def test_derivatives():
    x, weight, cotangent = normal(1, 48), normal(20, 48), normal(1, 20)
    of_x, of_weight = jax.vjp(project, x, weight)[1](cotangent)
    assert relative_error(of_x, wide(cotangent) @ weight) < 1e-6
    assert relative_error(of_weight, wide(cotangent).T @ x) < 1e-6
    assert relative_error(jax.jvp(project, (x, weight), (x, weight))[1], 2 * wide(x) @ weight.T) < 1e-6


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_rows_under_vmap_share_one_product(kind):
    x, (weight, values) = normal(16, 1, 64), matrices(kind, 20, 64)
    mapped = jax.vmap(plain.multiply, (0, None))
    assert relative_error(mapped(x, weight), wide(x) @ values.T) < 1e-6
    assert "dot_general" in jax.jit(mapped).lower(x, weight).as_text()


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_copies_no_matrix(kind):
    def decode(x, weight, steps):
        return lax.fori_loop(0, steps, lambda _, x: plain.multiply(x, weight), x)

    program = compiled(decode, normal(1, 512), matrices(kind, 512, 512)[0], 1)
    assert program.memory_analysis().temp_size_in_bytes < 512 * 512 / 4


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_copies_no_expert(kind):
    (experts, values), sizes = matrices(kind, 4, 512, 512), np.array([1, 0, 0, 1])

    def decode(x, experts, sizes, steps):
        return lax.fori_loop(0, steps, lambda _, x: grouped_matmul(x, experts, sizes), x)

    x = normal(2, 512, dtype=experts.dtype)
    program = compiled(decode, x, experts, sizes, 1)
    assert program.memory_analysis().temp_size_in_bytes < 512 * 512 / 4
    expected = np.einsum("ri,roi->ro", wide(x), values[[0, 3]])
    assert relative_error(program(x, experts, sizes, 1), expected) < (4e-3 if kind == "bfloat16" else 1e-6)
