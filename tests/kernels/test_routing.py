import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from kernels_pallas.routing import route, select
from tests.kernels.backends import BACKENDS, needs_mosaic


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("experts", "top_k", "sigmoid", "renormalise"),
    [(32, 4, False, True), (256, 8, False, False), (64, 4, True, True), (40, 20, True, False), (3, 3, False, False)],
)
def test_it_takes_the_best_experts_and_of_equals_the_first(experts, top_k, sigmoid, renormalise, backend):
    rng = np.random.default_rng(0)
    logits, correction = 3 * rng.standard_normal((6, experts), np.float32), rng.random(experts, np.float32)
    logits[1], logits[2], logits[3, 1:], logits[5] = (
        0.5,
        logits[2] + 100 * (not sigmoid),
        -5 if sigmoid else -np.inf,
        np.nan,
    )
    options = {"top_k": top_k, "renormalise": renormalise, "scale": 1.8, "backend": backend}
    weights, ids = jax.device_get(route(logits, correction if sigmoid else None, **options))

    wide = logits[:5].astype(np.float64)
    best = np.argsort(-(expit(wide) + correction if sigmoid else wide), kind="stable")[:, :top_k]
    expected = np.take_along_axis(expit(wide) if sigmoid else softmax(wide, axis=1), best, axis=1)
    np.testing.assert_array_equal(ids[:5], best)
    np.testing.assert_allclose(weights[:5], 1.8 * expected / expected.sum(1, keepdims=True) ** renormalise, rtol=1e-5)
    assert np.isnan(weights[5]).all() and len(set(ids[5]) & set(range(experts))) == top_k


@pytest.mark.parametrize(
    ("experts", "unusual", "reason"),
    [(600, None, "not 4 of 600"), (256, "groups of experts", "take groups of experts")],
)
def test_other_routers_get_plain_jax_and_the_reason(experts, unusual, reason):
    choice = select("pallas", jax.devices()[0], experts=experts, top_k=4, unusual=unusual)
    assert choice.backend == "plain" and reason in choice.reason


@needs_mosaic
def test_lowers_for_cuda():
    logits = np.zeros((2, 64), np.float32)
    traced = route.trace(logits, logits[0], top_k=4, renormalise=True, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
