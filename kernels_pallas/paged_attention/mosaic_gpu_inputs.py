"""All of a decoding step between attention's projection and attention itself, as one kernel for any recent GPU.

A thread block takes one head of one token: a query, or a key with its value. XLA needs five kernels for it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import hopper
from kernels_pallas.paged_attention.inputs import HeadNorms, Sections, Turn
from kernels_pallas.quantized.rounding import to_fp8


class Layer(NamedTuple):
    """See `api.prepare_heads`."""

    heads: int
    eps: float
    offset: float
    sections: Sections
    value_norm: bool


def prepare(
    projected: Float[Array, "tokens outputs"],
    norms: HeadNorms | None,
    turn: Turn,
    pages: Float[Array, "pages 2 kv_heads page_size dim"],
    slots: Int[Array, "2 tokens"],
    layer: Layer,
    interpret: bool,
) -> tuple[Float[Array, "tokens heads dim"], jax.Array]:
    """See `api.prepare_heads`. `slots` has each token's page, or one past the end, and its offset there."""
    (tokens, outputs), (num_pages, _, kv_heads, _, dim) = projected.shape, pages.shape
    heads, eps, offset, sections, value_norm = layer
    dtype, half, stores = projected.dtype, turn.cos.shape[1], sections != "q"
    first_key = outputs - (len(sections) - 1) * kv_heads * dim
    first_value = outputs - kv_heads * dim
    pool: Any = jax.new_ref(pages) if stores else None

    def kernel(projected: Any, norms: Any, factors: Any, slots: Any, queries: Any, twice_smem: Any) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")

        def load(start: jax.Array) -> jax.Array:
            return _load(projected.at[token, pl.ds(pl.multiple_of(start, dim), dim)])

        def inverse_rms(x: jax.Array) -> jax.Array:
            return lax.rsqrt((x * x).sum() / x.size + eps)

        def normed_and_turned(first: int, index: jax.Array, stride: int, norm: Any) -> jax.Array:
            """One head of the section that starts at `first`."""
            x = load(first + index * stride)
            own, of_later, of_earlier = (_load(factors.at[token, kind]) for kind in range(3))
            if norm is not None:
                is_joint = norm.shape[0] > dim
                scale = offset + _load(norm.at[pl.ds(index * dim, dim)] if is_joint else norm)
                span = _load(projected.at[token, pl.ds(first, norm.shape[0])]) if is_joint else x
                x = (x * inverse_rms(span) * scale).astype(dtype).astype(jnp.float32)
            for start in (0, dim):  # twice over, so that a slice of it is a roll
                twice_smem[pl.ds(start, dim)] = x
            later, earlier = (_load(twice_smem.at[pl.ds(start, dim)]) for start in (half, dim - half))
            return (x * own + later * of_later + earlier * of_earlier).astype(dtype)

        def query() -> None:
            queries[token, head] = normed_and_turned(0, head, first_key // heads, norms and norms.queries)

        def key_and_value() -> None:
            kv_head, page, in_page = head - heads, slots[0, token], slots[1, token]
            value = load(first_value + kv_head * dim)
            value = (value * inverse_rms(value) if value_norm else value).astype(dtype)
            key = normed_and_turned(first_key, kv_head, dim, norms and norms.keys)

            @pl.when(page < num_pages)
            def _() -> None:
                pool[page, 0, kv_head, in_page] = as_cached(key, pages.dtype)
                pool[page, 1, kv_head, in_page] = as_cached(value, pages.dtype)

        if stores:
            lax.cond(head < heads, query, key_and_value)
        else:
            query()

    queries = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), dtype),
        scratch_types=[plgpu.SMEM((2 * dim,), jnp.float32)],
        grid=(tokens, heads + kv_heads * stores),
        grid_names=("token", "head"),
        kernel_name="attention_inputs",
        **hopper.options(interpret),
    )(projected, norms, _factors(turn, dim), slots)
    return queries, jax.freeze(pool) if stores else pages


def as_cached(x: jax.Array, dtype: Any) -> jax.Array:
    return x if x.dtype == dtype else to_fp8(x.astype(jnp.float32))


def _load(ref: Any) -> jax.Array:
    return hopper.load_vector(ref, most_per_load=1)  # a roll may start anywhere


def _factors(turn: Turn, dim: int) -> Float[Array, "tokens 3 dim"]:
    """Of each dimension itself, of its partner further on, and of its partner further back. All layers share them."""
    cos, sin = turn
    rest = jnp.ones((len(cos), dim - 2 * cos.shape[1]), jnp.float32)
    rows = [cos, cos, rest], [-sin, 0 * cos, 0 * rest], [0 * cos, sin, 0 * rest]
    return jnp.stack([jnp.concatenate(row, axis=1) for row in rows], axis=1)
