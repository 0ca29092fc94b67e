"""Decides how much of a verification to keep.

The sampler draws a token at every verified position, with the noise that plain decoding would use there, and a draft
is accepted if it is that token. So the output is plain decoding's, token for token, whatever the drafter does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.core.status import Status, first_failure
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.layers.context import StepContext
from jaxinfer.sampling.automata import Automata
from jaxinfer.sampling.packing import NO_TOKEN
from jaxinfer.sampling.processors import LogitsProcessor, advance, process
from jaxinfer.sampling.row_state import Emitted, RowState, put_runs
from jaxinfer.sampling.sampler import Ahead


def accept(
    config: ModelConfig,
    rows: RowState,
    logits: Float[Array, "rows K+1 vocab"],
    num_offered: Int[Array, " rows"],
    processors: Sequence[LogitsProcessor],
    automata: Automata | None,
    ctx: StepContext,
) -> tuple[RowState, Emitted, Int[Array, " rows"], Bool[Array, " rows"]]:
    """Returns the rows with their new tokens, those tokens, their count, and which rows met logits of no use."""
    history, place = rows.history, jnp.arange(logits.shape[1], dtype=jnp.int32)
    constraints, stop_tokens = rows.sampling._constraints, _stop_tokens(config, rows)
    processed = process(processors, rows.processor_states, logits, rows.drafts)
    if constraints is not None:  # last, so that no processor undoes them
        processed = constraints.apply(automata, processed, history, rows.drafts, stop_tokens)
    tokens = rows.sample(processed, Ahead(rows.drafts, place), ctx)
    emitted, finite = _with_logprobs(tokens, logits, rows.sampling.logprobs)
    stops = (tokens[..., None] == stop_tokens[:, None]).any(axis=2)
    failure: Any = Status.NON_FINITE_LOGITS
    if processed is not logits:
        best = processed.max(axis=2)
        failure = jnp.where(finite[:, 0] & (best[:, 0] == -jnp.inf), Status.NO_TOKEN_LEFT, failure)
        finite &= jnp.isfinite(best)

    agrees = (tokens[:, :-1] == rows.drafts) & (place[:-1] < num_offered[:, None])
    reached = rows.running[:, None] & jnp.pad(agrees & ~stops[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    counts, num_reached = count_leading(reached & finite), count_leading(reached)
    kept, non_finite = place < counts[:, None], counts < num_reached
    stopped = (stops & kept).any(axis=1)

    speculation = rows.speculation
    if speculation is not None:
        drafted = place[:-1] < jnp.where(stopped, jnp.minimum(num_offered, counts), num_offered)[:, None]
        speculation = dataclasses.replace(
            speculation, drafted=speculation.drafted + drafted, accepted=speculation.accepted + (agrees & kept[:, :-1])
        )
        trials = jnp.broadcast_arrays(place, num_offered[:, None], jnp.pad(agrees, ((0, 0), (0, 1))))
        emitted = dataclasses.replace(emitted, trials=jnp.stack(trials, axis=2, dtype=jnp.int32))
    # A draft may be what spoiled the positions before it, so only a step without drafts can fail a row.
    rows = rows.with_failures(first_failure((non_finite & (num_offered == 0), failure)))
    if constraints is not None:
        sampling = dataclasses.replace(rows.sampling, _constraints=constraints.advance(automata, tokens, counts))
        rows = dataclasses.replace(rows, sampling=sampling)
    tokens = put_runs(history.tokens, history.lengths, counts, tokens)
    extended = dataclasses.replace(history, tokens=tokens, lengths=history.lengths + counts)
    rows = dataclasses.replace(
        rows,
        history=extended,
        processor_states=advance(processors, rows.processor_states, extended, history.lengths, len(place)),
        running=rows.running & ~stopped & (counts < rows.room),
        stopped=rows.stopped | stopped,
        speculation=speculation,
    )
    return rows, emitted, counts, non_finite


def count_leading(mask: Bool[Array, "rows width"]) -> Int[Array, " rows"]:
    width = mask.shape[1]
    return jnp.where(mask, width, jnp.arange(width, dtype=jnp.int32)).min(axis=1, initial=width)


def _with_logprobs(tokens: jax.Array, logits: jax.Array, num_top: int) -> tuple[Emitted, jax.Array]:
    """Also returns where the logits are finite."""
    normaliser = jax.nn.logsumexp(logits, axis=2, keepdims=True)
    top_logits, top_tokens = lax.top_k(logits, num_top) if num_top else (logits[..., :0], tokens[..., None][..., :0])
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=2, mode="clip") - normaliser
    return Emitted(tokens, chosen[..., 0], top_tokens, top_logits - normaliser), jnp.isfinite(normaliser[..., 0])


def _stop_tokens(config: ModelConfig, rows: RowState) -> Int[Array, "rows stops"]:
    own = [token for token in config.stop_token_ids if 0 <= token < config.vocab_size]
    # Never an empty array: as an input of shard_map, that crashes the compiler of JAX 0.11.
    eos = jnp.where(rows.sampling.ignore_eos[:, None], NO_TOKEN, np.array([[*own, NO_TOKEN]], np.int32))
    return jnp.concatenate([eos, rows.sampling.stop_token_ids], axis=1)
