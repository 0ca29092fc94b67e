"""Paged attention for many tiles of 64 tokens on Hopper GPUs, in Mosaic GPU.

A job is one tile and two query heads that share a KV head. One thread block stays on each multiprocessor and works
through its jobs with three warpgroups: a producer that streams keys and values into shared memory, and a consumer
for each head. Sharing the stream halves the traffic from L2. Queries and outputs move in the model's own layout.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.backend import interprets_warpgroups
from kernels_pallas.paged_attention import mosaic_gpu_steps as steps
from kernels_pallas.paged_attention.mosaic_gpu_steps import KEYS, ROWS, accumulate, across

CONSUMERS = 2
STAGES = 2
OUTPUT_COLUMNS = 128  # staged at a time: at 256, whole rows do not fit in shared memory
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 232, 40  # per thread; the three warpgroups start with 168 each

# The weighted values before the last step scored, that step's weights, the largest score and the sum of weights.
_Softmax = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


class _Ring(NamedTuple):
    """Keys or values on their way from the producer to the consumers."""

    smem: Any  # [STAGES, step_keys, dim]
    ready: Any
    free: Any


class _Job(NamedTuple):
    tile: jax.Array
    head_pair: jax.Array  # among all of the tile's
    pairs: int  # per KV head
    num_keys: jax.Array
    steps: jax.Array  # at least 1: an empty tile takes one step, wholly masked
    first_masked: jax.Array  # every row sees all the keys of earlier steps

    # Derived at each use: held in registers they crowd the loop at 256, and ptxas then drops its overlap.
    @property
    def kv_head(self) -> jax.Array:
        return lax.div(self.head_pair, self.pairs)

    @property
    def pair(self) -> jax.Array:
        """Within the KV head's group."""
        return lax.rem(self.head_pair, self.pairs)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """Deals the jobs to the blocks, heaviest first and back and forth, which evens out the blocks' totals."""

    order: Any  # [tiles], lightest first
    fewest_visible: Any  # [tiles]
    most_visible: Any  # [tiles]
    kv_heads: int
    pairs: int
    step_keys: int
    blocks: int
    block: jax.Array

    def rounds(self) -> jax.Array:
        """How many jobs this block has."""
        jobs = self.order.shape[0] * self.kv_heads * self.pairs
        full = jnp.int32(jobs // self.blocks)
        return full + (self._index(full) < jobs).astype(jnp.int32)

    def job(self, round_: jax.Array) -> _Job:
        index = self._index(round_)
        tile = self.order[self.order.shape[0] - 1 - lax.div(index, self.kv_heads * self.pairs)]
        num_keys = self.most_visible[tile]
        return _Job(
            tile,
            head_pair=lax.rem(index, self.kv_heads * self.pairs),
            pairs=self.pairs,
            num_keys=num_keys,
            steps=jnp.maximum(lax.div(num_keys + (self.step_keys - 1), self.step_keys), 1),
            first_masked=lax.div(self.fewest_visible[tile], self.step_keys),
        )

    def _index(self, round_: jax.Array) -> jax.Array:
        return round_ * self.blocks + jnp.where(lax.rem(round_, 2) == 0, self.block, self.blocks - 1 - self.block)


def suits(shape: tuple[int, ...], kv_heads: int, scale: float, interpret: bool) -> bool:
    """Whether this kernel takes queries of that shape, and beats the general one on them."""
    tiles, width, heads, dim = shape
    if dim not in (64, 128, 256) or (interpret and not interprets_warpgroups(CONSUMERS + 1)):
        return False
    fills_card = 2 * tiles * heads > hopper.multiprocessors()  # or else splitting the keys is faster
    return width == ROWS and heads > kv_heads and fills_card and scale > 0  # maxima are taken before scaling


def attend(
    queries: Float[Array, "tiles width heads dim"],
    pages: Float[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles width"],
    scale: float,
    *,
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "tiles width heads dim"], Float[Array, "tiles width heads"]]:
    """Each query attends to the first `visible` tokens in its tile's pages, or to the last `window` of those."""
    tiles, _, heads, dim = queries.shape
    kv_heads, dtype = pages.shape[2], queries.dtype
    pairs = pl.cdiv(heads // kv_heads, CONSUMERS)
    blocks = min(hopper.multiprocessors(), tiles * kv_heads * pairs)
    copies = 1 if dim == 256 else 2  # of KEYS keys each, per step: as many as the registers allow
    ring = _Ring(
        hopper.swizzled((STAGES, copies * KEYS, dim), dtype),
        ready=plgpu.Barrier(num_arrivals=copies, num_barriers=STAGES),
        free=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES),
    )
    most_visible = visible.max(axis=1)
    _, order = lax.sort_key_val(most_visible, jnp.arange(tiles, dtype=jnp.int32))
    output, lse = plgpu.kernel(
        functools.partial(_kernel, pairs=pairs, blocks=blocks, scale=scale, window=window, interpret=interpret),
        out_type=(jax.ShapeDtypeStruct(queries.shape, dtype), jax.ShapeDtypeStruct((tiles, heads, ROWS), jnp.float32)),
        scratch_types={
            "query_smem": hopper.swizzled((CONSUMERS, ROWS, dim), dtype),
            "output_smem": hopper.swizzled((CONSUMERS, ROWS, min(dim, OUTPUT_COLUMNS)), dtype),
            "keys": ring,
            "values": ring,
            "queries_ready": plgpu.Barrier(num_barriers=CONSUMERS),
            "last_values_loaded": plgpu.Barrier(num_arrivals=copies),
            "turn": plgpu.Barrier(num_barriers=CONSUMERS),
        },
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="paged_attention_prefill",
        **hopper.options(interpret, approx_math=True, reduction_scratch_bytes=0),
    )(queries, pages, table, visible, order, visible.min(axis=1), most_visible, sinks)
    return output, lse.swapaxes(1, 2)


def _kernel(
    queries: Any,
    pages: Any,
    table: Any,
    visible: Any,
    order: Any,
    fewest_visible: Any,
    most_visible: Any,
    sinks: Any,
    outputs: Any,
    lses: Any,
    *,
    query_smem: Any,
    output_smem: Any,
    keys: _Ring,
    values: _Ring,
    queries_ready: Any,
    last_values_loaded: Any,
    turn: Any,
    pairs: int,
    blocks: int,
    scale: float,
    window: int | None,
    interpret: bool,
) -> None:
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    kv_heads = pages.shape[2]
    group = queries.shape[2] // kv_heads
    schedule = _Schedule(order, fewest_visible, most_visible, kv_heads, pairs, keys.smem.shape[1], blocks, block)
    rounds = schedule.rounds()

    # Both roles count the steps `done` in earlier jobs, so that the rings run on from one job into the next.
    @pl.when(warpgroup == CONSUMERS)
    def produce() -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")

        def run(round_: jax.Array, done: jax.Array) -> jax.Array:
            job = schedule.job(round_)
            _stream(job, done, pages, table, keys, values, last_values_loaded)
            return done + job.steps

        done = lax.fori_loop(0, rounds, run, jnp.int32(0))
        for stage in range(STAGES):  # every arrival must be awaited
            for ring in (keys, values):
                pl.when(stage < done)(functools.partial(plgpu.barrier_wait, ring.free.at[stage]))

    @pl.when(warpgroup < CONSUMERS)
    def consume() -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        rows = query_smem.at[warpgroup]
        turns = turn.at[warpgroup], turn.at[1 - warpgroup]

        def head_of(job: _Job) -> jax.Array:
            # In an odd group's last pair both consumers take the same head, and only the first stores it.
            return job.kv_head * group + jnp.minimum(job.pair * CONSUMERS + warpgroup, group - 1)

        def fetch_queries(round_: jax.Array) -> None:
            job = schedule.job(round_)
            plgpu.copy_gmem_to_smem(queries.at[job.tile, :, head_of(job)], rows, queries_ready.at[warpgroup])

        def run(round_: jax.Array, done: jax.Array) -> jax.Array:
            job = schedule.job(round_)
            row_limit = plgpu.load(visible.at[job.tile], layout=steps.PER_ROW, optimized=False)
            sink = None if sinks is None else steps.for_each_row(sinks[head_of(job)])
            plgpu.barrier_wait(queries_ready.at[warpgroup])
            weighted, weights, top, total = _score_all(
                job, done, rows, row_limit, sink, keys, values, turns, scale, window, interpret
            )
            pl.when(round_ + 1 < rounds)(lambda: fetch_queries(round_ + 1))

            stage = _stage(done + job.steps - 1)
            plgpu.barrier_wait(values.ready.at[stage])
            weighted = accumulate(weighted, weights, values.smem.at[stage], interpret)
            plgpu.barrier_arrive(values.free.at[stage])

            @pl.when(group % CONSUMERS == 0 or job.pair * CONSUMERS + warpgroup < group)
            def store() -> None:
                output = (weighted * across(steps.normaliser(total), weighted.shape[1])).astype(rows.dtype)
                _store(output, output_smem.at[warpgroup], outputs.at[job.tile, :, head_of(job)])
                lses[job.tile, head_of(job)] = steps.log_sum_exp(top, total)

            return done + job.steps

        fetch_queries(jnp.int32(0))
        pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(turn.at[0]))
        lax.fori_loop(0, rounds, run, jnp.int32(0))
        pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(turn.at[0]))
        plgpu.wait_smem_to_gmem(0)


def _stream(
    job: _Job, done: jax.Array, pages: Any, table: Any, keys: _Ring, values: _Ring, last_values_loaded: Any
) -> None:
    """Fetches a job's keys and values in the order of their use, which has the keys one step ahead."""
    step_keys, pieces_per_page = keys.smem.shape[1], pages.shape[3] // KEYS
    copies = step_keys // KEYS
    last_piece = lax.div(jnp.maximum(job.num_keys - 1, 0), KEYS)

    def source(half: int, piece: jax.Array) -> Any:
        piece = jnp.minimum(piece, last_piece)  # a step that overhangs the sequence repeats a piece, which is masked
        page = jnp.maximum(table[job.tile, lax.div(piece, pieces_per_page)], 0)
        return pages.at[page, half, job.kv_head, pl.ds(lax.rem(piece, pieces_per_page) * KEYS, KEYS)]

    def fetch(half: int, step: Any, loaded: Any = None) -> None:
        ring, stage = (keys, values)[half], _stage(done + step)
        sources = [source(half, step * copies + copy) for copy in range(copies)]
        pl.when(done + step >= STAGES)(lambda: plgpu.barrier_wait(ring.free.at[stage]))
        for copy in range(copies):
            target = ring.smem.at[stage, pl.ds(copy * KEYS, KEYS)]
            plgpu.copy_gmem_to_smem(sources[copy], target, ring.ready.at[stage] if loaded is None else loaded)

    fetch(0, 0)

    @pl.loop(1, job.steps)
    def _(step: jax.Array) -> None:
        fetch(0, step)
        fetch(1, step - 1)

    last = job.steps - 1
    used = job.num_keys - last * step_keys
    pl.when(used == step_keys)(lambda: fetch(1, last))

    @pl.when(used < step_keys)
    def clean_last_values() -> None:
        stage = _stage(done + last)
        fetch(1, last, last_values_loaded)
        plgpu.barrier_wait(last_values_loaded)
        for first in range(0, step_keys, KEYS):
            piece = values.smem.at[stage, pl.ds(first, KEYS)]
            pl.when(used - first < KEYS)(functools.partial(steps.zero_rows_from, piece, used - first))
        for _ in range(copies):
            plgpu.barrier_arrive(values.ready.at[stage])


def _score_all(
    job: _Job,
    done: jax.Array,
    rows: Any,
    row_limit: jax.Array,
    sink: jax.Array | None,
    keys: _Ring,
    values: _Ring,
    turns: tuple[Any, Any],
    scale: float,
    window: int | None,
    interpret: bool,
) -> _Softmax:
    """The online softmax over a job's steps, short of the last step's product with its values.

    Two things keep the tensor cores busy during a softmax: the previous step's product with its values runs beside
    it, and the consumers take turns to start their products.
    """
    _, step_keys, dim = keys.smem.shape
    my_turn, other_turn = turns
    to_log2 = scale * steps.LOG2_E

    def weigh(step: Any, scores: jax.Array, top: jax.Array, total: jax.Array, masked: bool) -> tuple[jax.Array, ...]:
        if masked:
            scores = steps.masked(scores, row_limit - step * step_keys, window)
        new_top = jnp.maximum(top, scores.max(axis=1) * to_log2)
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * to_log2 - across(new_top, step_keys))
        return weights, decay, new_top, total * decay + weights.sum(axis=1)

    def fold(step: jax.Array, softmax: _Softmax, masked: bool) -> _Softmax:
        stage, previous = _stage(done + step), _stage(done + step - 1)

        def run(score_accumulator: Any, value_accumulator: Any) -> _Softmax:
            weighted, weights, top, total = softmax
            plgpu.barrier_wait(keys.ready.at[stage])
            plgpu.barrier_wait(values.ready.at[previous])
            plgpu.barrier_wait(my_turn)
            if interpret:  # which cannot store to an accumulator
                weighted = accumulate(weighted, weights, values.smem.at[previous], interpret)
                plgpu.wgmma(score_accumulator, rows, keys.smem.at[stage].transpose((1, 0)))
            else:
                value_accumulator[...] = weighted
                plgpu.wgmma(score_accumulator, rows, keys.smem.at[stage].transpose((1, 0)))
                plgpu.wgmma(value_accumulator, weights, values.smem.at[previous])
            plgpu.barrier_arrive(other_turn)

            scores = plgpu.wgmma_accumulator_load(score_accumulator, wait_n=0 if interpret else 1)
            plgpu.barrier_arrive(keys.free.at[stage])
            # The barrier keeps the softmax ahead of the wait for the second product.
            weights, decay, top, total = lax.optimization_barrier(weigh(step, scores, top, total, masked))
            weighted = weighted if interpret else value_accumulator[...]
            plgpu.barrier_arrive(values.free.at[previous])
            return weighted * across(decay, dim), weights.astype(rows.dtype), top, total

        return pl.run_scoped(run, plgpu.ACC((ROWS, step_keys), jnp.float32), plgpu.ACC((ROWS, dim), jnp.float32))

    stage = _stage(done)
    plgpu.barrier_wait(keys.ready.at[stage])
    scores = steps.matmul((rows, keys.smem.at[stage].transpose((1, 0))))
    plgpu.barrier_arrive(keys.free.at[stage])
    weights, _, top, total = weigh(0, scores, *steps.start_softmax(sink), masked=True)

    softmax = steps.zeros(dim), weights.astype(rows.dtype), top, total
    if window:  # which masks the first steps too
        return lax.fori_loop(1, job.steps, functools.partial(fold, masked=True), softmax)
    first_masked = jnp.maximum(job.first_masked, 1)
    softmax = lax.fori_loop(1, first_masked, functools.partial(fold, masked=False), softmax)
    return lax.fori_loop(first_masked, job.steps, functools.partial(fold, masked=True), softmax)


def _store(output: jax.Array, staged: Any, target: Any) -> None:
    """Leaves the last copy in flight."""
    columns = staged.shape[1]
    for column in range(0, output.shape[1], columns):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staged[...] = output[:, column : column + columns]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, target.at[:, pl.ds(column, columns)])


def _stage(step: jax.Array) -> jax.Array:
    return step & (STAGES - 1)
