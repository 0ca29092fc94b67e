"""One suite serves every back end: each runs where it can, and is skipped with the reason elsewhere."""

import os

import jax
import numpy as np
import pytest

from kernels_pallas.backend import choose


def _backend(name, request):
    try:
        choose("the op", request, jax.devices()[0], None)
    except ValueError as error:
        return pytest.param(name, marks=pytest.mark.skip(reason=str(error)))
    if name == "interpret" and jax.default_backend() != "cpu":
        return pytest.param(name, marks=pytest.mark.skip(reason="the interpreter is for machines without a GPU"))
    return pytest.param(name, marks=[pytest.mark.slow] * (name == "interpret"))


BACKENDS = ["plain", _backend("interpret", "interpret"), _backend("mosaic_gpu", "pallas")]
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Mosaic GPU kernels need JAX 0.11.2")


def skip_if_slow(backend):
    if backend == "interpret" and not os.environ.get("JAXINFER_LARGE_TESTS"):
        pytest.skip("the interpreter is slow; set JAXINFER_LARGE_TESTS=1 to run it")


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
