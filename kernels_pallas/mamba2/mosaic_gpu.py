"""Mamba2's decoding step for any recent GPU, in Mosaic GPU.

The heads of a group read one window of the convolution and share a norm, and they are too many for a cluster. So there
are two kernels. In `fold` a thread block takes one head of one row, and reads and writes its state once. `finish` then
norms each group, and slides the windows, which by then no block still reads.

With a `Journal`, `fold` replays that before the token, and then either stores the state or adds the token's entry.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta import DecodeRows, Journal
from kernels_pallas.gated_delta.mosaic_gpu_journal import Replay
from kernels_pallas.hopper import load_vector, silu, softplus
from kernels_pallas.mamba2.inputs import STATE_DIM, MixerWeights
from kernels_pallas.numerics import largest_divisor

SLIDE = 2304  # the most channels of a window in one thread block
_X, _B, _C, _GATE = range(4)


def fold(
    projected: jax.Array,
    weights: MixerWeights,
    states: jax.Array,
    windows: jax.Array,
    rows: DecodeRows,
    journal: Journal | None,
    step_limits: tuple[float, float],
    *,
    store: bool,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, Journal | None]:
    """Returns the heads' gated outputs in f32, which are junk past each row's count, the states and the journal."""
    (batch, width, _), (_, heads, head_dim, _), (_, kept, channels) = projected.shape, states.shape, windows.shape
    size, shape, pool = heads * head_dim, (head_dim, STATE_DIM), jax.new_ref(states)
    groups = (channels - size) // (2 * STATE_DIM)
    load_by_row = functools.partial(plgpu.load, layout=hopper.ROW_RUNS.reduce(1), optimized=False)
    entries: Any = journal and [jax.new_ref(array) for array in journal[:2]]

    def kernel(projected: Any, weights: MixerWeights, windows: Any, rows: DecodeRows, *refs: Any) -> None:
        place, outputs, vector_smem, step_smem, *replay_smem = refs
        row, head = lax.axis_index("row"), lax.axis_index("head")
        slot, count, resumes = rows.slots[row], rows.counts[row], rows.starts[row] > 0
        replay = entries and Replay.of(entries, place, replay_smem, row, head)
        first_b = size + lax.div(head, heads // groups) * STATE_DIM
        # A thread convolves one channel of each. For x they run on past the head, and those are not used.
        firsts = head * head_dim, first_b, first_b + groups * STATE_DIM

        def load_channels(first: jax.Array) -> tuple[list[Any], ...]:
            own, in_projected = pl.ds(first, STATE_DIM), pl.ds(size + first, STATE_DIM)
            return (
                [load_vector(windows.at[slot, past, own]) for past in range(kept)],
                [load_vector(projected.at[row, token, in_projected]) for token in range(width)],
                [load_vector(weights.conv.at[tap, own]) for tap in range(kept + 1)],
                [] if weights.conv_bias is None else [load_vector(weights.conv_bias.at[own])],
            )

        @pl.when((slot >= 0) & (count > 0))
        def _() -> None:
            # All loads come first, so that they are in flight together.
            if replay:
                replay.fetch()
            sections = list(map(load_channels, firsts))
            rate, step_bias, skip = weights.log_rate[head], weights.step_bias[head], weights.skip[head]
            step_sizes = [projected[row, token, size + channels + head] for token in range(width)]
            gates = [load_vector(projected.at[row, token, pl.ds(firsts[_X], STATE_DIM)]) for token in range(width)]
            state = plgpu.load(pool.at[slot, head], layout=hopper.ROW_RUNS, optimized=False)
            if replay:
                replay.wait()

            for kind, (before, new, taps, bias) in enumerate(sections):
                recent = [jnp.where(resumes, each, 0) for each in before] + new
                for token in range(width):
                    terms = [tap * x for tap, x in zip(taps, recent[token:], strict=False)] + bias
                    vector_smem[kind, token] = silu(sum(terms[1:], terms[0]))
            for token, step_size in enumerate(step_sizes):
                vector_smem[_GATE, token] = silu(gates[token])
                step_smem[token] = jnp.clip(softplus(step_size.astype(jnp.float32) + step_bias), *step_limits)

            def fold_token(token: jax.Array, state: jax.Array) -> jax.Array:
                x, gate = (load_by_row(vector_smem.at[kind, token, :head_dim]) for kind in (_X, _GATE))
                b, c = (hopper.load_spread(vector_smem.at[kind, token], shape, 1) for kind in (_B, _C))
                step = step_smem[token]
                state = state * jnp.exp(-jnp.exp(rate) * step) + hopper.spread(step * x, shape, 0) * b
                outputs[row, token, pl.ds(firsts[_X], head_dim)] = ((state * c).sum(axis=1) + skip * x) * gate
                return state

            def fold_entry(entry: jax.Array, state: jax.Array) -> jax.Array:
                update = hopper.load_spread(replay.vector_smem.at[entry, 0, :head_dim], shape, 0)
                b = hopper.load_spread(replay.vector_smem.at[entry, 1], shape, 1)
                return state * replay.decay_smem[entry] + update * b

            state = jnp.where(resumes, state, 0)
            if replay:
                state = lax.fori_loop(0, replay.length, fold_entry, state)
                step, (x, b) = step_smem[0], (load_vector(vector_smem.at[kind, 0]) for kind in (_X, _B))
                replay.append(resumes, jnp.exp(-jnp.exp(rate) * step), step * x, b)
            state = lax.fori_loop(0, count, fold_token, state)

            @pl.when(replay.stores_state(resumes) if replay else store)
            def _() -> None:
                pool[slot, head] = state

    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, width, size), jnp.float32),
        scratch_types=[
            plgpu.SMEM((4, width, STATE_DIM), jnp.float32),
            plgpu.SMEM((width,), jnp.float32),
            *Replay.scratch_types(journal),
        ],
        grid=(batch, heads),
        grid_names=("row", "head"),
        kernel_name="mamba2_fold",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(projected, weights, windows, rows, journal and journal[2:])
    return outputs, jax.freeze(pool), entries and Journal(*map(jax.freeze, entries))


def finish(
    projected: jax.Array,
    mixed: jax.Array,
    scale: jax.Array,
    windows: jax.Array,
    rows: DecodeRows,
    eps: float | None,
    *,
    store: bool,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """A row has a thread block for each token of each group, and then some for its window."""
    (batch, width, size), (_, kept, channels), pool = mixed.shape, windows.shape, jax.new_ref(windows)
    groups = (channels - size) // (2 * STATE_DIM)
    group_size, norm_blocks = size // groups, groups * width
    slide = 16 * largest_divisor(channels // 16, SLIDE // 16)
    slide = slide if slide >= hopper.WARPGROUP else channels
    load = functools.partial(
        hopper.load_pieces, most_per_load=math.gcd(4, projected.shape[2])
    )  # as its rows are aligned

    def kernel(projected: Any, mixed: Any, scale: Any, rows: DecodeRows, outputs: Any) -> None:
        row, block = lax.axis_index("row"), lax.axis_index("block")
        slot, count, resumes = rows.slots[row], rows.counts[row], rows.starts[row] > 0

        @pl.when(block < norm_blocks)
        def _() -> None:
            token, own = lax.div(block, groups), pl.ds(lax.rem(block, groups) * group_size, group_size)
            gated, scales = hopper.load_pieces(mixed.at[row, token, own]), hopper.load_pieces(scale.at[own])
            if eps is not None:
                factor = lax.rsqrt(hopper.dot_pieces(gated, gated, group_size) / group_size + eps)
                gated = [each * factor * weight for each, weight in zip(gated, scales, strict=True)]
            hopper.store_pieces(outputs.at[row, token, own], [jnp.where(token < count, each, 0) for each in gated])

        @pl.when(store and (block >= norm_blocks) & (slot >= 0) & (count > 0))
        def _() -> None:
            first = (block - norm_blocks) * slide
            window, new = pool.at[slot, :, pl.ds(first, slide)], projected.at[row, :, pl.ds(size + first, slide)]

            def older(place: Any) -> list[jax.Array]:
                return [jnp.where(resumes, each, 0) for each in load(window.at[place])]

            def newer(place: Any) -> list[jax.Array]:
                return load(new.at[place - kept])

            def entry(past: int) -> list[jax.Array]:
                """Its place is in the window, followed by the tokens. A branch would wait for its loads."""
                if width == 1:
                    return (older if past + 1 < kept else newer)(past + 1)
                return lax.cond(count + past < kept, older, newer, count + past)

            for past, pieces in enumerate(list(map(entry, range(kept)))):
                hopper.store_pieces(window.at[past], pieces)

    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(mixed.shape, jnp.float32 if eps is None else projected.dtype),
        grid=(batch, norm_blocks + store * channels // slide),
        grid_names=("row", "block"),
        kernel_name="mamba2_finish",
        **hopper.options(interpret),
    )(projected, mixed, scale, rows)
    return outputs, jax.freeze(pool)
