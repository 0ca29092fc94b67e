"""Mamba2's decoding kernels, against the recurrence written out in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from kernels_pallas.gated_delta import DecodeRows, empty_journal, flush_row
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
    outputs, *pools, _ = jax.device_get(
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


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_journal_stands_in_for_the_stores_between_flushes(backend):
    """The first row resumes, the second starts in a slot of NaNs, and the third stops after two steps."""
    _, weights, states, windows, _ = problem(1, 1, 2, 64)
    projected = np.random.default_rng(1).standard_normal((3, 3, 4 * 128 + 2), np.float32)
    slots, starts, counts = np.array([[3, 1, 0], [5, 0, 9], [3, 3, 2]], np.int32)
    pools, outputs = (jnp.array(states), jnp.array(windows)), []
    options = {"step_limits": LIMITS, "eps": 30.0, "store": True, "backend": backend}
    journal = jax.tree.map(lambda array: jnp.full_like(array, np.nan), empty_journal(3, 2, 2))
    for step in range(3):
        rows = DecodeRows(slots, starts + step, (step < counts).astype(np.int32))
        journal = journal._replace(length=np.int32([step]), flushes=np.int32([step == 2]))
        mixed, *pools, journal = mix_tokens(projected[:, step, None], weights, *pools, rows, journal, **options)
        outputs.append(mixed)
        assert np.array_equal(pools[0][3], states[3]) == (step < 2)
    pools[0], outputs = flush_row(pools[0], journal, 2, 0, 2), np.concatenate(outputs, axis=1)
    for row, (slot, start, count) in enumerate(zip(slots, starts, counts, strict=True)):
        before = [pool[slot] if start else np.zeros_like(pool[slot]) for pool in (states, windows)]
        results = outputs[row, :count], *(pool[slot] for pool in pools)
        for got, expected in zip(results, reference(projected[row, :count], weights, *before, 30.0), strict=True):
            assert relative_error(got, expected) < 1e-5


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
@pytest.mark.parametrize("width", [1, 2])
def test_lowers_for_cuda(width):
    journal = empty_journal(4, 4, 3)._replace(length=np.int32([0]), flushes=np.int32([0])) if width == 1 else None
    options = {"step_limits": (0, np.inf), "eps": 1e-5, "store": True, "backend": "mosaic_gpu"}
    traced = mix_tokens.trace(*problem(width, 2, 4, 80), journal, **options)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
