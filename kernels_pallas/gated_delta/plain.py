"""The gated delta rule in plain JAX: token by token for decoding, and in chunks for everything longer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.gated_delta.inputs import DeltaInputs
from kernels_pallas.numerics import on_accelerator

CHUNK = 64
SPAN_CHUNKS, ACCELERATOR_SPAN_CHUNKS = 8, 32  # of a whole sequence, solved at once
MAX_SLOTS_PER_ROW = 1.5  # up to which a pass over the whole pool beats a gather and a scatter
SMALLEST_HALF = 16  # of a chunk whose inverse is put together from those of its halves


def step(
    inputs: DeltaInputs, states: jax.Array, slots: jax.Array, fresh: jax.Array, store: bool
) -> tuple[jax.Array, jax.Array]:
    """See `api.delta_rule_step`."""
    if on_accelerator() and store and inputs.values.shape[1] == 1:
        return _one_token(jax.tree.map(lambda x: x[:, 0], _per_value_head(inputs)), states, slots, fresh)

    def fold_token(state: jax.Array, token: DeltaInputs) -> tuple[jax.Array, jax.Array]:
        queries, keys, values, log_decay, beta = token
        state = state * jnp.exp(log_decay)[..., None, None]
        update = values if beta is None else beta[..., None] * (values - _look_up(state, keys))
        state = state + update[..., None] * keys[..., None, :]
        return state, _look_up(state, queries)

    def fold_rows(states: jax.Array, rows: tuple[DeltaInputs, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        inputs, slots, fresh = rows
        state = jnp.where((fresh | (slots < 0))[:, None, None, None], 0, states[jnp.maximum(slots, 0)])
        state, outputs = lax.scan(fold_token, state, jax.tree.map(lambda x: x.swapaxes(0, 1), _per_value_head(inputs)))
        if store:
            states = states.at[jnp.where(slots < 0, len(states), slots)].set(state, mode="drop")
        return states, outputs.swapaxes(0, 1)

    # A CPU takes drafts a row at a time, or XLA would hold a copy of every layer's states during their commit.
    if on_accelerator() or inputs.values.shape[1] == 1:
        return fold_rows(states, (inputs, slots, fresh))[::-1]
    states, outputs = lax.scan(fold_rows, states, jax.tree.map(lambda x: x[:, None], (inputs, slots, fresh)))
    return outputs[:, 0], states


def _one_token(
    token: DeltaInputs, states: jax.Array, slots: jax.Array, fresh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The output follows from the old state, so an accelerator reads each state twice and writes it once."""
    places = jnp.where(slots < 0, len(states), slots)
    in_place = len(states) <= MAX_SLOTS_PER_ROW * len(slots)
    from_zero = fresh | (slots < 0)

    owners = jnp.full(len(states), len(slots)).at[places].set(jnp.arange(len(slots)), mode="drop")

    def for_states(x: jax.Array, idle: float = 0) -> jax.Array:
        """Where most slots are in use, the rows go to their states, and not the states to the rows."""
        # Without the barrier, the gather would be repeated for each entry of a state.
        return lax.optimization_barrier(x.at[owners].get(mode="fill", fill_value=idle)) if in_place else x

    old = states if in_place else states[jnp.maximum(slots, 0)]
    by_query, by_key = (_look_up(old, for_states(each)) for each in (token.queries, token.keys))
    decay = jnp.exp(token.log_decay)[..., None]
    by_query, by_key = (
        jnp.where(from_zero[:, None, None], 0, decay * (each[jnp.maximum(slots, 0)] if in_place else each))
        for each in (by_query, by_key)
    )
    update = token.values if token.beta is None else token.beta[..., None] * (token.values - by_key)
    output = by_query + update * (token.keys * token.queries).sum(axis=-1, keepdims=True)
    kept = jnp.where(for_states(from_zero)[:, None, None, None], 0, old * for_states(decay, 1)[..., None])
    new = kept + for_states(update)[..., None] * for_states(token.keys)[..., None, :]
    return output[:, None], new if in_place else states.at[places].set(new, mode="drop")


def _look_up(
    state: Float[Array, "rows heads value_dim key_dim"], keys: Float[Array, "rows heads key_dim"]
) -> Float[Array, "rows heads value_dim"]:
    if len(state) == 1:  # on a CPU, JAX 0.10 sums about ten times slower under a leading axis of one
        return (state[0] * keys[0, :, None]).sum(axis=-1)[None]
    return (state * keys[:, :, None]).sum(axis=-1)


def delta_rule_chunks(
    inputs: DeltaInputs,
    states: Float[Array, "slots heads value_dim key_dim"],
    slots: Int[Array, " tiles"],
    fresh: Bool[Array, " tiles"],
    *,
    precision: lax.Precision = lax.Precision.HIGHEST,
) -> tuple[Float[Array, "tiles width heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    def fold_tile(states: jax.Array, tile: tuple[_Chunk, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        chunk, slot, is_fresh = tile
        stored = lax.dynamic_index_in_dim(states, jnp.maximum(slot, 0), keepdims=False)
        state, output = _fold_chunk(jnp.where(is_fresh | (slot < 0), 0, stored), chunk, precision)
        return states.at[jnp.where(slot < 0, len(states), slot)].set(state, mode="drop"), output

    states, outputs = lax.scan(fold_tile, states, (_solve_chunks(inputs, precision), slots, fresh))
    return outputs.swapaxes(1, 2), states


def delta_rule_sequences(
    inputs: DeltaInputs,
    starts: Bool[Array, "batch length"] | None = None,
    *,
    precision: lax.Precision = lax.Precision.HIGHEST,
) -> Float[Array, "batch length heads value_dim"]:
    """The outputs for whole `[batch, length]` sequences, from a zero state, and from zero again at each of `starts`.

    Its gradient keeps the inputs and one state for each span of chunks, and computes the rest again.
    """
    batch, length, heads, value_dim = inputs.values.shape
    span_chunks = ACCELERATOR_SPAN_CHUNKS if on_accelerator() else SPAN_CHUNKS
    width, spans = min(CHUNK, length), -(-length // (CHUNK * span_chunks))

    def into_chunks(x: jax.Array) -> jax.Array:  # [spans, chunks, batch, width, ...]
        x = jnp.pad(x, [(0, 0), (0, -length % (spans * width))] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, spans, -1, width, *x.shape[2:]), 0, 2)

    def fold_span(state: jax.Array, span: tuple[DeltaInputs, jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        chunks = _solve_chunks(span[0], precision, span[1])
        return _fold_chunk_by_chunk(state, chunks, precision)

    zero = jnp.zeros((batch, heads, value_dim, inputs.keys.shape[-1]), jnp.float32)
    fold = jax.checkpoint(fold_span, prevent_cse=False) if spans > 1 else fold_span
    _, outputs = lax.scan(fold, zero, jax.tree.map(into_chunks, (inputs, starts)))
    return outputs.transpose(2, 0, 1, 4, 3, 5).reshape(batch, -1, heads, value_dim)[:, :length]


class _Chunk(NamedTuple):
    """All that can be known of a chunk before its starting state S: its updates are `base - probe @ S.T`."""

    base: Float[Array, "... heads width value_dim"]
    probe: Float[Array, "... heads width key_dim"] | None
    queries: Float[Array, "... heads width key_dim"]  # decayed from the chunk's start
    keys: Float[Array, "... heads width key_dim"]  # decayed to the chunk's end
    attention: Float[Array, "... heads width width"]  # from each query to the updates up to its own
    decay: Float[Array, "... heads"]  # over the whole chunk


def _solve_chunks(
    inputs: DeltaInputs, precision: lax.Precision, starts: Bool[Array, "... width"] | None = None
) -> _Chunk:
    """Each update depends linearly on those before it, so a chunk's updates solve one triangular system."""
    einsum = functools.partial(jnp.einsum, precision=precision)
    queries, keys, values = (x.swapaxes(-2, -3) for x in inputs[:3])  # [..., heads, width, dim]
    # Several heads share their queries and keys, and so the products of those.
    shared = queries, keys, *(einsum("...ik,...jk->...ij", x, keys) for x in (queries, keys))
    queries, keys, scores, overlaps = (jnp.repeat(x, values.shape[-3] // keys.shape[-3], axis=-3) for x in shared)
    elapsed = jnp.cumsum(inputs.log_decay.swapaxes(-1, -2), axis=-1)  # [..., heads, width]
    width = elapsed.shape[-1]
    # Masking before the exponential keeps the upper triangle, and so the gradient, finite.
    between = jnp.exp(jnp.where(jnp.tri(width, dtype=bool), elapsed[..., :, None] - elapsed[..., None, :], -jnp.inf))
    from_start = jnp.exp(elapsed)[..., None]
    if starts is not None:  # nothing outlasts the start of another sequence
        sequence = jnp.cumsum(starts, axis=-1)[..., None, :, None]
        between, from_start = jnp.where(sequence == sequence.mT, between, 0), jnp.where(sequence == 0, from_start, 0)
    base, probe = values, None
    if inputs.beta is not None:
        beta = inputs.beta.swapaxes(-1, -2)
        coupling = jnp.tril(beta[..., None] * overlaps * between, -1)
        solved = _invert_unit_lower(coupling, precision) * beta[..., None, :]
        base, probe = (einsum("...ij,...jk->...ik", solved, x) for x in (values, keys * from_start))
    return _Chunk(
        base=base,
        probe=probe,
        queries=queries * from_start,
        keys=keys * between[..., -1, :, None],
        attention=scores * between,
        decay=from_start[..., -1, 0],
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _invert_unit_lower(lower: Float[Array, "... n n"], precision: lax.Precision) -> Float[Array, "... n n"]:
    """The inverse of I + lower, by doubling the size of the diagonal blocks that are already inverted.

    `solve_triangular` would do, but its LAPACK call deadlocks when every virtual CPU device makes it at once.
    """
    size, matmul = lower.shape[-1], functools.partial(jnp.matmul, precision=precision)
    if on_accelerator() and size % 2 == 0 and (half := size // 2) >= SMALLEST_HALF:  # which moves no zeros
        first, second = _invert_unit_lower(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]), precision)
        corner = -matmul(second, matmul(lower[..., half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    apart = np.arange(size)[:, None] ^ np.arange(size)  # its top bit is the level at which two indices share a block

    def join_blocks(inverse: jax.Array, level: jax.Array) -> tuple[jax.Array, None]:
        corners = jnp.where(apart >> level == 1, lower, 0)
        return inverse - matmul(inverse, matmul(corners, inverse)), None

    pairs = jnp.eye(size, dtype=lower.dtype) - jnp.where(apart == 1, lower, 0)
    return lax.scan(join_blocks, pairs, jnp.arange(1, (size - 1).bit_length()), unroll=on_accelerator())[0]


@_invert_unit_lower.defjvp
def _(precision: lax.Precision, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two products, where differentiating the doubling would take twenty."""
    inverse, matmul = _invert_unit_lower(*primals, precision), functools.partial(jnp.matmul, precision=precision)
    return inverse, -matmul(inverse, matmul(*tangents, inverse))


def _fold_chunk(state: jax.Array, chunk: _Chunk, precision: lax.Precision) -> tuple[jax.Array, jax.Array]:
    einsum = functools.partial(jnp.einsum, precision=precision)
    updates = chunk.base if chunk.probe is None else chunk.base - einsum("...ik,...vk->...iv", chunk.probe, state)
    output = einsum("...ik,...vk->...iv", chunk.queries, state) + einsum("...ij,...jv->...iv", chunk.attention, updates)
    return state * chunk.decay[..., None, None] + einsum("...iv,...ik->...vk", updates, chunk.keys), output


def _fold_chunk_by_chunk(state: jax.Array, chunks: _Chunk, precision: lax.Precision) -> tuple[jax.Array, jax.Array]:
    """A chunk takes a state S to `decay * S - S @ erased + written`, so the states solve one linear system.

    Its gradient is then the same loop run backwards. All other products are taken for every chunk at once.
    """
    einsum = functools.partial(jnp.einsum, precision=precision)
    written = einsum("...iv,...ik->...vk", chunks.base, chunks.keys)
    erased = None if chunks.probe is None else einsum("...ij,...ik->...jk", chunks.probe, chunks.keys)
    maps = chunks.decay[..., None, None], erased

    def carry_over(states: jax.Array, maps: tuple[jax.Array, Any], spec: str = "...vj,...jk->...vk") -> jax.Array:
        return states * maps[0] - (0 if maps[1] is None else einsum(spec, states, maps[1]))

    def one_later(states: jax.Array) -> jax.Array:
        return jnp.pad(states[:-1], [(1, 0)] + [(0, 0)] * (states.ndim - 1))

    def forwards(_: Any, sources: jax.Array) -> jax.Array:
        def take(carried: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
            return carry_over(before := carried + chunk[0], chunk[1]), before

        return lax.scan(take, jnp.zeros_like(sources[0]), (sources, maps))[1]

    def backwards(_: Any, sources: jax.Array) -> jax.Array:
        def take(later: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
            return (before := chunk[0] + carry_over(later, chunk[1], "...vk,...jk->...vj")), before

        return lax.scan(take, jnp.zeros_like(sources[0]), (sources, maps), reverse=True)[1]

    sources = jnp.concatenate([state[None], written[:-1]])
    before = lax.custom_linear_solve(lambda x: x - one_later(carry_over(x, maps)), sources, forwards, backwards)
    last = carry_over(before[-1], jax.tree.map(lambda x: x[-1], maps)) + written[-1]
    return last, _fold_chunk(before, chunks, precision)[1]


def _per_value_head(inputs: DeltaInputs) -> DeltaInputs:
    repeats = inputs.values.shape[-2] // inputs.keys.shape[-2]
    return inputs._replace(
        queries=jnp.repeat(inputs.queries, repeats, axis=-2), keys=jnp.repeat(inputs.keys, repeats, axis=-2)
    )
