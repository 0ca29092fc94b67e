"""The entry points of the delta rule's decoding step and prefill, and the choice of their back ends."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import Backend, Choice, Portable, choose, choose_if_suited
from kernels_pallas.gated_delta import plain
from kernels_pallas.gated_delta.inputs import DIM, DecodeRows, DeltaInputs, Journal, MixerWeights


def select(request: str, device: Any, *, key_dim: int, value_dim: int) -> Choice:
    """The back end for these shapes on `device`. Raises if `request` names one that cannot run."""
    obstacle = None
    if key_dim not in (64, 128) or value_dim % 64:
        obstacle = f"the kernel takes keys of 64 or 128 and values in multiples of 64, not {key_dim} and {value_dim}"
    return choose("gated_delta_step", request, device, obstacle, Portable())


def select_chunks(request: str, device: Any, *, key_dim: int, value_dim: int, dtype: DTypeLike) -> Choice:
    obstacle = None
    if (key_dim, value_dim) != (DIM, DIM) or jnp.dtype(dtype) != jnp.bfloat16:
        found = f"{key_dim} and {value_dim} in {jnp.dtype(dtype).name}"
        obstacle = f"the kernel is for keys and values of {DIM} in bfloat16, not {found}"
    return choose_if_suited("gated_delta_chunks", request, device, obstacle)


def select_mixer(request: str, device: Any, *, key_dim: int, value_dim: int, group: int, whole_groups: bool) -> Choice:
    """`group` value heads read each key head. Without `whole_groups`, a device projects key heads it does not use."""
    obstacle = None
    if (key_dim, value_dim) != (DIM, DIM):
        obstacle = f"the kernel is for keys and values of {DIM}, not {key_dim} and {value_dim}"
    elif group > 8 or not whole_groups:
        obstacle = "the kernel needs each of a device's key heads to have 1 to 8 of its value heads"
    return choose_if_suited("gated_delta_mixer", request, device, obstacle)


@functools.partial(jax.jit, static_argnames=("eps", "store", "emit", "backend"))
def mix_tokens(
    projected: Float[Array, "rows width outputs"],
    weights: MixerWeights,
    states: Float[Array, "slots heads value_dim key_dim"],
    windows: Float[Array, "slots taps-1 channels"],
    rows: DecodeRows,
    journal: Journal | None = None,
    *,
    eps: float,
    store: bool,
    emit: bool = True,
    backend: Backend,
) -> tuple[Float[Array, "rows width heads*value_dim"], jax.Array, jax.Array, Journal | None]:
    """The convolution, `delta_rule_step` and the gated norm as one kernel. Returns the output, and what it updates.

    `projected` is q, k and v, then the gate, the step size and the strength. The layer itself is the plain version.
    A `journal` is for one token a row, which is stored. Without `emit` the output is junk, which suits a commit.
    """
    from kernels_pallas.gated_delta import mosaic_gpu_decode

    return mosaic_gpu_decode.decode(
        projected,
        weights,
        states,
        windows,
        rows,
        journal,
        eps=eps,
        store=store,
        emit=emit,
        interpret=backend == "interpret",
    )


def takes_tiles(projected: jax.Array) -> bool:
    """Whether `convolve_tiles` and `norm_tiles` can share such tiles out over its threads."""
    return projected.shape[1] in (16, 32, 48, 64) and projected.shape[2] % 4 == 0


@functools.partial(jax.jit, static_argnames=("key_heads", "backend"))
def convolve_tiles(
    projected: Float[Array, "tiles width outputs"],
    before: Float[Array, "tiles taps-1 channels"],
    taps: Float[Array, "taps channels"],
    counts: Int[Array, " tiles"],
    *,
    key_heads: int,
    backend: Backend,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries, keys and values for the kernel of `delta_rule_chunks`, and zeros past each tile's count.

    It convolves the first channels of `projected`, applies SiLU and scales the directions. The layer itself is the
    plain version.
    """
    from kernels_pallas.gated_delta import mosaic_gpu_conv

    return mosaic_gpu_conv.convolve(projected, before, taps, counts, key_heads, interpret=backend == "interpret")


@functools.partial(jax.jit, static_argnames=("eps", "backend"))
def norm_tiles(
    mixed: Float[Array, "tiles width heads value_dim"],
    projected: Float[Array, "tiles width outputs"],
    weight: Float[Array, " value_dim"],
    *,
    eps: float,
    backend: Backend,
) -> Float[Array, "tiles width heads*value_dim"]:
    """Each head's RMS norm, times the SiLU of its gate in `projected`. The layer itself is the plain version."""
    from kernels_pallas.gated_delta import mosaic_gpu_norm

    return mosaic_gpu_norm.gated_norm(mixed, projected, weight, eps, interpret=backend == "interpret")


@functools.partial(jax.jit, static_argnames=("precision", "backend"))
def delta_rule_chunks(
    inputs: DeltaInputs,
    states: Float[Array, "slots heads value_dim key_dim"],
    slots: Int[Array, " tiles"],
    fresh: Bool[Array, " tiles"],
    *,
    precision: lax.Precision = lax.Precision.HIGHEST,
    backend: Backend = "plain",
) -> tuple[Float[Array, "tiles width heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    """Folds `[tiles, width]` tokens into a pool of states, tile after tile. Tiles that share a slot are adjacent.

    A `fresh` tile starts from zero whatever its slot holds. A tile in slot -1 starts from zero and stores nothing.
    `precision` is for the plain version: the kernel's products take bfloat16.
    """
    if backend == "plain":
        return plain.delta_rule_chunks(inputs, states, slots, fresh, precision=precision)
    from kernels_pallas.gated_delta import mosaic_gpu_chunks as kernel

    width = inputs.values.shape[1]
    padding = [(0, 0), (0, max(0, kernel.WIDTH - width))]
    padded = jax.tree.map(lambda x: jnp.pad(x, padding + [(0, 0)] * (x.ndim - 2)), inputs)
    outputs, states = kernel.chunks(padded, states, slots, fresh, interpret=backend == "interpret")
    return outputs[:, :width], states


@functools.partial(jax.jit, static_argnames=("store", "backend"))
def delta_rule_step(
    inputs: DeltaInputs,
    states: Float[Array, "slots heads value_dim key_dim"],
    slots: Int[Array, " rows"],
    fresh: Bool[Array, " rows"],
    *,
    store: bool = True,
    backend: Backend = "plain",
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    """Folds a few tokens per row, `[rows, width]`, into a pool of states. No two rows may share a slot.

    A `fresh` row starts from zero whatever its slot holds. A row in slot -1 starts from zero and stores nothing.
    Without `store` the pool is only read, which is how drafts are verified.
    """
    if backend == "plain":
        return plain.step(inputs, states, slots, fresh, store)
    from kernels_pallas.gated_delta import mosaic_gpu  # slow to import, and needs a recent JAX

    return mosaic_gpu.step(inputs, states, slots, fresh, store, interpret=backend == "interpret")
