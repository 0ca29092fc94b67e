"""The delta rule's decoding step for any recent GPU, in Mosaic GPU.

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

    def kernel(inputs: DeltaInputs, slots: Any, resumes: Any, outputs: Any, query_smem: Any, key_smem: Any) -> None:
        row, head, part = map(lax.axis_index, ("row", "head", "part"))
        key_head, rows = lax.div(head, heads // key_heads), pl.ds(part * ROWS, ROWS)
        slot, resume = slots[row], resumes[row] != 0
        assert inputs.beta is not None
        gates = [(inputs.log_decay[row, token, head], inputs.beta[row, token, head]) for token in range(width)]
        values = [
            plgpu.load(inputs.values.at[row, token, head, rows], layout=hopper.ROW_RUNS.reduce(1), optimized=False)
            for token in range(width)
        ]
        vectors = [
            (smem.at[token], hopper.load_vector(source.at[row, token, key_head]))
            for smem, source in ((query_smem, inputs.queries), (key_smem, inputs.keys))
            for token in range(width)
        ]
        state = lax.cond(
            resume,
            lambda: plgpu.load(pool.at[slot, head, rows], layout=hopper.ROW_RUNS, optimized=False),
            lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), hopper.ROW_RUNS),
        )
        for smem, vector in vectors:  # only now, so that all the loads above are in flight together
            smem[...] = vector

        for token, ((log_decay, beta), value) in enumerate(zip(gates, values, strict=True)):
            key = hopper.load_spread(key_smem.at[token], shape, 1)
            state *= jnp.exp(log_decay)
            state += hopper.spread(beta * (value - (state * key).sum(axis=1)), shape, 0) * key
            outputs[row, token, head, rows] = (state * hopper.load_spread(query_smem.at[token], shape, 1)).sum(axis=1)

        @pl.when(store and slot >= 0)
        def _() -> None:
            pool[slot, head, rows] = state

    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        scratch_types=[plgpu.SMEM((width, key_dim), jnp.float32)] * 2,
        grid=(batch, heads, value_dim // ROWS),
        grid_names=("row", "head", "part"),
        kernel_name="gated_delta_step",
        **hopper.options(interpret, reduction_scratch_bytes=0),
    )(inputs, slots, (~fresh & (slots >= 0)).astype(jnp.int32))
    return outputs, jax.freeze(pool)
