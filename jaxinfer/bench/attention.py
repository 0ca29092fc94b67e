"""Times paged decode attention alone."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.timing import read_bandwidth, seconds_per_call
from jaxinfer.devices import check_fits, default_device
from jaxinfer.options import PAGE_SIZE
from kernels_pallas import paged_attention

MAX_ERROR = 1e-2  # two bfloat16 results differ by about 3e-3


class Shape(NamedTuple):
    batch: int
    context: int
    heads: int
    kv_heads: int
    head_dim: int


SHAPES = (
    Shape(64, 4096, 16, 4, 256),
    Shape(1, 131072, 16, 4, 256),
    Shape(64, 4096, 32, 8, 128),
    Shape(8, 8192, 16, 2, 256),
)


def measure(shape: Shape, kernels: str) -> dict[str, Any]:
    """Random bfloat16 data in shuffled pages. The result is checked against the plain version before it is timed."""
    device, num_pages = default_device(), shape.batch * shape.context // PAGE_SIZE
    choice = paged_attention.select(kernels, device, dtype=jnp.bfloat16, head_dim=shape.head_dim, page_size=PAGE_SIZE)
    size = 2 * 2 * shape.batch * shape.context * shape.kv_heads * shape.head_dim
    check_fits("The attention benchmark", 4 * size, [device], "Run it on a larger device.")
    query_key, page_key = jax.random.split(jax.random.key(0, impl="rbg"))
    pages = jax.random.normal(page_key, (num_pages, 2, shape.kv_heads, PAGE_SIZE, shape.head_dim), jnp.bfloat16)
    arguments = (
        jax.random.normal(query_key, (shape.batch, 1, shape.heads, shape.head_dim), jnp.bfloat16),
        pages.view(paged_attention.storage_dtype(jnp.bfloat16, device.platform)),
        jnp.asarray(np.random.default_rng(0).permutation(num_pages).reshape(shape.batch, -1), jnp.int32),
        jnp.full((shape.batch, 1), shape.context - 1, jnp.int32),
    )

    def attend(backend: Any, *arguments: jax.Array) -> jax.Array:
        return paged_attention.paged_attention(*arguments, backend=backend)[0]

    got, expected = (np.asarray(attend(backend, *arguments), np.float32) for backend in (choice.backend, "plain"))
    error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
    if not error < MAX_ERROR:
        raise RuntimeError(f"{choice} differs from the plain version by {error:.1e} on {shape}.")
    calls = 2 if device.platform == "cpu" else 40
    time = seconds_per_call(functools.partial(attend, choice.backend), *arguments, calls=calls)
    return shape._asdict() | {
        "backend": choice.backend,
        "time_us": time * 1e6,
        "tb_per_s": size / time / 1e12,
        "floor_share": size / read_bandwidth() / time,
        "error": error,
    }
