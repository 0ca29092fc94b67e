"""Chooses each row's next token. A stage that no running row uses is skipped for the whole batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.sampling.packing import PackedSampling
from kernels_pallas.backend import Backend
from kernels_pallas.truncation import Filters, Logits, best_and_cut


@struct.dataclass
class History:
    """Each row's tokens so far: its prompt, then what it has generated."""

    tokens: Int[Array, "rows max_model_len"]
    lengths: Int[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]


class Ahead(NamedTuple):
    """Places past the end of the history. The w-th follows a row's first `offsets[w]` drafts."""

    drafts: Int[Array, "rows drafts"]
    offsets: Int[Array, " width"]


def sample(
    logits: Float[Array, "rows width vocab"],
    sampling: PackedSampling,
    history: History,
    ahead: Ahead,
    keys: UInt32[Array, "rows 2"],
    running: Bool[Array, " rows"],
    backend: Backend = "plain",
) -> Int[Array, "rows width"]:
    """The noise of a draw depends on the row's key and on the position alone, whatever is drafted around it.

    `backend` is that of top-k and top-p.
    """
    rows, width, vocab = logits.shape
    penalised = (sampling.repetition_penalty != 1) | (sampling.presence_penalty != 0)
    penalised = running & (penalised | (sampling.frequency_penalty != 0))
    random = running & (sampling.temperature > 0)

    def draw(logits: jax.Array) -> jax.Array:
        each = jax.tree.map(lambda x: jnp.repeat(x, width, axis=0), (sampling, keys, random))
        positions = (history.lengths[:, None] + ahead.offsets).reshape(-1)
        return _draw(logits.reshape(-1, vocab), positions, *each, backend=backend).reshape(rows, width)

    def adjust_and_choose(logits: jax.Array) -> jax.Array:
        logits = lax.cond(penalised.any(), lambda x: penalise(x, sampling, history, ahead), lambda x: x, logits)
        return lax.cond(random.any(), draw, _argmax, logits)

    # On a GPU each condition is a round trip to the host, so plain greedy decoding passes only one, and launches
    # nothing inside it. That costs the other kinds one more pass over the logits.
    greedy = _argmax(logits)
    return lax.cond((penalised | random).any(), adjust_and_choose, lambda _: greedy, logits)


def sample_keys(seeds: UInt32[Array, "rows 2"], sample_indices: Int[Array, " rows"]) -> UInt32[Array, "rows 2"]:
    return jax.random.key_data(jax.vmap(jax.random.fold_in)(_as_keys(seeds), sample_indices))


def penalise(
    logits: Float[Array, "rows width vocab"], sampling: PackedSampling, history: History, ahead: Ahead
) -> Float[Array, "rows width vocab"]:
    rows, _, vocab = logits.shape
    position = jnp.arange(history.tokens.shape[1])
    written = position < history.lengths[:, None]

    def occurrences(tokens: jax.Array, counted: jax.Array) -> jax.Array:  # [rows, 1 or width, length] -> [..., vocab]
        index = (
            jnp.arange(rows)[:, None, None],
            jnp.arange(counted.shape[1])[:, None],
            jnp.where(counted, tokens, vocab),
        )
        return jnp.zeros((rows, counted.shape[1], vocab), logits.dtype).at[index].add(1, mode="drop")

    drafts, tokens = ahead.drafts[:, None], history.tokens[:, None]
    drafted = occurrences(drafts, (jnp.arange(drafts.shape[2]) < ahead.offsets[:, None]) & (drafts >= 0))
    seen = drafted + occurrences(tokens, written[:, None])
    generated = drafted + occurrences(tokens, (written & (position >= history.prompt_lengths[:, None]))[:, None])
    factor = jnp.where(seen > 0, sampling.repetition_penalty[:, None, None], 1)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    logits -= sampling.frequency_penalty[:, None, None] * generated
    return logits - sampling.presence_penalty[:, None, None] * (generated > 0)


def shape_logits(
    logits: Logits, sampling: PackedSampling, rows: Bool[Array, " rows"], backend: Backend = "plain"
) -> Logits:
    """Applies temperature, top-k, top-p and min-p to the marked rows. Tokens that tie with the last one kept stay."""
    filters = Filters(
        jnp.where(rows, sampling.temperature, 1)[:, None],
        jnp.where(rows & (sampling.top_k > 0) & (sampling.top_k < logits.shape[1]), sampling.top_k, 0)[:, None],
        jnp.where(rows, sampling.top_p, 1)[:, None],
    )
    best, cut = best_and_cut(logits, filters, backend=backend)
    depth = filters.depth(logits, best)
    return jnp.where(depth <= jnp.minimum(cut, -jnp.log(sampling.min_p)[:, None]), -depth, -jnp.inf)


def _draw(
    logits: Logits,
    positions: jax.Array,
    sampling: PackedSampling,
    keys: jax.Array,
    random: jax.Array,
    *,
    backend: Backend,
) -> jax.Array:
    position_keys = jax.vmap(jax.random.fold_in)(_as_keys(keys), positions)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:], jnp.float32))(position_keys)
    return _argmax(jnp.where(random[:, None], shape_logits(logits, sampling, random, backend) + noise, logits))


def _argmax(logits: jax.Array) -> jax.Array:
    return lax.argmax(logits, logits.ndim - 1, jnp.int32)


def _as_keys(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")  # the one whose draws do not change under vmap
