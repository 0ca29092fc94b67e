"""Paged attention for TPUs, in Pallas. It has been interpreted and lowered, and never run on a TPU.

A program takes a block of one KV head's query rows. The pool stays in HBM, and the pages that the rows can see are
copied in a span at a time, into two buffers by turns.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas.paged_attention.merge import LOWEST_SCORE

MAX_ROWS = 256
SUBLANES = 16  # rows in a register of 16-bit values
SPAN = 256  # keys in a step of the loop


def attend(
    queries: Float[Array, "tiles kv_heads rows dim"],
    pages: Shaped[Array, "pages 2 kv_heads page_size dim"],
    table: Int[Array, "tiles columns"],
    visible: Int[Array, "tiles rows"],
    scale: float,
    *,
    interpret: Any = False,
) -> tuple[Float[Array, "tiles kv_heads rows dim"], Float[Array, "tiles kv_heads rows"]]:
    """Each row attends to the first `visible` tokens in its tile's pages. `interpret` is `pallas_call`'s."""
    (tiles, kv_heads, rows, dim), page_size = queries.shape, pages.shape[3]
    block = min(MAX_ROWS, pl.cdiv(rows, SUBLANES) * SUBLANES)
    span_pages = min(max(1, SPAN // page_size), table.shape[1], 8)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -rows % block), (0, 0)))
    visible = jnp.pad(visible, ((0, 0), (0, -rows % block)))

    def row_block(columns: int) -> Any:
        return pl.BlockSpec((None, None, block, columns), lambda tile, head, part, _: (tile, head, part, 0))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(tiles, kv_heads, queries.shape[2] // block),
        in_specs=[
            # One row at a time: the whole table would not fit in scalar memory.
            pl.BlockSpec((None, 1, table.shape[1]), lambda tile, *_: (tile, 0, 0), memory_space=pltpu.SMEM),
            pl.BlockSpec((None, block, 1), lambda tile, head, part, _: (tile, part, 0)),
            row_block(dim),
            pl.BlockSpec(memory_space=pl.ANY),
        ],
        out_specs=[row_block(dim), row_block(1)],
        scratch_shapes=[
            pltpu.VMEM((2, span_pages, 2, page_size, dim), queries.dtype),
            pltpu.SemaphoreType.DMA((2,)),
        ],
    )
    output, lse = pl.pallas_call(
        functools.partial(_kernel, scale=scale),
        grid_spec=grid,
        out_shape=[
            jax.ShapeDtypeStruct(queries.shape, queries.dtype),
            jax.ShapeDtypeStruct((*queries.shape[:3], 1), jnp.float32),
        ],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
        interpret=interpret,
        name="paged_attention",
    )(
        visible.reshape(-1, block).max(axis=1),
        table[:, None],
        visible[..., None],
        queries,
        lax.bitcast_convert_type(pages, queries.dtype),
    )
    return output[:, :, :rows], lse[:, :, :rows, 0]


def _kernel(
    most_visible: Any,
    table: Any,
    visible: Any,
    queries: Any,
    pages: Any,
    output: Any,
    lse: Any,
    buffers: Any,
    arrived: Any,
    *,
    scale: float,
) -> None:
    head, num_keys = pl.program_id(1), most_visible[pl.program_id(0) * pl.num_programs(2) + pl.program_id(2)]
    (rows, dim), (_, span_pages, _, page_size, _) = queries.shape, buffers.shape
    span = span_pages * page_size
    steps, last_column = lax.div(num_keys + (span - 1), span), lax.div(num_keys - 1, page_size)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    product = functools.partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    def copies(step: Any) -> list[Any]:
        """Past the last page in use they take that page again, since the table has nothing there."""
        turn = lax.rem(step, 2)
        sources = (table[0, jnp.minimum(step * span_pages + index, last_column)] for index in range(span_pages))
        return [
            pltpu.make_async_copy(pages.at[page, :, head], buffers.at[turn, index], arrived.at[turn])
            for index, page in enumerate(sources)
        ]

    def fetch(step: Any) -> None:
        @pl.when(step < steps)
        def _() -> None:
            for copy in copies(step):
                copy.start()

    def fold_span(step: jax.Array, softmax: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weighted, top, total = softmax
        fetch(step + 1)
        for copy in copies(step):
            copy.wait()
        keys, values = (buffers[lax.rem(step, 2), :, half].reshape(span, dim) for half in range(2))
        # Unused slots may hold NaN, which a weight of 0 would not hide.
        used = step * span + lax.broadcasted_iota(jnp.int32, (span, dim), 0) < num_keys
        values = jnp.where(used, values.astype(jnp.float32), 0).astype(values.dtype)
        seen = step * span + lax.broadcasted_iota(jnp.int32, (rows, span), 1) < visible[...]
        scores = jnp.where(seen, product(queries[...], keys, (((1,), (1,)), ((), ()))) * scale, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=1, keepdims=True))
        decay, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
        weighted = weighted * decay + product(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
        return weighted, new_top, total * decay + weights.sum(axis=1, keepdims=True)

    fetch(jnp.int32(0))
    nothing = jnp.zeros((rows, 1), jnp.float32)
    empty = (jnp.zeros((rows, dim), jnp.float32), nothing + LOWEST_SCORE, nothing)
    weighted, top, total = lax.fori_loop(0, steps, fold_span, empty)
    output[...] = (weighted / jnp.maximum(total, 1e-30)).astype(output.dtype)
    lse[...] = top + jnp.log(total)
