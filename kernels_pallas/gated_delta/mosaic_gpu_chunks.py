"""The delta rule's chunked prefill for Hopper GPUs, in Mosaic GPU, as two kernels.

- The first takes every tile at once, and solves how the updates of a tile's tokens depend on each other.
- The second walks along the tiles with 64 rows of a state in registers. Its products are all `[value_dim, ...]`, so
  that whatever derives from the state is a left operand, which need not pass through shared memory.

Products take 16-bit operands. Their sums, the decays and the state are in f32.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import DIM, DeltaInputs

WIDTH = 64  # tokens in a tile
ROWS = hopper.WGMMA_ROWS  # of a state, in one thread block
STAGES = 3  # tiles in flight

_ELAPSED, _NEGATED, _BETA, _FROM_START, _TO_END = range(5)  # the rows of the gates
_CARRY, _LOAD, _CLEAR = range(3)  # where a tile's starting state comes from


class _Solved(NamedTuple):
    """What the first kernel hands to the second, in bf16: arrays, or the buffers that hold tiles of them."""

    keys: Any  # [tiles, key_heads, width, dim]
    queries: Any  # [tiles, key_heads, width, dim]
    solution: Any  # [tiles, heads, width, width], from the starting state's errors on the values to the updates
    attention: Any  # [tiles, heads, width, width], from the updates to the outputs


def chunks(
    inputs: DeltaInputs,
    states: Float[Array, "slots heads value_dim key_dim"],
    slots: Int[Array, " tiles"],
    fresh: Bool[Array, " tiles"],
    *,
    interpret: bool = False,
) -> tuple[Float[Array, "tiles width heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    """See `api.delta_rule_chunks`. Keys must be at most about 1 long."""
    _, width, heads, value_dim = inputs.values.shape
    key_heads, key_dim = inputs.keys.shape[2:]
    if (width, key_dim, value_dim) != (WIDTH, DIM, DIM) or heads % key_heads:
        raise ValueError(
            f"The kernel takes tiles of {WIDTH} tokens, heads of {DIM}, and a multiple of the key heads as value heads,"
            f" not keys of {inputs.keys.shape} and values of {inputs.values.shape}."
        )
    assert inputs.beta is not None
    elapsed = jnp.cumsum(inputs.log_decay.swapaxes(1, 2), axis=2)  # [tiles, heads, width]
    from_start, to_end = jnp.exp(elapsed), jnp.exp(elapsed[..., -1:] - elapsed)
    # The negation has a row of its own because Mosaic merges two loads of one row, even into different layouts.
    gates = jnp.stack([elapsed, -elapsed, inputs.beta.swapaxes(1, 2), from_start, to_end], axis=2)
    solved = _solve(inputs.keys, inputs.queries, gates, interpret)
    return _fold(solved, gates, inputs.values, states, slots, fresh, interpret)


def _solve(
    keys: Float[Array, "tiles width key_heads dim"],
    queries: Float[Array, "tiles width key_heads dim"],
    gates: Float[Array, "tiles heads 5 width"],
    interpret: bool,
) -> _Solved:
    """A thread block takes one tile of one key head, and the value heads that read it in turn."""
    tiles, _, key_heads, _ = keys.shape
    heads = gates.shape[1]
    group = heads // key_heads

    def kernel(
        keys: Any, queries: Any, gates: Any, solved: _Solved, smem: _Solved, coupling_smem: Any, inverse_smem: Any
    ) -> None:
        tile, key_head = map(lax.axis_index, ("tile", "key_head"))
        smem.keys[...] = _load(keys.at[tile, :, key_head]).astype(jnp.bfloat16)
        smem.queries[...] = _load(queries.at[tile, :, key_head]).astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem.keys, solved.keys.at[tile, key_head])
        plgpu.copy_smem_to_gmem(smem.queries, solved.queries.at[tile, key_head])

        @pl.loop(key_head * group, (key_head + 1) * group)
        def _(head: jax.Array) -> None:
            elapsed, negated, beta = (gates.at[tile, head, gate] for gate in (_ELAPSED, _NEGATED, _BETA))
            row, column = _indices()
            between = jnp.exp(jnp.where(row >= column, _spread(elapsed, 0) + _spread(negated, 1), -jnp.inf))
            attention = _matmul(smem.queries, _transposed(smem.keys), interpret) * between
            coupling = _matmul(smem.keys, _transposed(smem.keys), interpret) * between * _spread(beta, 0)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            smem.attention[...] = attention.astype(jnp.bfloat16)
            inverse = _invert_unit_lower(coupling, coupling_smem, inverse_smem, interpret)
            smem.solution[...] = (inverse * _spread(beta, 1)).astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem.solution, solved.solution.at[tile, head])
            plgpu.copy_smem_to_gmem(smem.attention, solved.attention.at[tile, head])

        plgpu.wait_smem_to_gmem(0)

    directions = jax.ShapeDtypeStruct((tiles, key_heads, WIDTH, DIM), jnp.bfloat16)
    triangles = jax.ShapeDtypeStruct((tiles, heads, WIDTH, WIDTH), jnp.bfloat16)
    solved = _Solved(directions, directions, triangles, triangles)
    square = hopper.swizzled((WIDTH, WIDTH), jnp.float16)
    return plgpu.kernel(
        kernel,
        out_type=[solved],
        scratch_types=[_Solved(*(hopper.swizzled(x.shape[2:], x.dtype) for x in solved)), square, square],
        grid=(tiles, key_heads),
        grid_names=("tile", "key_head"),
        kernel_name="gated_delta_solve",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(keys, queries, gates)[0]


def _invert_unit_lower(lower: jax.Array, lower_smem: Any, inverse_smem: Any, interpret: bool) -> jax.Array:
    """The inverse of I + the part of `lower` under its diagonal, by doubling the diagonal blocks already inverted.

    Unit keys keep every entry of both matrices within about 1, so f16 has the range, and three more bits than bf16.
    """
    row, column = _indices()
    apart = jnp.where(row >= column, row ^ column, WIDTH)  # its top bit is the size at which two indices' blocks join
    lower_smem[...] = lower.astype(jnp.float16)
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -lower, 0.0))
    for level in range(1, WIDTH.bit_length() - 1):
        rounded = inverse.astype(jnp.float16)
        inverse_smem[...] = rounded
        plgpu.commit_smem()
        # Blocks A and B, with C under A, join into one whose inverse has -B^-1 @ C @ A^-1 in that corner.
        corners = jnp.where(apart >> level == 1, -_matmul(rounded, lower_smem, interpret), 0.0)
        inverse = _accumulate(inverse, corners.astype(jnp.float16), inverse_smem, interpret)
    return inverse


def _fold(
    solved: _Solved,
    gates: Float[Array, "tiles heads 5 width"],
    values: Float[Array, "tiles width heads dim"],
    states: Float[Array, "slots heads dim dim"],
    slots: Int[Array, " tiles"],
    fresh: Bool[Array, " tiles"],
    interpret: bool,
) -> tuple[Float[Array, "tiles width heads dim"], Float[Array, "slots heads dim dim"]]:
    """A thread block takes half the rows of one head's states, which do not interact, along one lane of tiles."""
    tiles, _, heads, _ = values.shape
    parts = DIM // ROWS
    lanes = min(tiles, pl.cdiv(2 * hopper.multiprocessors(), heads * parts))  # two waves, as sequences are uneven
    pool = jax.new_ref(states)
    outputs = plgpu.kernel(
        functools.partial(_fold_kernel, pool=pool, interpret=interpret),
        out_type=jax.ShapeDtypeStruct(values.shape, jnp.float32),
        scratch_types={
            "solved_smem": _Solved(*(hopper.swizzled((STAGES, *x.shape[2:]), x.dtype) for x in solved)),
            "value_smem": hopper.swizzled((STAGES, WIDTH, ROWS), jnp.float32),
            "output_smem": hopper.swizzled((WIDTH, ROWS), jnp.float32),
            "gate_smem": plgpu.SMEM((STAGES, *gates.shape[2:]), jnp.float32),
            "ready": plgpu.Barrier(num_arrivals=len(solved) + 2, num_barriers=STAGES),
        },
        grid=(lanes, heads, parts),
        grid_names=("lane", "head", "part"),
        kernel_name="gated_delta_fold",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(solved, gates, values, slots, *_plan(slots, fresh, lanes))
    return outputs, jax.freeze(pool)


def _plan(slots: jax.Array, fresh: jax.Array, lanes: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each tile's source of state, whether it stores its state, and the `lanes + 1` bounds of the lanes.

    Lanes run side by side, each over an even share of the tiles that is rounded to whole sequences.
    """
    tiles = len(slots)
    index = jnp.arange(tiles)
    first = (index == 0) | (slots != jnp.roll(slots, 1)) | (slots < 0)
    sources = jnp.where(fresh | (slots < 0), _CLEAR, jnp.where(first, _LOAD, _CARRY))
    stores = jnp.roll(first, -1) & (slots >= 0)
    even = jnp.arange(lanes + 1) * tiles // lanes
    bounds = jnp.where(first & (index >= even[:, None]), index, tiles).min(axis=1)
    return sources.astype(jnp.int32), stores.astype(jnp.int32), bounds.astype(jnp.int32)


def _fold_kernel(
    solved: _Solved,
    gates: Any,
    values: Any,
    slots: Any,
    sources: Any,
    stores: Any,
    bounds: Any,
    outputs: Any,
    *,
    solved_smem: _Solved,
    value_smem: Any,
    output_smem: Any,
    gate_smem: Any,
    ready: Any,
    pool: Any,
    interpret: bool,
) -> None:
    lane, head, part = map(lax.axis_index, ("lane", "head", "part"))
    key_head = lax.div(head, values.shape[2] // solved.keys.shape[1])
    rows = pl.ds(part * ROWS, ROWS)
    first, end = bounds[lane], bounds[lane + 1]

    def fetch(tile: jax.Array, stage: Any) -> None:
        @pl.when(tile < end)
        def _() -> None:
            for source, smem in (
                (solved.keys.at[tile, key_head], solved_smem.keys),
                (solved.queries.at[tile, key_head], solved_smem.queries),
                (solved.solution.at[tile, head], solved_smem.solution),
                (solved.attention.at[tile, head], solved_smem.attention),
                (gates.at[tile, head], gate_smem),
                (values.at[tile, :, head, rows], value_smem),
            ):
                plgpu.copy_gmem_to_smem(source, smem.at[stage], ready.at[stage])

    def zero() -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((ROWS, DIM), jnp.float32), plgpu.Layout.WGMMA)

    def fold_tile(tile: jax.Array, state: jax.Array) -> jax.Array:
        stage = lax.rem(tile - first, STAGES)
        keys, queries, solution, attention = (smem.at[stage] for smem in solved_smem)
        slot, source, store = slots[tile], sources[tile], stores[tile]
        state = lax.switch(source, [lambda: state, lambda: _load(pool.at[slot, head, rows]), zero])
        plgpu.barrier_wait(ready.at[stage])

        # Everything but the state is [value rows, tokens].
        rounded = state.astype(jnp.bfloat16)
        from_start = _spread(gate_smem.at[stage, _FROM_START], 1)
        recalled = _matmul(rounded, _transposed(keys), interpret) * from_start
        output = _matmul(rounded, _transposed(queries), interpret) * from_start
        wanted = plgpu.load(_transposed(value_smem.at[stage]), layout=plgpu.Layout.WGMMA_TRANSPOSED)
        errors = plgpu.layout_cast(wanted, plgpu.Layout.WGMMA) - recalled
        updates = _matmul(errors.astype(jnp.bfloat16), _transposed(solution), interpret)
        output = _accumulate(output, updates.astype(jnp.bfloat16), _transposed(attention), interpret)
        lasting = updates * _spread(gate_smem.at[stage, _TO_END], 1)
        state = state * gate_smem[stage, _FROM_START, WIDTH - 1]
        state = _accumulate(state, lasting.astype(jnp.bfloat16), keys, interpret)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        hopper.store_transposed(output_smem, output)
        plgpu.commit_smem()  # also orders this stage's reads before its refill
        plgpu.copy_smem_to_gmem(output_smem, outputs.at[tile, :, head, rows])
        fetch(tile + STAGES, stage)

        @pl.when(store != 0)
        def _() -> None:
            pool[slot, head, rows] = state

        return state

    for stage in range(STAGES):
        fetch(first + stage, stage)
    lax.fori_loop(first, end, fold_tile, zero())
    plgpu.wait_smem_to_gmem(0)


def _transposed(ref: Any) -> Any:
    return ref.transpose((1, 0))


def _load(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def _spread(per_token: Any, axis: int) -> jax.Array:
    """Loads a vector along `axis` of a square, and repeats it along the other."""
    vector = plgpu.load(per_token, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (WIDTH, WIDTH), [axis]), plgpu.Layout.WGMMA)


def _indices() -> list[jax.Array]:
    return [plgpu.broadcasted_iota(jnp.int32, (WIDTH, WIDTH), axis, layout=plgpu.Layout.WGMMA) for axis in range(2)]


def _matmul(left: Any, right: Any, interpret: bool) -> jax.Array:
    zero = plgpu.layout_cast(jnp.zeros((left.shape[0], right.shape[1]), jnp.float32), plgpu.Layout.WGMMA)
    return _accumulate(zero, left, right, interpret)


def _accumulate(start: jax.Array, left: Any, right: Any, interpret: bool) -> jax.Array:
    """start + left @ right, with `right` in shared memory."""
    if interpret:  # JAX 0.11's interpreter has neither run_state nor a left operand in registers
        return start + jnp.dot(left[...].astype(jnp.float32), right[...].astype(jnp.float32))
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(start))
