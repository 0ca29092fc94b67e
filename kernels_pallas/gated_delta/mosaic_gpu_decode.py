"""All of a Gated DeltaNet decoding step between its two projections, as one kernel for Hopper GPUs.

A thread block takes one value head of one row. It convolves the head's queries, keys and values, one channel to a
thread, folds the tokens into the state, and applies the gated norm. The heads of one key head form a cluster, because
they read the same window of the convolution and one of them overwrites it.

With a `Journal`, it replays that before the token, and then either stores the state or adds the token's entry.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import DIM, UNIT_EPS, DecodeRows, Journal, MixerWeights
from kernels_pallas.gated_delta.mosaic_gpu_journal import Replay
from kernels_pallas.hopper import load_vector, sigmoid, silu, softplus

ROWS = 64  # of a state, in registers at a time
PARTS = DIM // ROWS
_QUERY, _KEY, _VALUE, _OUTPUT = range(4)  # a token's vectors. Its update takes the place of its value


def decode(
    projected: jax.Array,
    weights: MixerWeights,
    states: jax.Array,
    windows: jax.Array,
    rows: DecodeRows,
    journal: Journal | None,
    *,
    eps: float,
    store: bool,
    emit: bool,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array, Journal | None]:
    """See `api.mix_tokens`."""
    batch, width, _ = projected.shape
    heads, (_, kept, channels) = states.shape[1], windows.shape
    key_heads = (channels // DIM - heads) // 2
    group, emitted = heads // key_heads, width if emit else 0
    state_pool, window_pool = jax.new_ref(states), jax.new_ref(windows)
    entries: Any = journal and [jax.new_ref(array) for array in journal[:2]]

    def kernel(
        projected: Any, weights: MixerWeights, rows: DecodeRows, place: Any, outputs: Any, *scratch: Any
    ) -> None:
        state_smem, vector_smem, gate_smem, state_ready, windows_read, *replay_smem = scratch
        row, key_head = lax.axis_index("row"), lax.axis_index("key_head")
        member = lax.axis_index("member") if group > 1 else 0
        head = key_head * group + member
        sections = [_head_channels(index) for index in (key_head, key_heads + key_head, 2 * key_heads + head)]

        taps = [[load_vector(weights.conv.at[tap, section]) for tap in range(kept + 1)] for section in sections]
        log_rate, step_bias, scale = weights.log_rate[head], weights.step_bias[head], load_vector(weights.norm)
        slot, count, resumes = rows.slots[row], rows.counts[row], rows.starts[row] > 0
        replay = entries and Replay.of(entries, place, replay_smem, row, head)
        stores_state = replay.stores_state(resumes) if replay else store

        def idle() -> None:
            for token in range(emitted):
                outputs[row, token, _head_channels(head)] = _zeros().astype(outputs.dtype)

        def mix() -> None:
            for part in range(PARTS):
                stored = state_pool.at[slot, head, _part_rows(part)]
                plgpu.copy_gmem_to_smem(stored, state_smem.at[part], state_ready.at[part])
            if replay:
                replay.fetch()
            recent = [
                [load_vector(window_pool.at[slot, past, section]) for past in range(kept)]
                + [load_vector(projected.at[row, token, section]) for token in range(width)]
                for section in sections
            ]
            gates = [
                load_vector(projected.at[row, token, _head_channels(channels // DIM + head)])
                for token in range(emitted)
            ]
            first_scalar = channels + heads * DIM + head
            scalars = [
                [projected[row, token, first_scalar + nth * heads] for nth in range(2)] for token in range(width)
            ]
            for each in recent:  # only now, so that all the loads above are in flight together
                each[:kept] = _select(resumes, each[:kept], [_zeros()] * kept)

            def prepare(token: int) -> None:
                step_size, strength = (each.astype(jnp.float32) for each in scalars[token])
                gate_smem[token, 0] = jnp.exp(-jnp.exp(log_rate) * softplus(step_size + step_bias))
                gate_smem[token, 1] = sigmoid(strength)
                for kind in (_QUERY, _KEY, _VALUE) if emit else (_KEY, _VALUE):
                    terms = [tap * x for tap, x in zip(taps[kind], recent[kind][token:], strict=False)]
                    vector = silu(sum(terms[1:], terms[0]))
                    if kind != _VALUE:
                        vector *= lax.rsqrt((vector * vector).sum() + UNIT_EPS) * (DIM**-0.5 if kind == _QUERY else 1)
                    vector_smem[kind, token] = vector

            for token in range(width):
                is_kept = True if emit or token == 0 else token < count  # a commit skips the rejected drafts
                pl.when(is_kept)(functools.partial(prepare, token))
            if store and group > 1:
                plgpu.barrier_arrive(windows_read)

            if replay:
                replay.wait()

            @pl.loop(0, PARTS)
            def _(part: jax.Array) -> None:
                plgpu.barrier_wait(state_ready.at[part])
                state = _fold(state_smem, vector_smem, gate_smem, part, count, resumes, replay, emit)

                @pl.when(stores_state)
                def _() -> None:
                    state_smem[part] = state
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(state_smem.at[part], state_pool.at[slot, head, _part_rows(part)])

            if replay:
                update, key = (load_vector(vector_smem.at[kind, 0]) for kind in (_VALUE, _KEY))
                replay.append(resumes, gate_smem[0, 0], update, key)

            for token in range(emitted):
                mixed = load_vector(vector_smem.at[_OUTPUT, token])
                mixed *= lax.rsqrt((mixed * mixed).sum() / DIM + eps) * scale
                gated = _select(token < count, mixed * silu(gates[token]), _zeros())
                outputs[row, token, _head_channels(head)] = gated.astype(outputs.dtype)
            if store:
                store_window(recent, _VALUE)
                if group > 1:
                    plgpu.barrier_wait(windows_read)
                for kind in (_QUERY, _KEY):
                    pl.when(member == 0)(functools.partial(store_window, recent, kind))
                plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

        def store_window(recent: list[list[jax.Array]], kind: int) -> None:
            for past in range(kept):
                latest = recent[kind][past + width]
                for fewer in range(1, width):
                    latest = _select(count == fewer, recent[kind][past + fewer], latest)
                window_pool[slot, past, sections[kind]] = latest

        lax.cond((slot >= 0) & (count > 0), mix, idle)

    clustered = group > 1
    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, width, heads * DIM), projected.dtype),
        scratch_types=[
            hopper.swizzled((PARTS, ROWS, DIM), jnp.float32),
            plgpu.SMEM((4, width, DIM), jnp.float32),
            plgpu.SMEM((width, 2), jnp.float32),
            plgpu.Barrier(num_barriers=PARTS),
            plgpu.ClusterBarrier(collective_axes=("member",)) if clustered else plgpu.Barrier(),
            *Replay.scratch_types(journal),
        ],
        grid=(batch, key_heads),
        grid_names=("row", "key_head"),
        **({"cluster": (group,), "cluster_names": ("member",)} if clustered else {}),
        kernel_name="gated_delta_decode",
        **hopper.options(interpret),
    )(projected, weights, rows, journal and journal[2:])
    return outputs, jax.freeze(state_pool), jax.freeze(window_pool), entries and Journal(*map(jax.freeze, entries))


def _fold(
    state_smem: Any,
    vector_smem: Any,
    gate_smem: Any,
    part: jax.Array,
    count: jax.Array,
    resumes: jax.Array,
    replay: Replay | None,
    emit: bool,
) -> jax.Array:
    """Folds the tokens into some rows of the state. Rows do not interact, and a row's sums stay inside a warp."""
    rows = _part_rows(part)

    def spread(vector: jax.Array, axis: int) -> jax.Array:
        return lax.broadcast_in_dim(vector, (ROWS, DIM), [axis])

    def load(ref: Any, axis: int) -> jax.Array:
        return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)

    def fold_token(token: jax.Array, state: jax.Array) -> jax.Array:
        key = spread(load(vector_smem.at[_KEY, token], 1), 1)
        query = spread(load(vector_smem.at[_QUERY, token], 1), 1) if emit else None
        state *= gate_smem[token, 0]
        error = load(vector_smem.at[_VALUE, token, rows], 0) - (state * key).sum(axis=1)
        update = gate_smem[token, 1] * error
        state += spread(update, 0) * key
        if replay:
            vector_smem[_VALUE, token, rows] = update
        if emit:
            vector_smem[_OUTPUT, token, rows] = (state * query).sum(axis=1)
        return state

    def fold_entry(entry: jax.Array, state: jax.Array) -> jax.Array:
        assert replay
        update, key = load(replay.vector_smem.at[entry, 0, rows], 0), load(replay.vector_smem.at[entry, 1], 1)
        return state * replay.decay_smem[entry] + spread(update, 0) * spread(key, 1)

    zero = plgpu.layout_cast(jnp.zeros((ROWS, DIM), jnp.float32), plgpu.Layout.WGMMA)
    state = _select(resumes, plgpu.load(state_smem.at[part], layout=plgpu.Layout.WGMMA), zero)
    if replay:
        state = lax.fori_loop(0, replay.length, fold_entry, state)
    return lax.fori_loop(0, count, fold_token, state)


def _part_rows(part: Any) -> Any:
    return pl.ds(part * ROWS, ROWS)


def _head_channels(index: Any) -> Any:
    return pl.ds(index * DIM, DIM)


def _zeros() -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(DIM, jnp.float32), plgpu.Layout.WG_STRIDED((DIM,), 1))


def _select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    return lax.cond(condition, lambda: chosen, lambda: other)
