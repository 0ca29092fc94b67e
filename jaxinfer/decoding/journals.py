"""Lets a loop of decoding steps store its recurrent states only every few steps.

The journals live only inside the loop. Whatever comes after it sees the same cache as if each step had stored them.
"""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.cache.groups import Cache
from jaxinfer.decoding.passes import Pass
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.recurrent import RecurrentMixer
from jaxinfer.sampling.row_state import RowState
from kernels_pallas.gated_delta import Journal, empty_journal, flush_row

PERIOD = 4  # steps from one store to the next. Longer journals would cost the kernel a third of its thread blocks
MIN_ROWS = 16  # with fewer, a step waits for latencies and not for the states' bytes


@struct.dataclass
class Journals:
    by_layer: dict[int, Journal]
    lengths: Int[Array, " rows"] | None  # None if no layer keeps one

    @staticmethod
    def start(model: Model, rows: RowState, ctx: StepContext) -> "Journals":
        """A step with drafts has a pass of its own to commit them, which keeps no journal."""
        count, num_drafts = rows.drafts.shape
        mixers = {
            index: layer.mixer
            for index, layer in enumerate(model.layers)
            if isinstance(layer.mixer, RecurrentMixer) and ctx.backend(layer.mixer.op) != "plain"
        }
        if num_drafts or count < MIN_ROWS or not mixers:
            return Journals({}, None)
        by_layer = {index: empty_journal(count, each.split.heads.local, PERIOD - 1) for index, each in mixers.items()}
        return Journals(by_layer, jnp.zeros(count, jnp.int32))

    def for_step(self, step: Int[Array, ""], max_steps: Any) -> dict[int, Journal]:
        """A row that has stopped never starts again, so all that take this step have taken all before it."""
        length = step[None] % PERIOD
        flushes = ((length == PERIOD - 1) | (step == max_steps - 1)).astype(jnp.int32)
        return {index: each._replace(length=length, flushes=flushes) for index, each in self.by_layer.items()}

    def after(self, given: dict[int, Journal], done: Pass) -> "Journals":
        if self.lengths is None:
            return self
        *_, length, flushes = cast(Any, next(iter(given.values())))
        lengths = jnp.where(done.ctx.tiles.count > 0, (length + 1) * (1 - flushes), self.lengths)
        return Journals({index: done.views[index].pending for index in given}, lengths)

    def flush(self, cache: Cache) -> Cache:
        """Stores the states of the rows that stopped between two stores."""
        if (lengths := self.lengths) is None:
            return cache
        (rows,) = jnp.nonzero(lengths, size=len(lengths))

        def flush_one(nth: jax.Array, cache: Cache) -> Cache:
            row, groups = rows[nth], {}
            for name, group in cache.groups.items():
                pools, place = dict(group.pools), (row, group.blocks.table[row, 0], lengths[row])
                for index in sorted(pools.keys() & self.by_layer.keys()):
                    states = flush_row(pools[index]["states"], self.by_layer[index], *place)
                    pools[index] = pools[index] | {"states": states}
                groups[name] = dataclasses.replace(group, pools=pools)
            return dataclasses.replace(cache, groups=groups)

        return lax.fori_loop(0, jnp.count_nonzero(lengths), flush_one, cache)
