"""The residual addition and RMS norm, done inside the projection that follows them.

Every thread block adds and scales each tile of inputs as it arrives, while the weights are still on their way. The
division by the root mean square is the same for all inputs, so it waits for the sums. Tiles are `[inputs, tokens]`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper


class NormSettings(NamedTuple):
    factor: float
    eps: float
    offset: float


class NormRefs(NamedTuple):
    update: Any  # [1, rows, inputs]
    weight: Any  # [inputs]
    total: Any  # [1, rows, inputs], an output
    update_smem: Any
    weight_smem: Any
    total_smem: Any


COPIES = 2  # in `fetch`


def scratch_types(stages: int, width: int, depth: int, dtype: Any, weight_dtype: Any) -> list[Any]:
    return [
        hopper.swizzled((stages, width, depth), dtype),
        plgpu.SMEM((stages, depth), weight_dtype),
        hopper.swizzled((width, depth), dtype),
    ]


def fetch(refs: NormRefs, tokens: Any, columns: Any, stage: Any, ready: Any) -> None:
    plgpu.copy_gmem_to_smem(refs.update.at[0, tokens, columns], refs.update_smem.at[stage], ready)
    plgpu.copy_gmem_to_smem(refs.weight.at[columns], refs.weight_smem.at[stage], ready)


def add_and_scale(
    refs: NormRefs, settings: NormSettings, stream_smem: Any, stage: Any, place: tuple[Any, Any], stores: jax.Array
) -> jax.Array:
    """Replaces the tile of the stream, and returns the squares of the sum. The one block that `stores` it does so."""
    total = (_load(stream_smem) + settings.factor * _load(refs.update_smem.at[stage])).astype(stream_smem.dtype)
    weight = plgpu.load(refs.weight_smem.at[stage], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    scale = lax.broadcast_in_dim(settings.offset + weight.astype(jnp.float32), total.shape, [0])
    wide = total.astype(jnp.float32)
    _store(stream_smem, wide * scale)

    @pl.when(stores)
    def _() -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        _store(refs.total_smem, total)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(refs.total_smem, refs.total.at[0, *place])

    plgpu.commit_smem()
    return wide * wide


def _load(smem: Any) -> jax.Array:
    tile = plgpu.load(smem.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA).astype(jnp.float32)


def _store(smem: Any, tile: jax.Array) -> None:
    smem.transpose((1, 0))[...] = plgpu.layout_cast(tile.astype(smem.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
