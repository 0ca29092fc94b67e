"""The gated projection of many tokens, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from kernels_pallas.projection import api, linear
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error


def problem(tokens, units, inputs, dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, inputs), np.float32) for rows in (tokens, 2 * units))
    return x.astype(dtype), (weight * 2 / inputs**0.5).astype(dtype)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("tokens", "units", "inputs", "dtype"),
    [(300, 256, 192, "bfloat16"), (65, 128, 64, "float16"), (4352 - 7, 1536, 4096, "bfloat16")],
)
def test_every_tile_is_right_and_a_last_one_may_be_short(tokens, units, inputs, dtype, backend, monkeypatch):
    from kernels_pallas.projection import mosaic_gpu_gated

    if backend == "interpret" and tokens > 1000:
        pytest.skip("too large for the interpreter")
    x, weight = problem(tokens, units, inputs, jnp.dtype(dtype))
    monkeypatch.setattr(api, "MIN_GATED_SUMS", 0)
    monkeypatch.setattr(mosaic_gpu_gated, "BAND_BYTES", x.nbytes // 2)  # two bands, of which the second is lower
    got = np.asarray(linear(x, weight, dtype=x.dtype, gated=True, backend=backend), np.float64)
    gate, up = np.split(x.astype(np.float64) @ weight.astype(np.float64).T, 2, axis=1)
    expected = gate * expit(gate) * up
    assert relative_error(got, expected) < 2e-3  # one rounding. Rounding the halves too would give 3e-3
    assert np.allclose(got, expected, rtol=1e-2, atol=1e-3)


@needs_mosaic
@pytest.mark.parametrize(("tokens", "units", "takes"), [(4099, 12288, True), (256, 12288, False), (4096, 12352, False)])
def test_it_lowers_for_cuda_where_the_shapes_suit(tokens, units, takes):
    x, weight = (jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16) for rows in (tokens, 2 * units))
    traced = linear.trace(x, weight, dtype=jnp.bfloat16, gated=True, backend="mosaic_gpu")
    assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == takes
