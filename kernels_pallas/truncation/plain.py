"""Top-k and top-p in plain JAX.

A cut is nearly always the depth of one of a few candidates. For the other rows it is found by bisection.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from kernels_pallas.truncation.inputs import INFINITY_BITS, Column, Filters, Logits

CANDIDATES = 128
_MAX_SORTED = 1024  # entries of a row that a GPU sorts in one small kernel; at least 4 * CANDIDATES


def best_and_cut(logits: Logits, filters: Filters) -> tuple[Column, Column]:
    """See `api.best_and_cut`."""
    filtered = (filters.top_k > 0) | (filters.top_p < 1)
    return lax.cond(filtered.any(), _best_and_cut, _best_and_no_cut, logits, filters)


def _best_and_no_cut(logits: Logits, filters: Filters) -> tuple[Column, Column]:
    best = logits.max(axis=1, keepdims=True)
    return best, jnp.full_like(best, jnp.inf)


def _best_and_cut(logits: Logits, filters: Filters) -> tuple[Column, Column]:
    """A row's way to its cut depends on that row alone, so its neighbours cannot change how its sums are rounded."""
    _, top_k, top_p = filters
    largest = _largest(logits)
    best = largest[:, :1]
    near = filters.depth(largest, best)  # [rows, candidates], ascending
    edge = near[:, -1:]  # no other token is shallower, but any number may tie with it
    k_cut = jnp.where(jnp.arange(1, near.shape[1] + 1) == top_k, near, jnp.inf).min(axis=1, keepdims=True)
    near_mass = _mass(near[:, None], near[..., None])[..., 0]  # down to each candidate

    def cut_among_candidates(k_cut: Column, total: Column) -> Column:
        """Right whenever it is at most `edge`."""
        reached = (top_p < 1) & (near_mass >= top_p * total)
        return jnp.minimum(k_cut, jnp.where(reached, near, jnp.inf).min(axis=1, keepdims=True))

    def cut_in_whole_row() -> Column:
        def depth() -> Logits:  # computed where it is used, since a branch's operand would have to be stored
            return filters.depth(logits, best)

        def bisect_top_p() -> Column:
            depths = depth()
            return jnp.minimum(wide_k_cut, _bisect(depths, jnp.exp(-depths), top_p * total))

        wide_k_cut = _redo(top_k > CANDIDATES, lambda: _bisect(depth(), jnp.ones((), jnp.int32), top_k), k_cut)
        total = _mass(depth(), wide_k_cut)
        cut = cut_among_candidates(wide_k_cut, total)
        return _redo((top_p < 1) & (cut > edge), bisect_top_p, cut)

    cut = cut_among_candidates(k_cut, _mass(near, k_cut))
    if logits.shape[1] <= CANDIDATES:
        return best, cut
    # Top-p takes its share of all that top-k keeps, which may reach past the candidates.
    unsettled = jnp.where(top_p < 1, k_cut >= edge, top_k > CANDIDATES) & (edge < jnp.inf)
    return best, _redo(unsettled, cut_in_whole_row, cut)


def _largest(logits: Logits) -> Float[Array, "rows candidates"]:
    """Each row's largest values, in descending order, for one pass over the row.

    The n largest values lie in the n blocks with the largest maxima, so each round drops all other blocks.
    """
    while (width := logits.shape[1]) > _MAX_SORTED:
        size = 1 << ((width - 1) // _MAX_SORTED).bit_length()
        padded = jnp.pad(logits, ((0, 0), (0, -width % size)), constant_values=-jnp.inf)
        blocks = padded.reshape(len(logits), -1, size)
        _, chosen = lax.top_k(blocks.max(axis=2), CANDIDATES)
        logits = jnp.take_along_axis(blocks, chosen[..., None], axis=1, mode="clip").reshape(len(logits), -1)
    return lax.top_k(logits, min(CANDIDATES, width))[0]


def _mass(depth: Float[Array, "... tokens"], cut: Float[Array, "... 1"]) -> Float[Array, "... 1"]:
    return jnp.where(depth <= cut, jnp.exp(-depth), 0).sum(axis=-1, keepdims=True)


def _bisect(depth: Logits, weights: jax.Array, target: jax.Array) -> Column:
    """The least depth down to which the weights reach `target`, or infinity."""
    bits = lax.bitcast_convert_type(depth, jnp.int32)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        reached = jnp.where(bits <= middle, weights, 0).sum(axis=1, keepdims=True) >= target
        return jnp.where(reached, low, jnp.minimum(middle + 1, high)), jnp.where(reached, middle, high)

    start = jnp.zeros(target.shape, jnp.int32)
    return lax.bitcast_convert_type(lax.fori_loop(0, 31, halve, (start, start + INFINITY_BITS))[1], jnp.float32)


def _redo(rows: Bool[Array, "rows 1"], compute: Callable[[], Column], cut: Column) -> Column:
    """Replaces the cuts of the marked rows, and skips the work if there are none."""
    return lax.cond(rows.any(), lambda: jnp.where(rows, compute(), cut), lambda: cut)
