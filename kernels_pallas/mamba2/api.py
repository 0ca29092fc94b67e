"""The entry point of Mamba2's decoding step, and the choice of its back end."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from kernels_pallas.backend import Backend, Choice, Portable, choose_if_suited
from kernels_pallas.gated_delta import DecodeRows, Journal
from kernels_pallas.mamba2.inputs import STATE_DIM, MixerWeights

MAX_GROUP = 8192  # channels under one norm, which stay in registers


def select(request: str, device: Any, *, head_dim: int, state_dim: int, group: int, whole_groups: bool) -> Choice:
    """`group` of a device's heads share B and C. Without `whole_groups`, it projects groups that it does not use."""
    obstacle = None
    if state_dim != STATE_DIM or head_dim % 16 or head_dim > STATE_DIM:
        obstacle = f"the kernel takes states of {STATE_DIM} and heads of a multiple of 16, up to that size"
        obstacle += f", not {state_dim} and {head_dim}"
    elif not whole_groups or not STATE_DIM <= group * head_dim <= MAX_GROUP:
        obstacle = f"the kernel needs each of a device's groups to have {STATE_DIM} to {MAX_GROUP} of its channels"
    return choose_if_suited("mamba2_mixer", request, device, obstacle, Portable())


@functools.partial(jax.jit, static_argnames=("step_limits", "eps", "store", "backend"))
def mix_tokens(
    projected: Float[Array, "rows width outputs"],
    weights: MixerWeights,
    states: Float[Array, "slots heads head_dim state_dim"],
    windows: Float[Array, "slots taps-1 channels"],
    rows: DecodeRows,
    journal: Journal | None = None,
    *,
    step_limits: tuple[float, float],
    eps: float | None,
    store: bool,
    backend: Backend,
) -> tuple[Float[Array, "rows width heads*head_dim"], jax.Array, jax.Array, Journal | None]:
    """The convolution, the recurrence, the gate and each group's norm. Returns the output, both pools and the journal.

    `projected` is the gate, then the convolution's channels, then the step size. With no `eps` the norm is left to the
    caller, and the output is in f32. Without `store` the pools are only read, which is how drafts are verified.
    A `journal` is for one token a row, which is stored.
    """
    from kernels_pallas.mamba2 import mosaic_gpu  # slow to import, and needs a recent JAX

    options = {"store": store, "interpret": backend == "interpret"}
    mixed, states, journal = mosaic_gpu.fold(projected, weights, states, windows, rows, journal, step_limits, **options)
    outputs, windows = mosaic_gpu.finish(projected, mixed, weights.norm, windows, rows, eps, **options)
    return outputs, states, windows, journal
