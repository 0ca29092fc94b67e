"""The two ways in which a thread block of the projection's kernel gets its tokens, with or without their norm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection import mosaic_gpu_norm
from kernels_pallas.projection.inputs import AddNorm
from kernels_pallas.projection.launch import Launch


class Source(NamedTuple):
    """Where a block's tokens come from."""

    x: Any  # [shares, rows, inputs]
    share: Any
    rows: Any  # a slice, padded to wgmma's width
    inputs: Any  # the slice that is this block's
    norm: AddNorm | None
    norm_refs: Any  # its update, its weight and the output for the updated `x`


class TokenTiles:
    """They arrive a tile at a time, beside the weight's. A step's `columns` count from the first of all the inputs."""

    def __init__(self, source: Source, x_smem: Any, ready: Any, norm_smems: Any) -> None:
        self.source, self.x_smem, self.ready, norm = source, x_smem, ready, source.norm
        self.fused = norm and mosaic_gpu_norm.Norm(norm.factor, norm.offset, *source.norm_refs, *norm_smems)

    @staticmethod
    def scratch_types(x: Any, norm: AddNorm | None, launch: Launch, width: int, run: int) -> list[Any]:
        return [
            hopper.tiled_by(run, (launch.stages, width, launch.depth), x.dtype),
            plgpu.Barrier(num_arrivals=1 + mosaic_gpu_norm.COPIES * bool(norm), num_barriers=launch.stages),
            norm and mosaic_gpu_norm.scratch_types(launch.stages, width, launch.depth, x.dtype, norm.weight.dtype),
        ]

    def fetch(self, columns: Any, stage: Any) -> None:
        (x, share, rows, *_), ready = self.source, self.ready.at[stage]
        plgpu.copy_gmem_to_smem(x.at[share, rows, columns], self.x_smem.at[stage], ready)
        if self.fused:
            self.fused.fetch(rows, columns, stage, ready)

    def start(self, stores: Any) -> Any:
        """The squares so far."""
        return self.fused and self.fused.no_squares()

    def take(self, columns: Any, stage: Any, squares: Any, stores: Any) -> tuple[Any, Any]:
        """A step's tokens, and the squares with theirs. One block `stores` those columns of the updated `x`."""
        plgpu.barrier_wait(self.ready.at[stage])
        if self.fused:
            squares += self.fused.add_and_scale(self.x_smem.at[stage], self.source.rows, columns, stage, stores)
        return self.x_smem.at[stage], squares

    def sum_squares(self, squares: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """In the shape of the product's sums, so that a cluster adds it up as one more of them."""
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(squares.sum(axis=0), shape, [1]), plgpu.Layout.WGMMA)


class OneToken:
    """A block reads all its inputs while the weight's first tiles are on their way. It has `TokenTiles`' methods."""

    def __init__(self, source: Source, x_smem: Any) -> None:
        self.source, self.x_smem = source, x_smem

    @staticmethod
    def scratch_types(x: Any, norm: AddNorm | None, launch: Launch, width: int, run: int) -> list[Any]:
        return [plgpu.SMEM((x.shape[2] // launch.splits,), x.dtype)]

    def fetch(self, columns: Any, stage: Any) -> None:
        """They are all there."""

    def start(self, stores: Any) -> Any:
        x, share, _, inputs, norm, norm_refs = self.source
        if not norm:
            return hopper.store_pieces(self.x_smem, hopper.load_pieces(x.at[share, 0, inputs], 8))
        wide, (update, weight, totals) = hopper.load_vector(x.at[share, 0, inputs], 8), norm_refs
        scale = norm.offset + hopper.load_vector(weight.at[inputs], 8)
        total = (wide + norm.factor * hopper.load_vector(update.at[0, 0, inputs], 8)).astype(x.dtype)

        @pl.when(stores)
        def store() -> None:
            totals[0, 0, inputs] = total

        wide = total.astype(jnp.float32)
        squares = (wide * wide).sum()
        self.x_smem[...] = (wide * scale).astype(x.dtype)
        return squares

    def take(self, columns: Any, stage: Any, squares: Any, stores: Any) -> tuple[Any, Any]:
        first = pl.multiple_of(columns.start - self.source.inputs.start, columns.size)
        return self.x_smem.at[pl.ds(first, columns.size)], squares

    def sum_squares(self, squares: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, squares), plgpu.Layout.WGMMA)
