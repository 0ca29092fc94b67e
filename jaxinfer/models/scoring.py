"""Scores whole sequences with no cache. Plain JAX with static trip counts, so gradients work."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.core.devices import check_fits, device_of
from jaxinfer.core.errors import RequestError
from jaxinfer.core.interrupts import interruptible
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_traced
from jaxinfer.models.buckets import first_columns
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.sequences import Sequences, by_dp_rank, checked_sequences
from jaxinfer.models.spmd import on_mesh
from kernels_pallas.numerics import on_accelerator

# Positions whose logits exist at once in `token_logprobs`. Each such block adds to the whole head's gradient.
LOGIT_ROWS, ACCELERATOR_LOGIT_ROWS = 256, 1024


@interruptible
def forward(
    model: Model,
    tokens: Any = None,
    *,
    inputs_embeds: Any = None,
    segment_ids: Any = None,
    hooks: Hooks | None = None,
    remat: bool = True,
) -> Float[Array, "batch length vocab"]:
    """Computes the logits after every token of a batch, with no cache.

    It is pure and differentiable. Attention is causal, so padding on the right changes nothing before it. To score
    given tokens, `ji.token_logprobs` takes far less memory.

    Args:
        model: A `Model`.
        tokens: An integer array `[batch, length]` that is padded on the right, or a list of rows of any lengths, for
            which the result is 0 past each row's end. A traced id outside the vocabulary makes its row NaN from there
            on.
        inputs_embeds: `[batch, length, hidden]`, to use in the place of the tokens' embeddings, as for a soft prompt.
        segment_ids: `[batch, length]` integers that pack several sequences into a row. Each run of equal ids is a
            sequence of its own, whose positions start at 0 and which sees nothing before it.
        hooks: A pure function `hooks(layer, hidden, positions)` that returns a layer's output, changed or not. `layer`
            is a Python integer from 0. `positions` has the position of each token in `hidden`, and -1 for padding. Bind
            arrays to the function with `jax.tree_util.Partial`, so that other values do not recompile and `grad`
            reaches them.
        remat: Whether a gradient keeps only each layer's input, and computes the rest a second time. False spares that
            work, and takes much more memory.

    Returns:
        The logits, `[batch, length, vocab]` in float32.

    Example:
        >>> logits = ji.forward(model, [[5, 6, 7, 8]])
        >>> logits.shape == (1, 4, model.config.vocab_size)
        True
    """
    # Not padded to a bucket, which could double the logits' memory.
    batch = checked_sequences(model, tokens, inputs_embeds, segment_ids, hooks, remat)
    if not is_traced((model, batch)):
        size, advice = 4 * batch.tokens.size * model.config.vocab_size, "Pass fewer tokens, or use ji.token_logprobs."
        check_fits("The array of logits", size, [device_of(model.embedding)], advice)
    return _forward(model, batch)


@interruptible
def token_logprobs(
    model: Model,
    tokens: Any,
    *,
    temperature: Any = 1.0,
    return_entropy: bool = False,
    inputs_embeds: Any = None,
    segment_ids: Any = None,
    hooks: Hooks | None = None,
    remat: bool = True,
) -> Any:
    """Computes the log-probability of each token given those before it, as a loss needs.

    It is pure and differentiable, and neither it nor its gradient holds all the logits at once. Outside your own `jit`,
    widths share compilations as in `ji.generate`.

    Args:
        model: A `Model`.
        tokens: The tokens to score, in either form that `ji.forward` takes. They are needed also beside
            `inputs_embeds`.
        temperature: Divides the logits. It is a number above 0, or one for each row.
        return_entropy: Whether to return also the entropy of the distribution in which each token was scored.
        inputs_embeds, segment_ids, hooks: They give embeddings in the place of the tokens, pack several sequences into
            a row, and change the layers' outputs, as in `ji.forward`.
        remat: Whether a gradient computes each layer a second time to save memory, as in `ji.forward`.

    Returns:
        An array `[batch, length]` in float32, with 0 for the first token of a sequence. With `return_entropy`, a pair
        of that and the entropies, which have the same shape.

    Example:
        >>> tokens = jnp.array([[5, 6, 7, 8]])
        >>> ji.token_logprobs(model, tokens).shape
        (1, 4)
        >>> gradients = jax.grad(lambda model: -ji.token_logprobs(model, tokens).sum())(model)
    """
    if tokens is None:
        raise RequestError("token_logprobs needs the tokens to score, also beside inputs_embeds.")
    batch = checked_sequences(model, tokens, inputs_embeds, segment_ids, hooks, remat)
    rows, width = batch.tokens.shape
    score = functools.partial(_token_logprobs, entropy=bool(return_entropy))
    temperature, leaves = _checked_temperature(temperature, rows), jax.tree.leaves((model, batch.hooks))
    # Under the caller's `jit` padding would only cost. Under a bare `grad` the weights have values, and it pays.
    if any(isinstance(leaf, jax.core.Tracer) and leaf.to_concrete_value() is None for leaf in leaves):
        return score(model, batch, temperature)
    return jax.tree.map(lambda x: first_columns(x, width), score(model, batch.in_a_bucket(), temperature))


def _checked_temperature(temperature: Any, rows: int) -> Float[Array, " batch"]:
    xp: Any = jnp if is_traced(temperature) else np
    values = xp.asarray(temperature)
    fits = values.shape in ((), (rows,)) and jnp.isdtype(values.dtype, ("integral", "real floating"))
    if not fits or (xp is np and not ((values > 0) & np.isfinite(values)).all()):
        raise RequestError(f"temperature={quoted(temperature)} must be a number above 0, or one for each row.")
    return xp.broadcast_to(xp.where(values > 0, values, np.nan).astype(np.float32), (rows,))  # if it was traced


@jax.jit
@on_mesh
def _forward(model: Model, batch: Sequences) -> jax.Array:
    def logits(batch: Sequences) -> jax.Array:
        return batch.finish(model, compute_logits(model, batch.run(model), StepContext(model.dtype)))

    return by_dp_rank(logits, model, batch)


@functools.partial(jax.jit, static_argnames="entropy")
@on_mesh
def _token_logprobs(model: Model, batch: Sequences, temperatures: jax.Array, *, entropy: bool) -> Any:
    @jax.checkpoint  # or the gradient would keep every block's logits
    def score(position: tuple[jax.Array, ...]) -> Any:
        hidden, next_token, temperature = position
        logits = compute_logits(model, hidden, StepContext(model.dtype)) / temperature
        normaliser = jax.nn.logsumexp(logits)
        logprob = logits.at[next_token].get(mode="clip") - normaliser
        return (logprob, (jnp.exp(logits - normaliser) * (normaliser - logits)).sum()) if entropy else logprob

    def score_rows(batch: Sequences, temperatures: jax.Array) -> Any:
        def moved_to_its_token(of_next: jax.Array) -> jax.Array:
            moved = jnp.roll(of_next.reshape(tokens.shape), 1, axis=1)
            return batch.finish(model, jnp.where(batch.positions > 0, moved, 0))

        tokens = batch.tokens
        hidden, next_tokens = batch.run(model).reshape(tokens.size, -1), jnp.roll(tokens, -1, axis=1).ravel()
        positions = hidden, next_tokens, temperatures.repeat(tokens.shape[1])
        block = min(ACCELERATOR_LOGIT_ROWS if on_accelerator() else LOGIT_ROWS, tokens.size)
        return jax.tree.map(moved_to_its_token, lax.map(score, positions, batch_size=block))

    return by_dp_rank(score_rows, model, batch, temperatures)
