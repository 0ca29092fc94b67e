"""Starts the next product's weight on its way to the L2 cache as a product ends, so that the memory never rests."""

import math
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from kernels_pallas import hopper

# What the memory delivers between one kernel's last load and the next one's first.
AHEAD_BYTES, GEMV_AHEAD_BYTES = 5 * 2**20, 4 * 2**20
PIECE = (16, 256)  # of the weight, in one prefetch
LATE_SHARE = 0.1  # of a GEMV's blocks, which prefetch


def in_pieces(weight: jax.Array | None) -> jax.Array | None:
    """None for one too small or too odd to prefetch."""
    return None if weight is None or weight.size % math.prod(PIECE) else weight.reshape(-1, *PIECE)


def prefetch(upcoming: Any, block: jax.Array, blocks: int) -> None:
    """A block's share of the weight's first rows, in a kernel whose blocks all run at once."""
    pl.loop(block, _count(upcoming, AHEAD_BYTES), step=blocks)(lambda piece: plgpu.async_prefetch(upcoming.at[piece]))


def prefetch_if_late(upcoming: Any, block: jax.Array, blocks: int, interpret: bool) -> None:
    """For a GEMV. The card starts its blocks in order, so the last few end as the memory falls idle."""
    late = min(blocks, max(hopper.multiprocessors(), int(LATE_SHARE * blocks)))

    @pl.when(block >= blocks - late)
    def _() -> None:
        @pl.loop(block - (blocks - late), _count(upcoming, GEMV_AHEAD_BYTES), step=late)
        def _(piece: jax.Array) -> None:
            if interpret:
                plgpu.async_prefetch(upcoming.at[piece])
            else:
                _prefetch_by_address(upcoming, piece)


def _count(upcoming: Any, most_bytes: int) -> int:
    return min(most_bytes // _piece_bytes(upcoming), upcoming.shape[0])


def _piece_bytes(upcoming: Any) -> int:
    return math.prod(PIECE) * upcoming.dtype.itemsize


def _prefetch_by_address(upcoming: Any, piece: jax.Array) -> None:
    """Pallas's own needs a descriptor, which a kernel this short would have to wait for."""
    instruction = f"cp.async.bulk.prefetch.L2.global [$0], {_piece_bytes(upcoming)};"

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT(())))
    def start(_: Any, pieces: Any, piece: Any) -> None:
        own = mgpu.memref_slice(pieces, arith.index_cast(ir.IndexType.get(), piece.registers.item()))
        address = mgpu.utils.memref_ptr(own)
        with mgpu.single_thread():
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [address], instruction, "l", has_side_effects=True)

    start(upcoming, piece)
