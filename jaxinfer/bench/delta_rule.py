"""The cases of the gated delta rule, with the heads of Qwen3.5-9B and a pool of states that is updated in place."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.bench.cases import Case, Peer
from jaxinfer.core.devices import default_device
from kernels_pallas import gated_delta
from kernels_pallas.backend import Backend

TILE = 64  # tokens, in a prefill


class Shape(NamedTuple):
    work: Literal["decode", "verify, commit", "prefill"]
    batch: int
    tokens: int
    heads: int = 32
    key_heads: int = 16
    head_dim: int = 128


SHAPES = (Shape("decode", 64, 1), Shape("verify, commit", 64, 4), Shape("prefill", 1, 8192))


def case(shape: Shape, kernels: str) -> Case:
    work, batch, tokens, heads, key_heads, dim = shape
    prefill = work == "prefill"
    select = functools.partial(gated_delta.select_chunks, dtype=jnp.bfloat16) if prefill else gated_delta.select
    choice = select(kernels, default_device(), key_dim=dim, value_dim=dim)
    grid = (batch * tokens // TILE, TILE) if prefill else (batch, tokens)
    pool = (batch, heads, dim, dim)

    def make(key: jax.Array) -> tuple[Any, jax.Array]:
        directions_key, values_key, gates_key, states_key = jax.random.split(key, 4)
        directions = jax.random.normal(directions_key, (2, *grid, key_heads, dim))
        queries, keys = directions / jnp.linalg.norm(directions, axis=-1, keepdims=True)
        values = jax.random.normal(values_key, (*grid, heads, dim))
        forget, beta = jax.random.uniform(gates_key, (2, *grid, heads))
        # The decay is slow enough for a state to outlast a tile, so that the check covers what tiles hand on.
        inputs = gated_delta.DeltaInputs(queries * dim**-0.5, keys, values, -0.05 * forget, beta)
        slots = jnp.arange(batch).repeat(grid[0] // batch)
        return (inputs, slots, jnp.zeros(grid[0], bool)), jax.random.normal(states_key, pool)

    def fold(backend: Backend, arguments: Any, states: jax.Array, call: int) -> tuple[jax.Array, jax.Array]:
        inputs, slots, fresh = arguments
        if prefill:
            return gated_delta.delta_rule_chunks(inputs, states, slots, fresh, backend=backend)
        step = functools.partial(gated_delta.delta_rule_step, slots=slots, fresh=fresh, backend=backend)
        outputs, states = step(inputs, states, store=work == "decode")
        if work == "verify, commit":  # the barrier keeps XLA from sharing work between the two
            outputs, inputs, states = lax.optimization_barrier((outputs, inputs, states))
            _, states = step(inputs, states, store=True)
        return outputs, states

    passes = 3 if work == "verify, commit" else 2  # reads and writes of each state
    return Case(
        shape._asdict(),
        choice.backend,
        make,
        step=functools.partial(fold, choice.backend),
        reference=functools.partial(fold, "plain"),
        max_error=2e-2 if prefill else 1e-4,  # the prefill kernel's products take bfloat16
        size=4 * (passes * math.prod(pool) + 2 * batch * tokens * (key_heads + heads) * dim),
        calls=6 if prefill else 24,
        common=2,
        peer=Peer("fla", shape._asdict()),
    )
