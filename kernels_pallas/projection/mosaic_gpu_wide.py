"""How the projection's kernel reads a matrix of 16-bit floats: wgmma takes it straight from shared memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection.launch import Launch
from kernels_pallas.projection.mosaic_gpu_tokens import TokenTiles


class WideReader:
    copies = 1  # in `fetch`
    tokens = TokenTiles

    def __init__(self, weight: jax.Array, launch: Launch, halves: int, width: int, interpret: bool) -> None:
        self.operand, self.launch, self.halves, self.width = weight, launch, halves, width
        self.run = launch.depth  # inputs in one product
        # wgmma's spare rows run on into the next tile. Their sums are dropped, but the interpreter would see a race.
        self.pitch = launch.padded if interpret else launch.height

    def scratch_types(self) -> Any:
        rows = (self.launch.stages * self.halves - 1) * self.pitch + self.launch.padded
        return hopper.swizzled((rows, self.launch.depth), self.operand.dtype)

    def fetch(self, weight: Any, source: tuple[Any, Any, Any], smem: Any, stage: Any, half: int, ready: Any) -> None:
        """`source` is the expert, its rows, and which run of `depth` inputs."""
        (expert, rows, block), depth = source, self.launch.depth
        target = self._tile(smem, stage, half, self.launch.height)
        plgpu.copy_gmem_to_smem(weight.at[expert, rows, pl.ds(block * depth, depth)], target, ready)

    def products(self, smem: Any, over_steps: Callable[..., Any]) -> tuple[list[jax.Array], Any]:
        """The sums of each half, and what else `over_steps(add_products, sums)` has gathered."""

        def accumulate(*totals: Any) -> tuple[list[jax.Array], Any]:
            def add_products(sums: None, stage: Any, x_smem: Any) -> None:
                for half, total in enumerate(totals):
                    plgpu.wgmma(total, self._tile(smem, stage, half, self.launch.padded), x_smem.transpose((1, 0)))
                plgpu.wgmma_wait(0)

            _, gathered = over_steps(add_products, None)
            return [total[...] for total in totals], gathered

        return pl.run_scoped(accumulate, *[plgpu.ACC((self.launch.padded, self.width), jnp.float32)] * self.halves)

    def _tile(self, smem: Any, stage: Any, half: int, size: int) -> Any:
        return smem.at[pl.ds(pl.multiple_of((stage * self.halves + half) * self.pitch, 8), size)]
