"""The delta rule's decoding step for Hopper GPUs, in Mosaic GPU.

Each state is read once and written once, in place, however many tokens it takes.

The rows of a state (its value dimension) do not interact, so a thread block takes 32 of them. The tokens wait in shared
memory, which leaves registers for enough blocks to keep the memory busy while some of them compute.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.gated_delta.inputs import DeltaInputs

ROWS = 32


def step(
    inputs: DeltaInputs, states: jax.Array, slots: jax.Array, fresh: jax.Array, store: bool, *, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """See `api.delta_rule_step`."""
    batch, width, heads, value_dim = inputs.values.shape
    key_heads, key_dim = inputs.keys.shape[2:]
    shape, pool = (ROWS, key_dim), jax.new_ref(states)

    def kernel(inputs: DeltaInputs, slots: Any, resumes: Any, outputs: Any, *scratch: Any) -> None:
        query_smem, key_smem, value_smem, output_smem, ready = scratch
        row, head, part = map(lax.axis_index, ("row", "head", "part"))
        key_head, rows = lax.div(head, heads // key_heads), pl.ds(part * ROWS, ROWS)
        slot, resume = slots[row], resumes[row] != 0
        assert inputs.beta is not None
        gates = [(inputs.log_decay[row, token, head], inputs.beta[row, token, head]) for token in range(width)]
        plgpu.copy_gmem_to_smem(inputs.queries.at[row, :, key_head], query_smem, ready)
        plgpu.copy_gmem_to_smem(inputs.keys.at[row, :, key_head], key_smem, ready)
        plgpu.copy_gmem_to_smem(inputs.values.at[row, :, head, rows], value_smem, ready)
        state = lax.cond(
            resume,
            lambda: plgpu.load(pool.at[slot, head, rows], layout=hopper.ROW_RUNS, optimized=False),
            lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), hopper.ROW_RUNS),
        )
        plgpu.barrier_wait(ready)

        for token, (log_decay, beta) in enumerate(gates):
            key = hopper.load_spread(key_smem.at[token], shape, 1)
            value = plgpu.load(value_smem.at[token], layout=hopper.ROW_RUNS.reduce(1), optimized=False)
            state *= jnp.exp(log_decay)
            state += hopper.spread(beta * (value - (state * key).sum(axis=1)), shape, 0) * key
            output_smem[token] = (state * hopper.load_spread(query_smem.at[token], shape, 1)).sum(axis=1)

        @pl.when(store and slot >= 0)
        def _() -> None:
            pool[slot, head, rows] = state

        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(output_smem, outputs.at[row, :, head, rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        scratch_types=[
            *(plgpu.SMEM((width, size), jnp.float32) for size in (key_dim, key_dim, ROWS, ROWS)),
            plgpu.Barrier(num_arrivals=3),
        ],
        grid=(batch, heads, value_dim // ROWS),
        grid_names=("row", "head", "part"),
        kernel_name="gated_delta_step",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(inputs, slots, (~fresh & (slots >= 0)).astype(jnp.int32))
    return outputs, jax.freeze(pool)
