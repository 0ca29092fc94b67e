"""The entry point of attention with no cache: cuDNN's where the GPU has it, and plain JAX elsewhere."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.whole_attention import plain
from kernels_pallas.whole_attention.transforms import with_fast_gradient

CUDNN_BLOCK = 64  # it refuses some lengths, and takes every multiple of this


def whole_attention(
    queries: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    positions: Int[Array, "batch length"],
    *,
    scale: float,
    packed: bool,
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch length heads dim"]:
    """If a row is `packed`, a sequence starts at each position 0. Otherwise the positions are the columns.

    A head's sink is a score that joins the softmax and has no value.
    """
    if window and window < keys.shape[1]:
        positions, packed = plain.within(window, positions), True  # cuDNN then gets a mask
    reference = functools.partial(plain.attend, scale=scale, sinks=sinks)
    if sinks is not None or not suits_cudnn(jax.local_devices()[0], queries.dtype, queries.shape[-1]):
        return reference(queries, keys, values, positions)
    cudnn = functools.partial(_cudnn, scale=scale, packed=packed)
    fast = functools.partial(lax.platform_dependent, cuda=cudnn, default=reference)  # a model may lie on the CPU
    return with_fast_gradient(fast, reference)(queries, keys, values, positions)


def suits_cudnn(device: Any, dtype: Any, head_dim: int) -> bool:
    if "cuda" not in device.client.platform_version or (capability := float(device.compute_capability)) < 8:
        return False
    return dtype in (jnp.bfloat16, jnp.float16) and head_dim % 8 == 0 and head_dim <= (256 if capability == 9 else 128)


def _cudnn(
    queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, *, scale: float, packed: bool
) -> jax.Array:
    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % CUDNN_BLOCK)] + [(0, 0)] * (x.ndim - 2))

    q, k, v, seen = map(padded, (queries, keys, values, positions))
    length = seen.shape[1]
    mask = plain.is_visible(jnp.arange(length)[:, None], seen[:, None, :, None], length) if packed else None
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=True, implementation="cudnn")
    return mixed[:, : queries.shape[1]]
