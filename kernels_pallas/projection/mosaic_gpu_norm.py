"""The residual addition and RMS norm, done inside the projection that follows them.

Every thread block adds and scales each tile of inputs as it arrives. The division by the root mean square is the same
for all inputs, so it waits for the sums. In registers a tile is `[inputs, tokens]`, to match those.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper

COPIES = 2  # in `Norm.fetch`


def scratch_types(stages: int, width: int, depth: int, dtype: Any, weight_dtype: Any) -> list[Any]:
    return [
        hopper.swizzled((stages, width, depth), dtype),
        plgpu.SMEM((stages, depth), weight_dtype),
        hopper.swizzled((width, depth), dtype),
    ]


class Norm(NamedTuple):
    """A thread block's view of it."""

    factor: float
    offset: float
    update: Any  # [1, rows, inputs]
    weight: Any  # [inputs]
    total: Any  # [1, rows, inputs], an output
    update_smem: Any
    weight_smem: Any
    total_smem: Any

    def fetch(self, tokens: Any, columns: Any, stage: Any, ready: Any) -> None:
        plgpu.copy_gmem_to_smem(self.update.at[0, tokens, columns], self.update_smem.at[stage], ready)
        plgpu.copy_gmem_to_smem(self.weight.at[columns], self.weight_smem.at[stage], ready)

    def no_squares(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.total_smem.shape[::-1], jnp.float32), plgpu.Layout.WGMMA)

    def add_and_scale(self, stream_smem: Any, tokens: Any, columns: Any, stage: Any, stores: Any) -> jax.Array:
        """Replaces a tile of the stream, and returns the squares of stream + update. One block `stores` that sum."""
        total = (_load(stream_smem) + self.factor * _load(self.update_smem.at[stage])).astype(stream_smem.dtype)
        weight = plgpu.load(self.weight_smem.at[stage], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        wide = total.astype(jnp.float32)
        hopper.store_transposed(
            stream_smem, wide * lax.broadcast_in_dim(self.offset + weight.astype(jnp.float32), total.shape, [0])
        )

        @pl.when(stores)
        def _() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            hopper.store_transposed(self.total_smem, total)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self.total_smem, self.total.at[0, tokens, columns])

        plgpu.commit_smem()
        return wide * wide


def _load(smem: Any) -> jax.Array:
    tile = plgpu.load(smem.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA).astype(jnp.float32)
