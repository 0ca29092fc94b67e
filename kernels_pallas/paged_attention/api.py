"""The entry point of paged attention, and the choice of its back end."""

import functools
from collections.abc import Callable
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
    Portable,
    choose,
    choose_if_suited,
    half_precision_obstacle,
    interprets_warpgroups,
    refusal,
)
from kernels_pallas.paged_attention import plain
from kernels_pallas.paged_attention.inputs import HeadNorms, LatentWeights, Sections, Turn
from kernels_pallas.paged_attention.layout import UNSPLIT, TokenSplit, find_slots, holds_fp8, page_dtype, skip_to_window
from kernels_pallas.paged_attention.merge import merge_sinks

HEAD_DIMS = (64, 96, 128, 256, 512)
LATENT_DIM, ROTARY_DIM = 512, 64
MAX_PREPARED_TOKENS = 2**16 - 1  # in `prepare_heads`, whose tokens lie along the second axis of CUDA's grid
MAX_JOINT_NORM_TOKENS = 64  # for a norm over all heads in `prepare_heads`, where each head reads all the others
MAX_LATENT_QUERIES = 160  # tokens times heads, for `prepare_latents`, which reads a head's matrix once for each

_SHARED_HEADS = "the kernel needs dcp=1, and a device that uses all the KV heads that it projects"
_FP8_CACHE = "the portable kernel does not take an FP8 cache"
_Result = tuple[jax.Array, jax.Array]  # the output and the log-sum-exp


def select(request: str, device: Any, *, dtype: DTypeLike, head_dim: int, page_size: int, fp8: bool = False) -> Choice:
    """The back end for these shapes on `device`. Raises if `request` names one that cannot run."""
    if request in TPU_REQUESTS:
        if fp8:
            raise refusal("paged_attention", request, "the TPU kernel does not read an FP8 cache")
        return _select_tpu(request, device, dtype, head_dim, page_size)
    obstacle = _head_obstacle(head_dim) or _page_obstacle(dtype, page_size)
    return choose("paged_attention", request, device, obstacle, _portable(head_dim, fp8))


def _portable(head_dim: int, fp8: bool) -> Portable:
    obstacle = f"the portable kernel takes head sizes up to 256, not {head_dim}" if head_dim > 256 else None
    return Portable("portable", _FP8_CACHE if fp8 else obstacle)


def _head_obstacle(head_dim: int) -> str | None:
    if head_dim in HEAD_DIMS:
        return None
    return f"the kernel takes head sizes {', '.join(map(str, HEAD_DIMS[:-1]))} and {HEAD_DIMS[-1]}, not {head_dim}"


def _page_obstacle(dtype: DTypeLike, page_size: int) -> str | None:
    if page_size % 64:
        return f"the kernel takes a page_size that is a multiple of 64, not {page_size}"
    return half_precision_obstacle(dtype)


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


def select_sliding(
    request: str, device: Any, *, dtype: DTypeLike, head_dim: int, page_size: int, fp8: bool = False
) -> Choice:
    """Layers with a window are an op of their own, since their heads may differ, and the TPU kernel takes none."""
    obstacle = _head_obstacle(head_dim) or _page_obstacle(dtype, page_size)
    return choose_if_suited("sliding_attention", request, device, obstacle, _portable(head_dim, fp8))


def select_latent(
    request: str, device: Any, *, dtype: DTypeLike, latent_dim: int, rotary_dim: int, page_size: int
) -> Choice:
    obstacle = _latent_obstacle(latent_dim, rotary_dim) or _page_obstacle(dtype, page_size)
    if request == "interpret" and not interprets_warpgroups(3):
        obstacle = obstacle or "the interpreter needs jax_num_cpu_devices of 4 or more for this kernel's warpgroups"
    return choose_if_suited("latent_attention", request, device, obstacle)


def _latent_obstacle(latent_dim: int, rotary_dim: int) -> str | None:
    if (latent_dim, rotary_dim) == (LATENT_DIM, ROTARY_DIM):
        return None
    return (
        f"the kernel takes a latent of {LATENT_DIM} and a rotary key of {ROTARY_DIM}, not {latent_dim} and {rotary_dim}"
    )


def select_inputs(
    request: str,
    device: Any,
    *,
    dtype: DTypeLike,
    head_dim: int,
    own_heads: bool,
    rotary_dim: int = 0,
    unusual: str | None = None,
    fp8: bool = False,
) -> Choice:
    """With `own_heads`, a device projects just the heads that it attends with, and holds all of their tokens.

    `unusual` names a step that the layer takes beside those of `prepare_heads`.
    """
    obstacle = _head_obstacle(head_dim) or _rotary_obstacle(head_dim, rotary_dim) or half_precision_obstacle(dtype)
    if unusual:
        obstacle = f"the kernel does not take {unusual}"
    portable = Portable(obstacle=_FP8_CACHE if fp8 else None)
    return choose_if_suited("attention_inputs", request, device, obstacle if own_heads else _SHARED_HEADS, portable)


def _rotary_obstacle(head_dim: int, rotary_dim: int) -> str | None:
    """Small heads are read from shared memory in aligned runs of four, also where a dimension's partner is read."""
    if head_dim % 128 == 0 or rotary_dim % 8 == 0:
        return None
    return f"in heads of {head_dim}, the kernel turns a multiple of 8 dimensions, not {rotary_dim}"


def select_latent_inputs(
    request: str, device: Any, *, dtype: DTypeLike, latent_dim: int, rotary_dim: int, content_dim: int, own_heads: bool
) -> Choice:
    obstacle = _latent_obstacle(latent_dim, rotary_dim) or half_precision_obstacle(dtype)
    if content_dim % 16 or content_dim > 256:
        obstacle = f"the kernel takes keys with a multiple of 16 other dimensions, up to 256, not {content_dim}"
    return choose_if_suited("attention_inputs", request, device, obstacle if own_heads else _SHARED_HEADS)


@functools.partial(jax.jit, static_argnames=("heads", "eps", "offset", "sections", "value_norm", "backend"))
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
    sections: Sections = "qkv",
    value_norm: bool = False,
    backend: Backend,
) -> tuple[Float[Array, "tiles width heads dim"], Shaped[Array, "pages 2 kv_heads page_size dim"]]:
    """The heads' RMS norms, the rotary embedding and `write_pages` as one kernel. Returns the queries and the pages.

    `projected` is the queries, each with any gate after it, then any keys and values. With `value_norm`, each value
    gets an RMS norm with no weight. The layer itself is the plain version.
    """
    if obstacle := _rotary_obstacle(pages.shape[-1], 2 * turn.cos.shape[-1]):
        raise ValueError(f"Use the layer's plain version: {obstacle}.")
    from kernels_pallas.paged_attention import mosaic_gpu_inputs

    layer = mosaic_gpu_inputs.Layer(heads, eps, offset, sections, value_norm)
    kernel = functools.partial(mosaic_gpu_inputs.prepare, norms=norms, layer=layer, interpret=backend == "interpret")
    return _by_token(kernel, pages, table, positions, projected=projected, turn=turn)


@functools.partial(jax.jit, static_argnames=("eps", "interleaved", "backend"))
def prepare_latents(
    queries: Float[Array, "tiles width heads head_dim"],
    projected: Float[Array, "tiles width outputs"],
    weights: LatentWeights,
    turn: Turn,
    pages: Shaped[Array, "pages 1 1 page_size dim"],
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles width"],
    *,
    eps: float,
    interleaved: bool,
    backend: Backend,
) -> tuple[Float[Array, "tiles width padded_heads dim"], Shaped[Array, "pages 1 1 page_size dim"]]:
    """`prepare_heads` for latent attention, which also takes the queries through the keys' matrix.

    `projected` ends with the latent and the rotary key. A lone token's queries are followed by junk up to a multiple of
    8 heads, since the attention kernel would otherwise need a launch to pad them.
    """
    from kernels_pallas.paged_attention import mosaic_gpu_latent_inputs

    _, width, heads, _ = queries.shape
    options: Any = {"eps": eps, "interleaved": interleaved, "padded_heads": heads + -heads % 8 * (width == 1)}
    kernel = functools.partial(
        mosaic_gpu_latent_inputs.prepare, weights=weights, interpret=backend == "interpret", **options
    )
    return _by_token(kernel, pages, table, positions, queries=queries, projected=projected, turn=turn)


def _by_token(
    kernel: Callable[..., _Result], pages: jax.Array, table: jax.Array, positions: jax.Array, **tiled: Any
) -> tuple[jax.Array, jax.Array]:
    """Calls a kernel that writes to the pages, with the tiles' tokens along one axis."""
    slots = jnp.stack(find_slots(pages, table, positions, UNSPLIT, 0)).reshape(2, -1)
    flat = jax.tree.map(lambda x: x.reshape(positions.size, *x.shape[2:]), tiled)
    pool = lax.bitcast_convert_type(pages, page_dtype(pages, flat["projected"].dtype))
    queries, pool = kernel(pages=pool, slots=slots, **flat)
    return queries.reshape(*positions.shape, *queries.shape[1:]), lax.bitcast_convert_type(pool, pages.dtype)


@functools.partial(jax.jit, static_argnames=("scale", "window", "value_dim", "split", "backend"))
def paged_attention(
    queries: Float[Array, "tiles width heads dim"],
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    positions: Int[Array, "tiles width"],
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
    value_dim: int | None = None,
    split: TokenSplit = UNSPLIT,
    rank: ArrayLike = 0,
    backend: Backend = "plain",
) -> tuple[Float[Array, "tiles width heads value_dim"], Float[Array, "tiles width heads"]]:
    """Attends from each query to the tokens that `rank` holds at global positions up to the query's own.

    A tile is a run of queries from one sequence, whose keys and values are already in `pages`. Returns the output
    and the f32 log-sum-exp of the scores. A query that sees nothing, such as padding at position -1, gives (0, -inf).

    With a `window`, a query sees only so many tokens, its own included, and the pages before them may be missing.
    A head's sink is one more score in its softmax and its log-sum-exp, on rank 0. In a pool of latents, the first
    `value_dim` columns of an entry are its value.
    """
    dim, is_latent, is_tpu = queries.shape[-1], pages.shape[1] == 1, backend in ("mosaic_tpu", "tpu_interpret")
    scale, value_dim = dim**-0.5 if scale is None else scale, value_dim or dim
    if window and split.size > 1:
        raise ValueError("A window needs all of a sequence's tokens on one rank.")
    if (is_tpu and (window or is_latent)) or (is_latent and backend != "plain" and (window or sinks is not None)):
        raise ValueError("The TPU kernel takes no window or latents, and the kernel for latents no window or sinks.")
    if is_latent and backend != "plain" and (obstacle := _latent_obstacle(value_dim, dim - value_dim)):
        raise ValueError(f"Use the plain back end: {obstacle}.")

    # A rank's tokens are stored in order, so the causal mask is a count per query and no back end knows of DCP.
    visible = split.count_on_rank(positions + 1, rank)
    if window:
        table, visible = skip_to_window(table, visible, window, pages.shape[3])
    if sinks is not None:
        sinks = (sinks if split.size == 1 else jnp.where(rank == 0, sinks, -jnp.inf)).astype(jnp.float32)
    arguments = queries, pages, table, visible, scale
    if is_tpu:
        from kernels_pallas.paged_attention import mosaic_tpu

        output, lse = _by_kv_head(mosaic_tpu.attend, *arguments, interpret=backend == "tpu_interpret")
    elif backend == "plain":
        output, lse = _by_kv_head(plain.attend, *arguments, window=window)
    elif backend in ("portable", "portable_interpret"):
        from kernels_pallas.paged_attention import mosaic_gpu_mma  # slow to import, and needs a recent JAX

        arguments = queries, lax.bitcast_convert_type(pages, queries.dtype), table, visible, scale
        options: Any = {"window": window, "sinks": sinks, "interpret": backend == "portable_interpret"}
        output, lse = _by_kv_head(mosaic_gpu_mma.attend, *arguments, **options)
        sinks = None
    else:
        output, lse = _on_hopper(*arguments, window=window, sinks=sinks, interpret=backend == "interpret")
        sinks = None  # these kernels have counted them
    output = output[..., :value_dim]
    return (output, lse) if sinks is None else merge_sinks(output, lse, sinks)


def _on_hopper(
    queries: jax.Array, pages: jax.Array, table: jax.Array, visible: jax.Array, scale: float, **options: Any
) -> _Result:
    # These are slow to import, and need a recent JAX.
    from kernels_pallas.paged_attention import mosaic_gpu, mosaic_gpu_latent, mosaic_gpu_prefill

    dtype, interpret = queries.dtype, options["interpret"]
    if holds_fp8(pages):  # which widens to float16 in one instruction, and to bfloat16 in four
        queries = queries.astype(jnp.float16)
    arguments = queries, lax.bitcast_convert_type(pages, page_dtype(pages, dtype)), table, visible, scale
    if pages.shape[1] == 1:
        output, lse = _by_kv_head(mosaic_gpu_latent.attend, *arguments, interpret=interpret)
    elif not holds_fp8(pages) and mosaic_gpu_prefill.suits(queries.shape, pages.shape[2], scale, interpret):
        output, lse = mosaic_gpu_prefill.attend(*arguments, **options)
    else:
        output, lse = _by_kv_head(mosaic_gpu.attend, *arguments, **options)
    return output.astype(dtype), lse


def _by_kv_head(
    attend: Callable[..., _Result],
    queries: jax.Array,
    pages: jax.Array,
    table: jax.Array,
    visible: jax.Array,
    scale: float,
    **options: Any,
) -> _Result:
    """Calls `attend` with a row for each token and each query head of a KV head."""
    tiles, width, heads, dim = queries.shape
    kv_heads = pages.shape[2]
    group = heads // kv_heads
    rows = queries.reshape(tiles, width, kv_heads, group, dim).swapaxes(1, 2).reshape(tiles, kv_heads, -1, dim)
    output, lse = attend(rows, pages, table, jnp.repeat(visible, group, axis=1), scale, **options)
    return (
        output.reshape(tiles, kv_heads, width, group, -1).swapaxes(1, 2).reshape(tiles, width, heads, -1),
        lse.reshape(tiles, kv_heads, width, group).swapaxes(1, 2).reshape(tiles, width, heads),
    )
