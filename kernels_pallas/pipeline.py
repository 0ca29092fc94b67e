"""The loop of a large product on Hopper, in Mosaic GPU. Importing it is slow, and needs a recent JAX.

One warpgroup, the producer, fills a ring of stages in shared memory. Each of two consumers multiplies half of a stage's
rows. The ring runs on from one tile into the next, so `done` counts the steps of all the tiles before.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.hopper import WGMMA_ROWS

CONSUMERS, STAGES = 2, 4
HEIGHT, DEPTH = CONSUMERS * WGMMA_ROWS, 64  # rows and inputs in a stage
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


class Pipeline(NamedTuple):
    row_smem: Any  # [STAGES, HEIGHT, DEPTH]
    weight_smem: Any  # [STAGES, outputs, DEPTH]
    ready: Any  # a barrier for each stage, at which its copies arrive
    free: Any  # and one at which its consumers do

    def run(self, warpgroup: jax.Array, produce: Callable[[], jax.Array], consume: Callable[[], Any]) -> None:
        """`produce` returns the number of all its steps."""

        def producer() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            # A block must outlast the arrivals at its barriers, which may come from another in its cluster.
            pl.loop(0, jnp.minimum(produce(), STAGES))(lambda stage: plgpu.barrier_wait(self.free.at[stage]))

        def consumer() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            consume()

        lax.cond(warpgroup == CONSUMERS, producer, consumer)

    def fill(self, done: jax.Array, steps: Any, fetch: Callable[[jax.Array, Any], None]) -> None:
        """`fetch` takes a stage and a slice of the inputs."""

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage, inputs = lax.rem(done + step, STAGES), pl.ds(step * DEPTH, DEPTH)
            pl.when(done + step >= STAGES)(lambda: plgpu.barrier_wait(self.free.at[stage]))
            fetch(stage, inputs)

    def multiply(self, done: jax.Array, steps: Any, warpgroup: jax.Array) -> jax.Array:
        """A consumer's sums, `[WGMMA_ROWS, outputs]`."""

        def add_up(total: Any) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(done + step, STAGES)
                plgpu.barrier_wait(self.ready.at[stage])
                own = self.row_smem.at[stage, pl.ds(warpgroup * WGMMA_ROWS, WGMMA_ROWS)]
                plgpu.wgmma(total, own, self.weight_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # so that one product is always under way
                pl.when(step > 0)(lambda: self._release(done, step - 1))

            return total[...]

        sums = pl.run_scoped(add_up, plgpu.ACC((WGMMA_ROWS, self.weight_smem.shape[1]), jnp.float32))
        pl.when(steps > 0)(lambda: self._release(done, steps - 1))
        return sums

    def skip(self, done: jax.Array, steps: jax.Array) -> None:
        """For a consumer with no rows in this tile."""

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            plgpu.barrier_wait(self.ready.at[lax.rem(done + step, STAGES)])
            self._release(done, step)

    def _release(self, done: jax.Array, step: Any) -> None:
        plgpu.barrier_arrive(self.free.at[lax.rem(done + step, STAGES)])
