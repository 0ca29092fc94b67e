"""Clocks, and the device's memory bandwidth."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.core.devices import default_device


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def short_and_extra(short: Callable[[], Any], long: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """The median time of `short`, and of what `long` takes beyond it. The difference drops every fixed cost."""
    seconds(short)
    pairs = [(seconds(short), seconds(long)) for _ in range(repeats)]
    return statistics.median(first for first, _ in pairs), statistics.median(second - first for first, second in pairs)


def seconds_per_call(op: Callable[..., jax.Array], first: jax.Array, *others: Any, calls: int = 40) -> float:
    """Times an op whose result can be its next first argument, as a chain of calls inside one program."""

    @functools.partial(jax.jit, static_argnums=0)
    def chain(count: int, first: jax.Array, others: Any) -> jax.Array:
        for _ in range(count):
            first, others = lax.optimization_barrier((op(first, *others), others))
        return first

    seconds(lambda: chain(2 + calls, first, others))
    return short_and_extra(lambda: chain(2, first, others), lambda: chain(2 + calls, first, others), 7)[1] / calls


@functools.cache
def read_bandwidth() -> float:
    """Bytes per second, reading an array far larger than any cache."""
    if default_device().platform == "cpu":  # where a matrix-vector product streams faster than a sum
        matrix = jnp.full((16384, 8192), 1e-4, jnp.float32)
        return matrix.nbytes / seconds_per_call(lambda x, m: m @ x[:8192], matrix[:, 0], matrix, calls=4)
    data = jax.random.normal(jax.random.key(0, impl="rbg"), (2**29,), jnp.float32)
    return data.nbytes / seconds_per_call(lambda s, x: jnp.maximum(x, s).sum() * 1e-20, data[0], data, calls=10)
