"""Without a kernel, an accelerator gives a batch's tokens to every expert. That must equal sorting them."""

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.moe import MoE
from tests.kernels.backends import relative_error
from tests.tiny import CONFIGS, random_tokens


@pytest.fixture
def accelerate(monkeypatch):
    """Switches it on or off, whatever the device is. Returns a list that grows with each product by every expert."""
    calls, multiply = [], Linear.by_every_expert
    monkeypatch.setattr(Linear, "by_every_expert", lambda *arguments: calls.append(1) or multiply(*arguments))

    def switch(is_on):
        monkeypatch.setattr("jaxinfer.models.layers.fusion.on_accelerator", lambda: is_on)
        return calls

    return switch


def context(positions):
    """With a report, as in a step."""
    return StepContext(np.dtype("float32"), KernelReport(()), positions)


def experts_of(family):
    layers = ji.random_model(CONFIGS[family], dtype="float32").layers
    return jax.tree.map(lambda x: x * 6, next(x.feed_forward for x in layers if isinstance(x.feed_forward, MoE)))


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"], ids=["biases", "a latent and no gate"])
def test_values_and_loads_match(family, accelerate):
    moe, positions = experts_of(family), np.array([[0, 1, 2], [0, -1, -1]])
    x = np.random.default_rng(0).standard_normal((2, 3, moe.router.weight.shape[1]), np.float32)

    def run(is_on):
        calls = accelerate(is_on)
        return *jax.jit(lambda x: moe.mix(x, context(positions)))(x), len(calls)

    (expected, expected_load, none), (got, load, two) = run(False), run(True)
    assert (none, two) == (0, 2) and load.tolist() == expected_load.tolist()
    assert relative_error(got, expected) < 1e-5


def test_an_expert_that_nobody_chose_does_no_harm(accelerate):
    moe, calls = experts_of("gpt_oss"), accelerate(True)
    x = np.random.default_rng(0).standard_normal((1, 1, moe.router.weight.shape[1]), np.float32).repeat(6, axis=0)
    mix = jax.jit(lambda moe: moe.mix(x, context(np.zeros((6, 1), int))))
    expected, load = mix(moe)
    spoiled = jax.tree.map(lambda w: w.at[np.flatnonzero(load == 0)].set(np.nan) if w.ndim == 3 else w, moe)
    assert calls and (load == 0).any()
    np.testing.assert_array_equal(mix(spoiled)[0], expected)
    scoring = StepContext(x.dtype, positions=np.zeros((6, 1), int))
    assert np.isfinite(jax.jit(jax.grad(lambda x: spoiled.mix(x, scoring)[0].sum()))(x)).all()


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="it needs two devices")
@pytest.mark.parametrize("axis", ["tp", "ep"])
def test_on_a_mesh(axis, accelerate):
    """Split units take it too. Split experts have only their own tokens, and so are sorted."""
    model = ji.random_model(CONFIGS["gpt_oss"], dtype="float32", mesh=ji.make_mesh(**{axis: 2}))
    model, results = jax.tree.map(lambda x: x * 3, model), []
    for is_on in (False, True):
        calls = accelerate(is_on)
        jax.clear_caches()
        cache = ji.init_cache(model, num_seqs=2, max_model_len=64)
        results.append(ji.decode_step(model, cache, random_tokens(2, 1)[:, 0])[1].logits)
    jax.clear_caches()
    assert bool(calls) == (axis == "tp") and relative_error(*results) < 1e-5
