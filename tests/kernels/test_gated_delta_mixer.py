import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from kernels_pallas.gated_delta import (
    DecodeRows,
    DeltaInputs,
    MixerWeights,
    convolve_tiles,
    empty_journal,
    flush_row,
    mix_tokens,
    norm_tiles,
)
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error
from tests.kernels.test_gated_delta import token_by_token


def problem(width, key_heads, heads):
    rng, channels = np.random.default_rng(0), (2 * key_heads + heads) * 128

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    weights = MixerWeights(normal(4, channels), normal(heads), 4 * normal(heads) - 3, normal(128))
    rows = DecodeRows(*np.array([[3, -1, 1, 0], [5, 0, 0, 9], [width, 0, 1, (width + 1) // 2]], np.int32))
    projected, states, windows = (
        normal(4, width, channels + heads * 130),
        normal(5, heads, 128, 128),
        normal(5, 3, channels),
    )
    states[1] = windows[1] = projected[np.arange(width) >= rows.counts[:, None]] = np.nan
    return projected, weights, states, windows, rows


def convolved_heads(extended, taps, heads):
    """Queries, keys and values in float64."""
    extended, taps = extended.astype(np.float64), taps.astype(np.float64)
    convolved = np.stack([(extended[t : t + 4] * taps).sum(axis=0) for t in range(len(extended) - 3)])
    by_head = (convolved * expit(convolved)).reshape(len(convolved), -1, 128)
    queries, keys = (x / np.sqrt((x * x).sum(2, keepdims=True) + 1e-6) for x in np.split(by_head[:, :-heads], 2, 1))
    return queries / 128**0.5, keys, by_head[:, -heads:]


def reference(projected, weights, state, window):
    """One row in float64."""
    heads, channels = len(state), window.shape[1]
    unmixed, gate, step, strength = np.split(projected.astype(np.float64), np.cumsum([channels, heads * 128, heads]), 1)
    extended = np.concatenate([window, unmixed])
    log_decay = -np.exp(weights.log_rate) * np.logaddexp(0, step + weights.step_bias)
    inputs = DeltaInputs(*convolved_heads(extended, weights.conv, heads), log_decay, expit(strength))
    mixed, state = token_by_token(inputs, state)
    normed = mixed / np.sqrt((mixed * mixed).mean(2, keepdims=True) + 1e-3) * weights.norm
    return normed.reshape(gate.shape) * gate * expit(gate), state, extended[-3:]


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("width", "key_heads", "heads", "store"), [(1, 2, 4, True), (4, 1, 3, True), (3, 2, 2, False)])
def test_it_mixes_the_real_tokens_and_updates_only_their_slots(width, key_heads, heads, store, backend):
    projected, weights, states, windows, rows = problem(width, key_heads, heads)
    pools = jnp.array(states), jnp.array(windows)
    outputs, *pools, _ = jax.device_get(
        mix_tokens(projected, weights, *pools, rows, eps=1e-3, store=store, backend=backend)
    )
    for row, (slot, start, count) in enumerate(zip(*rows, strict=True)):
        assert not outputs[row, count:].any()
        if count:
            before = [pool[slot] if start else np.zeros_like(pool[slot]) for pool in (states, windows)]
            expected, *after = reference(projected[row, :count], weights, *before)
            assert relative_error(outputs[row, :count], expected) < 1e-5
            assert not store or all(
                relative_error(pool[slot], new) < 1e-5 for pool, new in zip(pools, after, strict=True)
            )
    untouched = [2, 4] if store else slice(None)
    for pool, old in zip(pools, (states, windows), strict=True):
        np.testing.assert_array_equal(pool[untouched], old[untouched])


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_commit_stores_the_same_with_no_output(backend):
    projected, weights, states, windows, rows = problem(4, 1, 2)
    pools = jnp.array(states), jnp.array(windows)
    _, *pools, _ = mix_tokens(projected, weights, *pools, rows, eps=1e-3, store=True, emit=False, backend=backend)
    for row in np.flatnonzero(rows.counts):
        slot, start, count = (each[row] for each in rows)
        before = [pool[slot] if start else np.zeros_like(pool[slot]) for pool in (states, windows)]
        for pool, expected in zip(pools, reference(projected[row, :count], weights, *before)[1:], strict=True):
            assert relative_error(pool[slot], expected) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_journal_stands_in_for_the_stores_between_flushes(backend):
    """The first row resumes, the second starts in a slot of NaNs, and the third stops after two steps."""
    _, weights, states, windows, _ = problem(1, 1, 2)
    projected = np.random.default_rng(1).standard_normal((3, 3, 4 * 128 + 260), np.float32)
    slots, starts, counts = np.array([[3, 1, 0], [5, 0, 9], [3, 3, 2]], np.int32)
    pools, outputs = (jnp.array(states), jnp.array(windows)), []
    journal = jax.tree.map(lambda array: jnp.full_like(array, np.nan), empty_journal(3, 2, 2))
    for step in range(3):
        rows = DecodeRows(slots, starts + step, (step < counts).astype(np.int32))
        journal = journal._replace(length=np.int32([step]), flushes=np.int32([step == 2]))
        mixed, *pools, journal = mix_tokens(
            projected[:, step, None], weights, *pools, rows, journal, eps=1e-3, store=True, backend=backend
        )
        outputs.append(mixed)
        assert np.array_equal(pools[0][3], states[3]) == (step < 2)
    pools[0], outputs = flush_row(pools[0], journal, 2, 0, 2), np.concatenate(outputs, axis=1)
    for row, (slot, start, count) in enumerate(zip(slots, starts, counts, strict=True)):
        before = [pool[slot] if start else np.zeros_like(pool[slot]) for pool in (states, windows)]
        results = outputs[row, :count], *(pool[slot] for pool in pools)
        for got, expected in zip(results, reference(projected[row, :count], weights, *before), strict=True):
            assert relative_error(got, expected) < 1e-5


@needs_mosaic
@pytest.mark.parametrize("width", [1, 2])
def test_lowers_for_cuda(width):
    journal = empty_journal(4, 2, 3)._replace(length=np.int32([0]), flushes=np.int32([0])) if width == 1 else None
    traced = mix_tokens.trace(*problem(width, 1, 2), journal, eps=1e-6, store=True, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def tiles_problem(width):
    rng = np.random.default_rng(0)
    projected, before, taps = (
        rng.standard_normal(shape).astype(jnp.bfloat16)
        for shape in ((3, width, 7 * 128 + 8), (3, 3, 5 * 128), (4, 5 * 128))
    )
    counts = np.array([width, 0, 2], np.int32)
    projected[np.arange(width) >= counts[:, None]] = np.nan
    return projected, before, taps, counts


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("width", [16, 64])
def test_the_prefill_convolution_follows_its_window_and_zeroes_padding(width, backend):
    projected, before, taps, counts = tiles_problem(width)
    results = jax.device_get(convolve_tiles(projected, before, taps, counts, key_heads=1, backend=backend))
    for tile, count in enumerate(counts):
        expected = convolved_heads(np.concatenate([before[tile], projected[tile, :, : 5 * 128]]), taps, 3)
        for got, exact, tolerance in zip(results, expected, (3e-3, 3e-3, 1e-5), strict=True):
            assert not got[tile, count:].astype(np.float32).any()
            assert not count or relative_error(got[tile, :count], exact[:count]) < tolerance


@needs_mosaic
def test_the_prefill_convolution_lowers_for_cuda():
    traced = convolve_tiles.trace(*tiles_problem(64), key_heads=1, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def norm_problem():
    rng = np.random.default_rng(0)
    mixed, projected = rng.standard_normal((2, 32, 2, 128), np.float32) / 20, rng.standard_normal((2, 32, 6 * 128 + 4))
    return mixed, projected.astype(jnp.bfloat16), rng.standard_normal(128).astype(jnp.bfloat16)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_prefill_norm_takes_each_heads_own_gate(backend):
    mixed, projected, weight = (each.astype(np.float64) for each in norm_problem())
    gate = projected[..., 4 * 128 : 6 * 128]
    normed = mixed / np.sqrt((mixed * mixed).mean(3, keepdims=True) + 1e-3) * weight
    got = norm_tiles(*norm_problem(), eps=1e-3, backend=backend)
    assert relative_error(got, normed.reshape(gate.shape) * gate * expit(gate)) < 3e-3


@needs_mosaic
def test_the_prefill_norm_lowers_for_cuda():
    traced = norm_tiles.trace(*norm_problem(), eps=1e-3, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
