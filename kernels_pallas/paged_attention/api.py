"""The entry point of paged attention, and the choice of its back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas.backend import (
    TPU_REQUESTS,
    Backend,
    Choice,
    choose,
    choose_if_suited,
    half_precision_obstacle,
    refusal,
)
from kernels_pallas.paged_attention import plain
from kernels_pallas.paged_attention.inputs import HeadNorms, Turn
from kernels_pallas.paged_attention.layout import UNSPLIT, TokenSplit, find_slots, holds_fp8, page_dtype


def select(request: str, device: Any, *, dtype: DTypeLike, head_dim: int, page_size: int, fp8: bool = False) -> Choice:
    """The back end for these shapes on `device`. Raises if `request` names one that cannot run."""
    if request in TPU_REQUESTS:
        if fp8:
            raise refusal("paged_attention", request, "the TPU kernel does not read an FP8 cache")
        return _select_tpu(request, device, dtype, head_dim, page_size)
    obstacle = half_precision_obstacle(dtype)
    if head_dim not in (64, 128, 256):
        obstacle = f"the kernel takes head sizes 64, 128 and 256, not {head_dim}"
    elif page_size % 64:
        obstacle = f"the kernel takes a page_size that is a multiple of 64, not {page_size}"
    return choose("paged_attention", request, device, obstacle)


def _select_tpu(request: str, device: Any, dtype: DTypeLike, head_dim: int, page_size: int) -> Choice:
    if request == "tpu_interpret":
        return Choice("paged_attention", "tpu_interpret", "asked for")
    for holds, obstacle in (
        (device.platform == "tpu", f"the kernel needs a TPU, and the device is {device.device_kind}"),
        (jnp.dtype(dtype) != jnp.float16, "the kernel takes bfloat16 or float32"),
        (head_dim % 128 == 0, f"the kernel takes a head size that is a multiple of 128, not {head_dim}"),
        (page_size % 16 == 0, f"the kernel takes a page_size that is a multiple of 16, not {page_size}"),
    ):
        if not holds:
            raise refusal("paged_attention", request, obstacle)
    return Choice("paged_attention", "mosaic_tpu", "asked for; it has not yet been run on a TPU")


def select_sliding(request: str, device: Any) -> Choice:
    """Layers with a window are an op of their own, so that a model's other layers keep the kernel."""
    return choose_if_suited("sliding_attention", request, device, "the attention kernels take no window")


def select_latent(request: str, device: Any) -> Choice:
    return choose_if_suited("latent_attention", request, device, "the attention kernels take no latent pages")


def select_inputs(
    request: str, device: Any, *, dtype: DTypeLike, head_dim: int, own_heads: bool, unusual: str | None = None
) -> Choice:
    """With `own_heads`, a device projects just the heads that it attends with, and holds all of their tokens.

    `unusual` names a step that the layer takes beside those of `prepare_heads`.
    """
    obstacle = half_precision_obstacle(dtype)
    if head_dim not in (128, 256):
        obstacle = f"the kernel takes head sizes 128 and 256, not {head_dim}"
    elif not own_heads:
        obstacle = "the kernel needs dcp=1, and a device that uses all the KV heads that it projects"
    elif unusual:
        obstacle = f"the kernel does not take {unusual}"
    return choose_if_suited("attention_inputs", request, device, obstacle)


@functools.partial(jax.jit, static_argnames=("heads", "eps", "offset", "backend"))
def prepare_heads(
    projected: Float[Array, "tiles width outputs"],
    norms: HeadNorms | None,
    turn: Turn,
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles width"],
    *,
    heads: int,
    eps: float = 0.0,
    offset: float = 0.0,
    backend: Backend,
) -> tuple[Float[Array, "tiles width heads dim"], Shaped[Array, "pages 2 kv_heads page_size dim"]]:
    """The heads' RMS norms, the rotary embedding and `write_pages` as one kernel. Returns the queries and the pages.

    `projected` is the queries, each with any gate after it, then the keys and the values. The layer itself is the plain
    version.
    """
    from kernels_pallas.paged_attention import mosaic_gpu_inputs

    slots = jnp.stack(find_slots(pages, table, positions, UNSPLIT, 0)).reshape(2, -1)
    projected, turn = jax.tree.map(lambda x: x.reshape(positions.size, x.shape[-1]), (projected, turn))
    pool = lax.bitcast_convert_type(pages, page_dtype(pages, projected.dtype))
    queries, pool = mosaic_gpu_inputs.prepare(
        projected, norms, turn, pool, slots, heads=heads, eps=eps, offset=offset, interpret=backend == "interpret"
    )
    return queries.reshape(*positions.shape, heads, -1), lax.bitcast_convert_type(pool, pages.dtype)


@functools.partial(jax.jit, static_argnames=("scale", "window", "split", "backend"))
def paged_attention(
    queries: Float[Array, "tiles width heads dim"],
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles width"],
    *,
    scale: float | None = None,
    window: int | None = None,
    split: TokenSplit = UNSPLIT,
    rank: ArrayLike = 0,
    backend: Backend = "plain",
) -> tuple[Float[Array, "tiles width heads dim"], Float[Array, "tiles width heads"]]:
    """Attends from each query to the tokens that `rank` holds at global positions up to the query's own.

    A tile is a run of queries from one sequence, whose keys and values are already in `pages`. Returns the output
    and the f32 log-sum-exp of the scores. A query that sees nothing, such as padding at position -1, gives (0, -inf).

    With a `window`, a query sees only so many tokens, its own included, and the pages before them may be missing.
    """
    if window and (backend != "plain" or split.size > 1):
        raise ValueError("A window needs the plain back end, and all of a sequence's tokens on one rank.")
    if pages.shape[1] == 1 and backend != "plain":
        raise ValueError("Latent pages need the plain back end.")
    tiles, width, heads, dim = queries.shape
    kv_heads = pages.shape[2]
    group = heads // kv_heads
    scale = dim**-0.5 if scale is None else scale

    # A rank's tokens are stored in order, so the causal mask is a count per query and no back end knows of DCP.
    visible = split.count_on_rank(positions + 1, rank)
    attend: Any = functools.partial(plain.attend, window=window)
    if backend in ("mosaic_tpu", "tpu_interpret"):
        from kernels_pallas.paged_attention import mosaic_tpu

        attend = functools.partial(mosaic_tpu.attend, interpret=backend == "tpu_interpret")
    elif backend != "plain":
        # These are slow to import, and need a recent JAX.
        from kernels_pallas.paged_attention import mosaic_gpu, mosaic_gpu_prefill

        interpret = backend == "interpret"
        if not holds_fp8(pages) and mosaic_gpu_prefill.suits(tiles, width, heads, kv_heads, scale, interpret):
            return mosaic_gpu_prefill.attend(queries, pages, table, visible, scale, interpret=interpret)
        attend = functools.partial(mosaic_gpu.attend, interpret=interpret)

    rows = queries.reshape(tiles, width, kv_heads, group, dim).swapaxes(1, 2).reshape(tiles, kv_heads, -1, dim)
    output, lse = attend(rows, pages, table, jnp.repeat(visible, group, axis=1), scale)
    return (
        output.reshape(tiles, kv_heads, width, group, dim).swapaxes(1, 2).reshape(queries.shape),
        lse.reshape(tiles, kv_heads, width, group).swapaxes(1, 2).reshape(tiles, width, heads),
    )
