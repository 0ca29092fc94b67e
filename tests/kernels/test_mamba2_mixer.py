"""Mamba2's decoding kernels, against the recurrence written out in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from kernels_pallas.gated_delta import DecodeRows
from kernels_pallas.mamba2 import MixerWeights, mix_tokens, select
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error

LIMITS = 0.01, 1.5


def problem(width, groups, heads, head_dim, taps=4, bias=True):
    """The rows resume, are idle, start afresh in a slot of NaN, and resume with fewer tokens. Padding is NaN too."""
    rng, size = np.random.default_rng(0), heads * head_dim
    channels = size + 2 * groups * 128

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    by_head = normal(heads) - 1, 3 * normal(heads), normal(heads)
    weights = MixerWeights(normal(taps, channels), normal(channels) if bias else None, *by_head, normal(size))
    rows = DecodeRows(*np.array([[3, -1, 1, 0], [5, 0, 0, 9], [width, 0, 1, (width + 1) // 2]], np.int32))
    projected, states = normal(4, width, size + channels + heads), normal(5, heads, head_dim, 128)
    windows = normal(5, taps - 1, channels)
    states[1] = windows[1] = projected[np.arange(width) >= rows.counts[:, None]] = np.nan
    return projected, weights, states, windows, rows


def reference(projected, weights, state, window, eps):
    """One row, a token at a time."""
    (heads, head_dim, _), outputs = state.shape, []
    size, channels = heads * head_dim, window.shape[1]
    groups = (channels - size) // 256
    for token in projected.astype(np.float64):
        gate, unmixed, step = np.split(token, [size, size + channels])
        window = np.vstack([window, unmixed])
        convolved = (window * weights.conv).sum(axis=0) + (0 if weights.conv_bias is None else weights.conv_bias)
        (x, shared), window = np.split(convolved * expit(convolved), [size]), window[1:]
        x, (b, c) = x.reshape(heads, head_dim), shared.reshape(2, groups, 128).repeat(heads // groups, axis=1)
        step = np.logaddexp(0, step + weights.step_bias).clip(*LIMITS)
        state = np.exp(-np.exp(weights.log_rate) * step)[:, None, None] * state + np.einsum("h,hd,hn->hdn", step, x, b)
        mixed = np.einsum("hdn,hn->hd", state, c) + weights.skip[:, None] * x
        gated = (mixed.ravel() * gate * expit(gate)).reshape(groups, -1)
        normed = (gated / np.sqrt((gated**2).mean(axis=1, keepdims=True) + (eps or 0))).ravel() * weights.norm
        outputs.append(normed if eps else gated.ravel())
    return np.stack(outputs), state, window


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("shape", "eps", "store"),
    [
        ((1, 1, 6, 128), 30.0, True),
        ((4, 2, 4, 80), 30.0, True),  # neither a group nor a window is a multiple of a warpgroup
        ((3, 1, 4, 32, 3, False), None, False),
    ],
)
def test_it_mixes_the_real_tokens_and_updates_only_their_slots(shape, eps, store, backend):
    projected, weights, states, windows, rows = problem(*shape)
    options = {"step_limits": LIMITS, "eps": eps, "store": store, "backend": backend}
    outputs, *pools = jax.device_get(
        mix_tokens(projected, weights, *map(jnp.array, (states, windows)), rows, **options)
    )
    for row, (slot, start, count) in enumerate(zip(*rows, strict=True)):
        assert not outputs[row, count:].any()
        if count:
            before = [pool[slot] if start else np.zeros_like(pool[slot]) for pool in (states, windows)]
            expected, *after = reference(projected[row, :count], weights, *before, eps)
            assert relative_error(outputs[row, :count], expected) < 1e-5
            for pool, new in zip(pools, after, strict=True) if store else ():
                assert relative_error(pool[slot], new) < 1e-5
    untouched = [2, 4] if store else slice(None)
    for pool, old in zip(pools, (states, windows), strict=True):
        np.testing.assert_array_equal(pool[untouched], old[untouched])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"state_dim": 256}, "not 256 and 64"),
        ({"head_dim": 72}, "not 128 and 72"),
        ({"group": 1}, "128 to 8192"),
        ({"whole_groups": False}, "each of a device's groups"),
    ],
)
def test_other_shapes_get_plain_jax_and_the_reason(changes, reason):
    shapes = {"head_dim": 64, "state_dim": 128, "group": 8, "whole_groups": True} | changes
    choice = select("pallas", jax.devices()[0], **shapes)
    assert choice.backend == "plain" and reason in choice.reason


@needs_mosaic
def test_lowers_for_cuda():
    traced = mix_tokens.trace(
        *problem(2, 2, 4, 80), step_limits=(0, np.inf), eps=1e-5, store=True, backend="mosaic_gpu"
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
