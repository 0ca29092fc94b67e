import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.gated_delta import DeltaInputs, delta_rule_chunks, delta_rule_sequences, delta_rule_step, plain
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error


def random_inputs(tokens, key_heads=2, heads=4, key_dim=8, value_dim=12, decay=0.3):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((*tokens, key_heads, key_dim))
    inputs = DeltaInputs(
        queries=rng.standard_normal(keys.shape),
        keys=keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        values=rng.standard_normal((*tokens, heads, value_dim)),
        log_decay=-decay * rng.random((*tokens, heads)),
        beta=rng.random((*tokens, heads)),
    )
    return jax.tree.map(np.float32, inputs)


def token_by_token(inputs, state=None):
    """The recurrence in float64, for one sequence."""
    length, heads, value_dim = inputs.values.shape
    _, key_heads, key_dim = inputs.keys.shape
    state = np.zeros((heads, value_dim, key_dim)) if state is None else state.astype(np.float64)
    outputs = np.zeros(inputs.values.shape)
    for t, h in np.ndindex(length, heads):
        query, key = (x[t, h * key_heads // heads] for x in inputs[:2])
        state[h] *= np.exp(inputs.log_decay[t, h])
        state[h] += np.outer(inputs.beta[t, h] * (inputs.values[t, h] - state[h] @ key), key)
        outputs[t, h] = state[h] @ query
    return outputs, state


def take(inputs, index):
    return jax.tree.map(lambda x: x[index], inputs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("key_dim", "value_dim", "width", "store"),
    [(128, 128, 1, True), (64, 192, 1, True), (128, 64, 4, True), (128, 64, 9, False)],
)
def test_step_updates_its_slots_and_no_others(key_dim, value_dim, width, store, backend):
    check_step(functools.partial(delta_rule_step, backend=backend), key_dim, value_dim, width, store)


@pytest.mark.parametrize("slots_per_row", [1, 2], ids=["gathered", "in place"])
def test_the_accelerators_plain_step_on_any_device(slots_per_row, monkeypatch):
    monkeypatch.setattr(plain, "on_accelerator", lambda: True)
    monkeypatch.setattr(plain, "MAX_SLOTS_PER_ROW", slots_per_row)
    check_step(jax.jit(lambda *arrays, store: plain.step(*arrays, True)), 8, 12, 1, True)


def check_step(step, key_dim, value_dim, width, store):
    inputs = random_inputs((4, width), key_dim=key_dim, value_dim=value_dim)
    states = np.random.default_rng(1).standard_normal((5, 4, value_dim, key_dim)).astype(np.float32)
    states[1] = np.nan
    slots, fresh = np.array([3, -1, 1, 0], np.int32), np.array([False, False, True, False])

    outputs, updated = step(inputs, jnp.array(states), slots, fresh, store=store)

    for row, slot in enumerate(slots):
        output, state = token_by_token(take(inputs, row), None if fresh[row] or slot < 0 else states[slot])
        assert relative_error(outputs[row], output) < 1e-5
        assert slot < 0 or not store or relative_error(updated[slot], state) < 1e-5
    untouched = [2, 4] if store else slice(None)
    np.testing.assert_array_equal(np.asarray(updated)[untouched], states[untouched])


@pytest.mark.parametrize("width", [1, 5, 64])
def test_chunks_chain_through_their_slots(width):
    inputs = random_inputs((5, width))
    states = np.random.default_rng(1).standard_normal((3, 4, 12, 8)).astype(np.float32)
    states[1] = np.nan
    slots, fresh = np.array([1, 1, 1, 0, -1]), np.array([True, False, False, False, False])

    outputs, updated = jax.jit(delta_rule_chunks)(inputs, states, slots, fresh)

    for tiles, slot, start in [(slice(0, 3), 1, None), (slice(3, 4), 0, states[0])]:
        joined = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), take(inputs, tiles))
        output, state = token_by_token(joined, start)
        assert relative_error(outputs[tiles].reshape(output.shape), output) < 1e-5
        assert relative_error(updated[slot], state) < 1e-5
    np.testing.assert_array_equal(updated[2], states[2])


@pytest.mark.parametrize(("length", "decay"), [(1, 0.3), (64, 0.0), (150, 0.3), (70, 40.0)])
def test_sequences_match_the_recurrence_with_finite_gradients(length, decay):
    inputs = random_inputs((2, length), decay=decay)
    outputs = jax.jit(delta_rule_sequences)(inputs)
    for row in range(2):
        assert relative_error(outputs[row], token_by_token(take(inputs, row))[0]) < 1e-5
    gradients = jax.jit(jax.grad(lambda x: delta_rule_sequences(x).sum()))(inputs)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_an_accelerators_sequences_and_their_gradients(monkeypatch):
    inputs, weights = random_inputs((2, 200), decay=0.05), np.random.default_rng(0).normal(size=(2, 200, 1, 1))

    def outputs_and_gradients(on_accelerator):
        monkeypatch.setattr(plain, "on_accelerator", lambda: on_accelerator)
        outputs, backward = jax.vjp(delta_rule_sequences, inputs)
        return outputs, *backward(outputs * weights.astype(np.float32))[0]

    got, expected = (jax.jit(outputs_and_gradients, static_argnums=0)(each) for each in (True, False))
    assert max(map(relative_error, got, expected)) < 1e-5


@needs_mosaic
def test_lowers_for_cuda():
    inputs = random_inputs((2, 4), key_dim=128, value_dim=128)
    traced = jax.jit(functools.partial(delta_rule_step, backend="mosaic_gpu")).trace(
        inputs, jnp.zeros((3, 4, 128, 128)), jnp.zeros(2, jnp.int32), jnp.zeros(2, bool)
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
