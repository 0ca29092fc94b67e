"""The cases of paged attention: random bfloat16 data in shuffled pages."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.cases import Case, Peer
from jaxinfer.cache.options import PAGE_SIZE
from jaxinfer.core.devices import default_device
from kernels_pallas import paged_attention
from kernels_pallas.backend import Backend

MAX_ERROR = 1e-2  # two bfloat16 results differ by about 3e-3
TILE = 64  # queries, in a prefill
ROTARY_DIM = 64  # of a latent entry


class Shape(NamedTuple):
    batch: int
    context: int
    heads: int
    kv_heads: int
    head_dim: int
    ragged: bool = False  # lengths spread evenly from one page to `context`


DECODE_SHAPES = (
    Shape(64, 4096, 16, 4, 256),
    Shape(1, 131072, 16, 4, 256),
    Shape(64, 4096, 32, 8, 128),
    Shape(8, 8192, 16, 2, 256),
    Shape(64, 8192, 16, 4, 256, ragged=True),
)
PREFILL_SHAPES = (Shape(1, 8192, 16, 4, 256), Shape(1, 8192, 32, 8, 128))
# gpt-oss and Gemma 3 12B, each with its window.
SLIDING_SHAPES = tuple(
    (Shape(batch, 4100, *heads), window)
    for heads, window in (((64, 8, 64), 128), ((16, 8, 256), 1024))
    for batch in (64, 1)
)
# DeepSeek-V3 on one of 8 devices, GLM-4.7-Flash, and DeepSeek-V3 whole. An entry is a latent and a rotary key.
LATENT_SHAPES = (*(Shape(64, 4096, heads, 1, 576) for heads in (16, 20, 128)), Shape(1, 1024, 20, 1, 576))


def decode_case(shape: Shape, kernels: str, fp8: bool = False) -> Case:
    spread = np.linspace(PAGE_SIZE if shape.ragged else shape.context, shape.context, shape.batch, dtype=int)
    lengths = np.random.default_rng(0).permutation(spread)
    case = _case(shape, kernels, lengths, lengths[:, None] - 1, fp8)
    return dataclasses.replace(
        case, peer=Peer("flashinfer", {"lengths": lengths.tolist(), "page_size": PAGE_SIZE, **_heads(shape)})
    )


def prefill_case(shape: Shape, kernels: str) -> Case:
    batch, context, heads, _, head_dim, _ = shape
    case = _case(shape, kernels, np.full(batch, context), np.tile(np.arange(context).reshape(-1, TILE), (batch, 1)))
    return dataclasses.replace(
        case,
        size=case.size + 2 * 2 * batch * context * heads * head_dim,  # the queries and the outputs
        calls=6,
        flops=2 * batch * context**2 * heads * head_dim,  # two products, over the causal half
        peer=Peer("cudnn", {"batch": batch, "context": context, **_heads(shape)}),
    )


def sliding_case(shape_and_window: tuple[Shape, int], kernels: str) -> Case:
    shape, window = shape_and_window
    lengths = np.full(shape.batch, shape.context)
    case = _case(shape, kernels, lengths, lengths[:, None] - 1, window=window)
    return dataclasses.replace(case, shape=case.shape | {"window": window})


def latent_case(shape: Shape, kernels: str, fp8: bool = False) -> Case:
    lengths, value_dim = np.full(shape.batch, shape.context), shape.head_dim - ROTARY_DIM
    case = _case(shape, kernels, lengths, lengths[:, None] - 1, fp8, latent_dim=value_dim)
    return dataclasses.replace(case, flops=2 * int(lengths.sum()) * shape.heads * (shape.head_dim + value_dim))


def _case(
    shape: Shape,
    kernels: str,
    lengths: np.ndarray,
    positions: np.ndarray,
    fp8: bool = False,
    *,
    window: int | None = None,
    latent_dim: int | None = None,
) -> Case:
    """`positions` is `[tiles, width]`, with the same number of tiles for each sequence."""
    device = default_device()
    shapes: Any = {"dtype": jnp.bfloat16, "page_size": PAGE_SIZE}
    if latent_dim:
        choice = paged_attention.select_latent(kernels, device, latent_dim=latent_dim, rotary_dim=ROTARY_DIM, **shapes)
    elif window:
        choice = paged_attention.select_sliding(kernels, device, head_dim=shape.head_dim, **shapes)
    else:
        choice = paged_attention.select(kernels, device, head_dim=shape.head_dim, fp8=fp8, **shapes)
    halves = 1 if latent_dim else 2
    cached = jnp.dtype(jnp.float8_e4m3fn if fp8 else jnp.bfloat16)
    used = np.arange(0, shape.context, PAGE_SIZE) < lengths[:, None]
    tokens_read = np.minimum(lengths, window or shape.context)
    used &= np.arange(0, shape.context, PAGE_SIZE) + PAGE_SIZE > (lengths - tokens_read)[:, None]
    table, num_pages = np.full(used.shape, -1), int(used.sum())
    table[used] = np.random.default_rng(0).permutation(num_pages)

    def make(key: jax.Array) -> tuple[Any, None]:
        query_key, page_key = jax.random.split(key)
        pages = jax.random.normal(
            page_key, (num_pages, halves, shape.kv_heads, PAGE_SIZE, shape.head_dim), jnp.bfloat16
        )
        return (
            jax.random.normal(query_key, (*positions.shape, shape.heads, shape.head_dim), jnp.bfloat16),
            pages.astype(cached).view(paged_attention.storage_dtype(cached, device.platform)),
            jnp.asarray(table.repeat(len(positions) // shape.batch, axis=0), jnp.int32),
            jnp.asarray(positions, jnp.int32),
        ), None

    def attend(backend: Backend, inputs: Any, state: None, call: int) -> tuple[jax.Array, None]:
        return paged_attention.paged_attention(*inputs, window=window, value_dim=latent_dim, backend=backend)[0], None

    return Case(
        shape._asdict(),
        choice.backend,
        make,
        step=functools.partial(attend, choice.backend),
        reference=functools.partial(attend, "plain"),
        max_error=MAX_ERROR,
        size=halves * cached.itemsize * int(tokens_read.sum()) * shape.kv_heads * shape.head_dim,
        calls=24,
        common=2,
    )


def _heads(shape: Shape) -> dict[str, int]:
    return {"heads": shape.heads, "kv_heads": shape.kv_heads, "head_dim": shape.head_dim}
