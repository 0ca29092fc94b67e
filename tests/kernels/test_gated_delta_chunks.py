import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.gated_delta.inputs import DeltaInputs
from kernels_pallas.gated_delta.mosaic_gpu_chunks import chunks
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error

pytestmark = needs_mosaic
_, INTERPRETER, GPU = BACKENDS
KERNELS = [INTERPRETER, GPU]
WIDTH, DIM = 64, 128
TOLERANCE = 1e-2  # a result passes through a handful of roundings to bf16, each of up to 2**-8


@functools.cache
def compiled(backend):
    return jax.jit(functools.partial(chunks, interpret=backend == "interpret"))


def random_inputs(tiles, heads=1, key_heads=1, decay=0.03, key_spread=None, least_beta=0.0):
    """Unit keys and queries. With `key_spread`, a head's keys all lie about that far from one direction."""
    rng = np.random.default_rng(0)

    def directions(*tokens):
        x = rng.standard_normal((*tokens, key_heads, DIM))
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    keys = directions(tiles, WIDTH)
    if key_spread is not None:
        keys = directions() + key_spread * keys
    inputs = DeltaInputs(
        queries=directions(tiles, WIDTH) * DIM**-0.5,
        keys=keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        values=rng.standard_normal((tiles, WIDTH, heads, DIM)),
        log_decay=-decay * rng.random((tiles, WIDTH, heads)),
        beta=rng.uniform(least_beta, 1, (tiles, WIDTH, heads)),
    )
    return jax.tree.map(np.float32, inputs)


def random_states(slots, heads=1):
    return np.random.default_rng(1).standard_normal((slots, heads, DIM, DIM)).astype(np.float32)


def token_by_token(inputs, states, slots, fresh):
    """The recurrence in float64."""
    queries, keys, values, log_decay, beta = (np.asarray(x, np.float64) for x in inputs)
    queries, keys = (np.repeat(x, values.shape[2] // keys.shape[2], axis=2) for x in (queries, keys))
    states, outputs = states.astype(np.float64), np.zeros(values.shape)
    for tile, slot in enumerate(slots):
        state = np.zeros(states.shape[1:]) if fresh[tile] or slot < 0 else states[slot]
        for token in range(WIDTH):
            at = tile, token
            state *= np.exp(log_decay[at])[:, None, None]
            update = beta[at][:, None] * (values[at] - np.einsum("hvk,hk->hv", state, keys[at]))
            state += update[:, :, None] * keys[at][:, None]
            outputs[at] = np.einsum("hvk,hk->hv", state, queries[at])
        if slot >= 0:
            states[slot] = state
    return outputs, states


def check(backend, inputs, states, slots, fresh, tolerance=TOLERANCE):
    """Compares tile by tile and head by head, so that no wrong one hides among the rest."""
    slots, fresh = np.array(slots, np.int32), np.array(fresh, bool)
    outputs, updated = map(np.asarray, compiled(backend)(inputs, states, slots, fresh))
    expected_outputs, expected_states = token_by_token(inputs, states, slots, fresh)
    for tile, head in np.ndindex(len(slots), states.shape[1]):
        assert relative_error(outputs[tile, :, head], expected_outputs[tile, :, head]) < tolerance, (tile, head)
    for slot, head in np.ndindex(states.shape[:2]):
        if slot in slots:
            assert relative_error(updated[slot, head], expected_states[slot, head]) < tolerance, (slot, head)
        else:
            np.testing.assert_array_equal(updated[slot, head], states[slot, head])
    return updated


@pytest.mark.parametrize("backend", KERNELS)
def test_tiles_chain_through_their_slots_and_leave_the_others(backend):
    inputs, states = random_inputs(9), random_states(5)
    inputs.beta[3, 20:] = inputs.log_decay[3, 20:] = 0
    states[1] = np.nan
    slots = [1, 1, 1, 1, -1, -1, 3, 3, 2]  # the first sequence is longer than the pipeline
    check(backend, inputs, states, slots, fresh=[1, 0, 0, 0, 0, 0, 0, 1, 0])


@pytest.mark.parametrize("backend", KERNELS)
def test_one_thread_block_folds_several_sequences(backend, monkeypatch):
    monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 1)
    states = random_states(4)
    states[0] = np.nan
    check(backend, random_inputs(5), states, slots=[2, -1, 0, 1, 1], fresh=[0, 0, 1, 0, 0])


@pytest.mark.parametrize("backend", KERNELS)
def test_value_heads_read_their_key_head(backend):
    check(backend, random_inputs(1, heads=4, key_heads=2), random_states(1, heads=4), slots=[0], fresh=[0])


@pytest.mark.parametrize("backend", KERNELS)
def test_padding_leaves_the_state_exactly_as_it_was(backend):
    inputs, states = random_inputs(2), random_states(1)
    inputs.beta[:] = inputs.log_decay[:] = 0
    np.testing.assert_array_equal(check(backend, inputs, states, slots=[0, 0], fresh=[0, 0]), states)


@pytest.mark.parametrize("backend", KERNELS)
def test_very_strong_decay(backend):
    check(backend, random_inputs(2, decay=80.0), random_states(1), slots=[0, 0], fresh=[0, 0])


@pytest.mark.parametrize("backend", KERNELS)
def test_correlated_keys_that_overwrite_each_other(backend):
    """Each update all but cancels the last, so a tile's 64 roundings add up to about 8 of them."""
    inputs = random_inputs(2, decay=0.0, key_spread=0.1, least_beta=0.98)
    check(backend, inputs, random_states(1), slots=[0, 0], fresh=[1, 0], tolerance=8 * 2**-8)


@pytest.mark.parametrize("backend", [GPU])
@pytest.mark.parametrize("heads", [16, 32, 48])
def test_the_heads_of_real_models(heads, backend):
    slots = [2] * 7 + [0] + [4] * 2 + [-1] + [3] * 5
    fresh = np.isin(np.arange(len(slots)), [0, 8])
    check(backend, random_inputs(len(slots), heads, key_heads=16), random_states(6, heads), slots, fresh)


def test_refuses_other_shapes():
    narrow = jax.tree.map(lambda x: x[:, :32], random_inputs(1))
    with pytest.raises(ValueError, match="tiles of 64 tokens"):
        chunks(narrow, random_states(1), jnp.zeros(1, jnp.int32), jnp.zeros(1, bool))


def test_lowers_for_cuda_and_updates_the_pool_in_place():
    arguments = random_inputs(2, heads=6, key_heads=2), random_states(3, 6), jnp.zeros(2, jnp.int32), jnp.zeros(2, bool)
    text = jax.jit(chunks).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert "output_operand_alias<" in text
