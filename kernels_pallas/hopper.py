"""What the Mosaic GPU kernels share. Importing it is slow, and needs a recent JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

SXM_MULTIPROCESSORS = 132
WARP, WARPGROUP = 32, 128  # threads
WGMMA_ROWS = 64  # the fixed height of a warpgroup's product

# For arithmetic along the rows of a [16 m, 32 n] matrix. Eight lanes share a row, in runs of four, so a vector along it
# takes half the registers that it would in wgmma's layout, and sums still stay inside a warp.
ROW_RUNS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def multiprocessors() -> int:
    """Of the card in use: PCIe cards, the H20 and MIG slices have fewer than the SXM one, which stands in for none."""
    gpus = (device for device in jax.local_devices() if device.platform == "gpu")
    return min((device.core_count for device in gpus), default=SXM_MULTIPROCESSORS)


def has_bulk_copies() -> bool:
    """Whether the card in use has the TMA, which came with Hopper. Before it, each thread copies a share."""
    gpus = (device for device in jax.local_devices() if device.platform == "gpu")
    return all(float(device.compute_capability) >= 9 for device in gpus)


def start_copy(source: Any, target: Any, ready: Any) -> None:
    """To shared memory. `ready` is a barrier, or None on a card with no bulk copies."""
    if ready is None:
        plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
    else:
        plgpu.copy_gmem_to_smem(source, target, ready)


def swizzled(shape: tuple[int, ...], dtype: Any, row_bytes: int = 128) -> Any:
    tiling = plgpu.TilingTransform((8, 8 * row_bytes // jax.dtypes.itemsize_bits(dtype)))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(row_bytes)))


def tiled_by(columns: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """Any multiple of `columns`, a power of two from 8 up, can be copied out of it. Wider tiles copy faster."""
    row_bytes = min(128, columns * jnp.dtype(dtype).itemsize)
    if row_bytes >= 32:  # the narrowest swizzle
        return swizzled(shape, dtype, row_bytes)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, columns)),))


def load_vector(ref: Any, most_per_load: int = 4) -> jax.Array:
    """In f32, spread over the warpgroup. If its size is only a multiple of 32, each warp holds all of it."""
    (size,) = ref.shape
    if size % WARPGROUP:
        layout = plgpu.Layout.TILED(
            plgpu.Tiling(((WARP,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
        )
    else:
        layout = plgpu.Layout.WG_STRIDED((size,), math.gcd(most_per_load, size // WARPGROUP))
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def load_pieces(ref: Any, most_per_load: int = 4) -> list[jax.Array]:
    """`load_vector` for any size from a warpgroup's up. What is left over comes in a second piece, which overlaps."""
    return [load_vector(ref.at[piece], most_per_load) for piece in _pieces(ref.shape[0])]


def store_pieces(ref: Any, pieces: list[jax.Array]) -> None:
    for piece, values in zip(_pieces(ref.shape[0]), pieces, strict=True):
        ref[piece] = values.astype(ref.dtype)


def dot_pieces(left: list[jax.Array], right: list[jax.Array], size: int) -> jax.Array:
    """Over the `size` entries that `load_pieces` gave, each counted once."""
    total = (left[0] * right[0]).sum()
    if size % WARPGROUP:
        place = plgpu.layout_cast(lax.iota(jnp.int32, WARPGROUP), plgpu.Layout.WG_STRIDED((WARPGROUP,), 1))
        total += jnp.where(place >= -size % WARPGROUP, left[1] * right[1], 0).sum()
    return total


def _pieces(size: int) -> list[slice]:
    return [slice(0, size - size % WARPGROUP), *[slice(size - WARPGROUP, size)] * bool(size % WARPGROUP)]


def load_narrow(ref: Any, optimized: bool = True) -> jax.Array:
    """A tile of 8 or 4 bits, in wgmma's layout. Each thread loads a whole word, and neighbours then swap parts."""
    is_narrowest = jax.dtypes.itemsize_bits(ref.dtype) == 4
    layout = plgpu.Layout.WGMMA_UPCAST_4X if is_narrowest else plgpu.Layout.WGMMA_UPCAST_2X
    tile = plgpu.load(ref, layout=layout, optimized=optimized)
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)


def widened(tile: jax.Array, dtype: Any) -> jax.Array:
    """Hopper converts FP8 only to float16."""
    return (tile.astype(jnp.float16) if tile.dtype == jnp.float8_e4m3fn else tile).astype(dtype)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Lays a vector along `axis` of a `ROW_RUNS` matrix, and repeats it along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), ROW_RUNS)


def load_spread(ref: Any, shape: tuple[int, int], axis: int) -> jax.Array:
    """In f32."""
    return spread(plgpu.load(ref, layout=ROW_RUNS.reduce(1 - axis), optimized=False).astype(jnp.float32), shape, axis)


def sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def silu(x: jax.Array) -> jax.Array:
    return x * sigmoid(x)


def activate(x: jax.Array, name: str) -> jax.Array:
    """GELU's tanh form is x times a sigmoid, as SiLU is."""
    argument = math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x) if name == "gelu_tanh" else x
    return x / (1 + jnp.exp(-argument))


def softplus(x: jax.Array) -> jax.Array:
    """Mosaic has no log1p, and for a small e, log(1 + e) would lose the digits that a slow decay depends on."""
    e = jnp.exp(jnp.minimum(x, -x))
    return jnp.maximum(x, 0) + jnp.where(e < 1e-2, e * (1 - e * (0.5 - e / 3)), jnp.log(1 + e))


def store_transposed(smem: Any, tile: jax.Array) -> None:
    smem.transpose((1, 0))[...] = plgpu.layout_cast(tile.astype(smem.dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def pad_rows(x: jax.Array, interpret: bool) -> jax.Array:
    """Makes the last axis but one fit for `padded_rows`.

    Up to 8 rows need nothing on the card, where a copy fills up a single tile with zeros and cuts it short again.
    """
    rows = x.shape[-2]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -rows % 8), (0, 0)]) if rows > 8 or interpret else x


def padded_rows(count: int, traced: jax.Array, first: int = 0) -> Any:
    """`count` rows from `first` on. A static slice may not reach past the last row, so its start is made traced."""
    return pl.ds(pl.multiple_of(first + 0 * traced, 8), count)


def options(interpret: bool, *, infer_layouts: bool = False, **compiler_params: Any) -> dict[str, Any]:
    """Inferring layouts makes a kernel slower to lower, and the compilation cache does not spare that."""
    semantics = plgpu.LoweringSemantics.Warpgroup if infer_layouts else plgpu.LoweringSemantics.Lane
    return {
        "compiler_params": plgpu.CompilerParams(lowering_semantics=semantics, **compiler_params),
        "interpret": plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    }
