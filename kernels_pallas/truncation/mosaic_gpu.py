"""Top-k and top-p for Hopper GPUs, in Mosaic GPU. Its searches need no round trip to the host.

A thread block takes a row, and deals its tokens to 1,024 lanes, which keep their best few as candidates. A token's gap
is how far it lies below the best. Each filter bisects for its gap, and weighs a guess over the candidates, in
registers. Only a guess that reaches the nearest token that a lane dropped needs another pass over the row.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.truncation.inputs import INFINITY_BITS, Column, Filters, Logits

LANES = (8, hopper.WARPGROUP)  # lines of the row, and the tokens in a line
KEPT = 4  # by each lane, which mostly covers the best 500 tokens
CHUNK_LINES = 64  # in one copy
STAGES = 4

_LARGEST = float(jnp.finfo(jnp.float32).max)
_Carry = TypeVar("_Carry")


class _Row(NamedTuple):
    logits: Any  # [lines, tokens in a line]
    smem: Any  # [stages, CHUNK_LINES, tokens in a line]
    ready: Any

    def fold(self, function: Callable[[_Carry, jax.Array], _Carry], carry: _Carry) -> _Carry:
        """Over the whole row, a token for each lane at a time."""
        lines, stages = self.logits.shape[0], self.smem.shape[0]
        chunks, repeated = pl.cdiv(lines, CHUNK_LINES), -lines % CHUNK_LINES  # the last chunk overlaps

        def fetch(chunk: jax.Array, stage: jax.Array) -> None:
            source = self.logits.at[pl.ds(jnp.minimum(chunk * CHUNK_LINES, lines - CHUNK_LINES), CHUNK_LINES)]
            plgpu.copy_gmem_to_smem(source, self.smem.at[stage], self.ready.at[stage])

        def fold_chunk(chunk: jax.Array, carry: _Carry) -> _Carry:
            stage = lax.rem(chunk, stages)
            plgpu.barrier_wait(self.ready.at[stage])
            if repeated:

                @pl.when(chunk == chunks - 1)
                def _() -> None:
                    self.smem[stage, :repeated] = _full(-jnp.inf, (repeated, LANES[1]))

            for line in range(0, CHUNK_LINES, LANES[0]):
                tokens = plgpu.load(self.smem.at[stage, line : line + LANES[0]], layout=_layout(LANES), optimized=False)
                carry = function(carry, tokens)
            plgpu.commit_smem()  # orders this stage's reads before its refill
            pl.when(chunk + stages < chunks)(lambda: fetch(chunk + stages, stage))
            return carry

        pl.loop(0, stages)(lambda stage: fetch(stage, stage))
        return lax.fori_loop(0, chunks, fold_chunk, carry)


def best_and_cut(logits: Logits, filters: Filters, *, interpret: bool) -> tuple[Column, Column]:
    """See `api.best_and_cut`."""
    rows, vocab = logits.shape
    lines = max(CHUNK_LINES, pl.cdiv(vocab, LANES[1]))
    stages = min(STAGES, pl.cdiv(lines, CHUNK_LINES))
    padded = jnp.pad(logits.astype(jnp.float32), ((0, 0), (0, lines * LANES[1] - vocab)), constant_values=-jnp.inf)
    best, gap = plgpu.kernel(
        _kernel,
        out_type=(jax.ShapeDtypeStruct((rows, 1), jnp.float32),) * 2,
        scratch_types=[plgpu.SMEM((stages, CHUNK_LINES, LANES[1]), jnp.float32), plgpu.Barrier(num_barriers=stages)],
        grid=(rows,),
        grid_names=("row",),
        kernel_name="truncation",
        **hopper.options(interpret, approx_math=True),
    )(padded.reshape(rows, lines, -1), filters)
    return best, gap / filters.temperature  # divided here, so that it rounds as the tokens' depths do


def _kernel(logits: Any, filters: Filters, bests: Any, gaps: Any, smem: Any, ready: Any) -> None:
    index = lax.axis_index("row")
    row = _Row(logits.at[index], smem, ready)
    temperature, top_k, top_p = (each[index, 0] for each in filters)
    *candidates, dropped = row.fold(_insert, [_full(-jnp.inf, LANES)] * (KEPT + 1))
    best = candidates[0].max()
    edge = _bits(jnp.abs(best - dropped.max()))

    def weigh(rate: jax.Array, cut: jax.Array) -> jax.Array:
        """The sum of exp(-rate * gap) down to `cut`. At a rate of 0 it is a count."""
        widest = jnp.minimum(_float(cut), _LARGEST)

        def add(total: jax.Array, tokens: jax.Array) -> jax.Array:
            gap = best - tokens
            return total + jnp.where(gap <= widest, jnp.exp(-rate * gap), 0.0)

        zero = _full(0.0, LANES)
        return lax.cond(cut < edge, lambda: functools.reduce(add, candidates, zero), lambda: row.fold(add, zero)).sum()

    def least_cut(rate: jax.Array, target: jax.Array, most: jax.Array) -> jax.Array:
        def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            low, high = bounds
            # The first guess settles whether the candidates suffice.
            guess = jnp.where((low < edge) & (edge <= high), edge - 1, low + lax.div(high - low, 2))
            reached = weigh(rate, guess) >= target
            return jnp.where(reached, low, guess + 1), jnp.where(reached, guess, high)

        return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve, (jnp.int32(0), most))[1]

    none, rate = jnp.int32(INFINITY_BITS), jnp.minimum(1 / temperature, _LARGEST)
    k_cut = lax.cond(top_k > 0, lambda: least_cut(jnp.float32(0), top_k.astype(jnp.float32), none), lambda: none)
    cut = lax.cond(top_p < 1, lambda: least_cut(rate, top_p * weigh(rate, k_cut), k_cut), lambda: k_cut)
    bests[index, 0], gaps[index, 0] = best, _float(cut)


def _insert(largest: list[jax.Array], tokens: jax.Array) -> list[jax.Array]:
    """Into each lane's largest logits, which are in descending order."""
    updated = []
    for held in largest:
        updated.append(jnp.maximum(held, tokens))
        tokens = jnp.minimum(held, tokens)
    return updated


def _layout(shape: tuple[int, int]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, 4 if shape == LANES else 1)


def _full(value: float, shape: tuple[int, int]) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), _layout(shape))


def _bits(gap: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(gap, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
