"""The cases of grouped matmul, with the experts of Qwen3.5-35B-A3B and even, random routing."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.cases import Case
from jaxinfer.core.devices import default_device
from kernels_pallas import grouped_matmul
from kernels_pallas.backend import Backend
from kernels_pallas.projection import linear_by_expert

EXPERTS_PER_TOKEN = 8
ROUTINGS = 8  # that calls take in turn, or the few matrices that one token needs would stay in the L2 cache


class Shape(NamedTuple):
    rows: int
    experts: int = 256
    inputs: int = 2048
    outputs: int = 1024
    by_choice: bool = False  # as a model multiplies so few rows: unsorted, each by its own expert


SHAPES = (Shape(8, by_choice=True), Shape(8), Shape(512), Shape(4096), Shape(65536))


def case(shape: Shape, kernels: str) -> Case:
    rows, experts, inputs, outputs, by_choice = shape
    choice = grouped_matmul.select(kernels, default_device(), dtype=jnp.bfloat16, inputs=inputs, outputs=outputs)
    routings = group_sizes(rows, experts)

    def make(key: jax.Array) -> tuple[Any, None]:
        rows_key, matrices_key = jax.random.split(key)
        return (
            jax.random.normal(rows_key, (rows, inputs), jnp.bfloat16),
            jax.random.normal(matrices_key, (experts, outputs, inputs), jnp.bfloat16),
            [jnp.asarray(np.arange(experts).repeat(sizes)[None] if by_choice else sizes) for sizes in routings],
        ), None

    def multiply(backend: Backend, arguments: Any, state: None, call: int) -> tuple[jax.Array, None]:
        rows, matrices, routings = arguments
        if by_choice:
            return linear_by_expert(rows[None], matrices, routings[call % ROUTINGS], backend=backend), None
        return grouped_matmul.grouped_matmul(rows, matrices, routings[call % ROUTINGS], backend=backend), None

    return Case(
        shape._asdict(),
        choice.backend,
        make,
        step=functools.partial(multiply, choice.backend),
        reference=functools.partial(multiply, "plain"),
        max_error=1e-2,
        size=2 * (int(np.count_nonzero(routings[0])) * inputs * outputs + rows * (inputs + outputs)),
        calls=4 * ROUTINGS if rows < experts else ROUTINGS,
        flops=2 * rows * inputs * outputs,
    )


def group_sizes(rows: int, experts: int) -> list[np.ndarray]:
    """One draw of sizes, dealt to other experts in each routing. With few rows, no two routings share an expert."""
    rng = np.random.default_rng(0)
    chosen = rng.random((-(-rows // EXPERTS_PER_TOKEN), experts)).argsort(axis=1)[:, :EXPERTS_PER_TOKEN]
    sizes, order = np.sort(np.bincount(chosen.ravel()[:rows], minlength=experts)), rng.permutation(experts)
    return [np.roll(sizes, turn * experts // ROUTINGS)[order] for turn in range(ROUTINGS)]
