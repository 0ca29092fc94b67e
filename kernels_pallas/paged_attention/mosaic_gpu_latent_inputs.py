"""All of a decoding step between latent attention's projections and attention itself, as one kernel for Hopper GPUs.

A thread block takes 64 columns of one query, and reads its own share of the keys' matrix, so it suits few tokens. One
more for each token stores its entry.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.paged_attention.inputs import LatentWeights, Turn
from kernels_pallas.paged_attention.mosaic_gpu_inputs import as_cached

COLUMNS = 64
# Each warp has 16 of the columns, so that a sum down them stays inside it.
COLUMN_RUNS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, COLUMNS), (16, 16), (8,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1
)


def prepare(
    queries: Float[Array, "tokens heads head_dim"],
    projected: Float[Array, "tokens outputs"],
    weights: LatentWeights,
    turn: Turn,
    pages: Float[Array, "pages 1 1 page_size dim"],
    slots: Int[Array, "2 tokens"],
    *,
    padded_heads: int,
    eps: float,
    interleaved: bool,
    interpret: bool,
) -> tuple[Float[Array, "tokens padded_heads dim"], jax.Array]:
    """See `api.prepare_latents`. `slots` has each token's page, or one past the end, and its offset there."""
    (tokens, heads, head_dim), dtype, dim = queries.shape, queries.dtype, pages.shape[-1]
    rank, half = len(weights.norm), turn.cos.shape[1]
    content_dim, first_latent = head_dim - 2 * half, projected.shape[1] - dim
    pool = jax.new_ref(pages)

    def kernel(queries: Any, projected: Any, weights: LatentWeights, turn: Turn, slots: Any, absorbed: Any) -> None:
        token, head, piece = map(lax.axis_index, ("token", "head", "piece"))

        def turned(rotary: Any) -> list[jax.Array]:
            """The two halves, each pair having one dimension in each."""
            halves = (_half(rotary, nth, interleaved, interpret) for nth in range(2))
            first, second, cos, sin = map(hopper.load_vector, (*halves, turn.cos.at[token], turn.sin.at[token]))
            return [(first * cos - second * sin).astype(dtype), (second * cos + first * sin).astype(dtype)]

        def store_halves(entry: Any, halves: list[jax.Array]) -> None:
            for nth, values in enumerate(halves):
                entry[pl.ds(rank + nth * half, half)] = values

        @pl.when((head < heads) & (piece * COLUMNS < rank))
        def absorb() -> None:
            own, columns = pl.ds(0, content_dim), pl.ds(pl.multiple_of(piece * COLUMNS, COLUMNS), COLUMNS)
            matrix = plgpu.load(weights.up.at[head, own, columns], layout=COLUMN_RUNS, optimized=False)
            content = plgpu.load(queries.at[token, head, own], layout=COLUMN_RUNS.reduce(1), optimized=False)
            content = plgpu.layout_cast(lax.broadcast_in_dim(content, matrix.shape, [0]), COLUMN_RUNS)
            products = matrix.astype(jnp.float32) * content.astype(jnp.float32)
            absorbed[token, head, columns] = products.sum(axis=0).astype(dtype)

        @pl.when((head < heads) & (piece * COLUMNS == rank))
        def turn_query() -> None:
            store_halves(absorbed.at[token, head], turned(queries.at[token, head, pl.ds(content_dim, 2 * half)]))

        @pl.when((head == heads) & (piece == 0))
        def store_entry() -> None:
            page, in_page = slots[0, token], slots[1, token]
            sources = projected.at[token, pl.ds(first_latent, rank)], weights.norm
            latent, norm = (hopper.load_vector(each, most_per_load=1) for each in sources)  # it may start anywhere
            key = turned(projected.at[token, pl.ds(first_latent + rank, 2 * half)])
            latent = (latent * lax.rsqrt((latent * latent).sum() / rank + eps) * norm).astype(dtype)

            @pl.when(page < len(pages))
            def _() -> None:
                entry = pool.at[page, 0, 0, in_page]
                entry[pl.ds(0, rank)] = as_cached(latent, pages.dtype)
                store_halves(entry, [as_cached(each, pages.dtype) for each in key])

    absorbed = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tokens, padded_heads, dim), dtype),
        grid=(tokens, heads + 1, dim // COLUMNS),
        grid_names=("token", "head", "piece"),
        kernel_name="latent_inputs",
        **hopper.options(interpret),
    )(queries, projected, weights._replace(up=weights.up.reshape(heads, -1, rank)), turn, slots)
    return absorbed, jax.freeze(pool)


def _half(rotary: Any, nth: int, interleaved: bool, interpret: bool) -> Any:
    half = rotary.shape[0] // 2
    if not interleaved:
        return rotary.at[pl.ds(nth * half, half)]
    # The interpreter cannot reshape a reference, and the compiler takes no stride.
    return rotary.at[pl.ds(nth, half, 2)] if interpret else rotary.reshape(half, 2).at[:, nth]
