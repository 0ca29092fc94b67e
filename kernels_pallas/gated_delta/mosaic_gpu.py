"""The delta rule's decoding step for Hopper GPUs, in Mosaic GPU.

Each state is read once and written once, in place, however many tokens it takes.

The rows of a state (its value dimension) do not interact, so a thread block takes 64 of them, and both sums over the
key dimension stay inside a warp.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import DeltaInputs

ROWS = 64


def step(
    inputs: DeltaInputs, states: jax.Array, slots: jax.Array, fresh: jax.Array, store: bool, *, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """See `api.delta_rule_step`."""
    batch, width, heads, value_dim = inputs.values.shape
    key_heads, key_dim = inputs.keys.shape[2:]
    pool = jax.new_ref(states)

    def kernel(
        queries: Any,
        keys: Any,
        values: Any,
        log_decay: Any,
        beta: Any,
        slots: Any,
        resumes: Any,
        outputs: Any,
        state_smem: Any,
        output_smem: Any,
        state_ready: Any,
    ) -> None:
        row, head, part = map(lax.axis_index, ("row", "head", "part"))
        key_head = lax.div(head, heads // key_heads)
        rows = pl.ds(part * ROWS, ROWS)
        slot, resume = slots[row], resumes[row] != 0
        stored = pool.at[jnp.maximum(slot, 0), head, rows]
        pl.when(resume)(lambda: plgpu.copy_gmem_to_smem(stored, state_smem, state_ready))

        @pl.when(resumes[row] == 0)
        def _() -> None:
            state_smem[...] = plgpu.layout_cast(jnp.zeros((ROWS, key_dim), jnp.float32), plgpu.Layout.WGMMA)

        def spread(vector: jax.Array, axis: int) -> jax.Array:
            return lax.broadcast_in_dim(vector, (ROWS, key_dim), [axis])

        def load(ref: Any, axis: int) -> jax.Array:
            return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)

        def load_token(token: int) -> tuple[jax.Array, ...]:
            key, query = (load(ref.at[row, token, key_head], 1) for ref in (keys, queries))
            value = load(values.at[row, token, head, rows], 0)
            return key, query, value, log_decay[row, token, head], beta[row, token, head]

        upcoming = load_token(0)
        pl.when(resume)(lambda: plgpu.barrier_wait(state_ready))
        state = plgpu.load(state_smem, layout=plgpu.Layout.WGMMA)
        for token in range(width):
            key, query, value, token_log_decay, token_beta = upcoming
            if token + 1 < width:
                upcoming = load_token(token + 1)
            state = state * jnp.exp(token_log_decay)
            state = state + spread(token_beta * (value - (state * spread(key, 1)).sum(axis=1)), 0) * spread(key, 1)
            output_smem[token] = (state * spread(query, 1)).sum(axis=1)

        if store:
            state_smem[...] = state
        plgpu.commit_smem()
        if store:
            pl.when(slot >= 0)(lambda: plgpu.copy_smem_to_gmem(state_smem, stored))
        for token in range(width):
            plgpu.copy_smem_to_gmem(output_smem.at[token], outputs.at[row, token, head, rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        scratch_types=[
            hopper.swizzled((ROWS, key_dim), jnp.float32),
            plgpu.SMEM((width, ROWS), jnp.float32),
            plgpu.Barrier(),
        ],
        grid=(batch, heads, value_dim // ROWS),
        grid_names=("row", "head", "part"),
        kernel_name="gated_delta_step",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(
        inputs.queries,
        inputs.keys,
        inputs.values,
        inputs.log_decay,
        inputs.beta,
        slots,
        (~fresh & (slots >= 0)).astype(jnp.int32),
    )
    return outputs, jax.freeze(pool)
