"""Scores whole sequences with no cache. Plain JAX with static trip counts, so gradients work."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.core.devices import check_fits, device_of
from jaxinfer.core.errors import RequestError
from jaxinfer.core.interrupts import interruptible
from jaxinfer.core.validation import is_traced, padded_tokens
from jaxinfer.models.buckets import first_columns, pad_to_bucket
from jaxinfer.models.decoder import Model, check_model, compute_logits, run_decoder
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.spmd import on_mesh

LOGIT_ROWS = 256  # positions whose logits exist at once in `token_logprobs`


@interruptible
def forward(model: Model, tokens: Any) -> Float[Array, "batch length vocab"]:
    """The f32 logits after each of `[batch, length]` tokens.

    Attention is causal, so padding on the right changes nothing before it. A traced id outside the vocabulary makes
    its row NaN from there on.
    """
    tokens = checked_tokens(model, tokens)  # not padded to a bucket, which could double the logits' memory
    if not is_traced((model, tokens)):
        size, advice = 4 * tokens.size * model.config.vocab_size, "Pass fewer tokens, or use ji.token_logprobs."
        check_fits("The array of logits", size, [device_of(model.embedding)], advice)
    return _forward(model, tokens)


@interruptible
def token_logprobs(model: Model, tokens: Any) -> Float[Array, "batch length"]:
    """The f32 log-probability of each token given those before it, and 0 for the first.

    Neither it nor its gradient holds all the logits at once.
    """
    tokens, leaves = checked_tokens(model, tokens), jax.tree.leaves(model)
    # Under the caller's `jit` padding would only cost. Under a bare `grad` the weights have values, and it pays.
    if any(isinstance(leaf, jax.core.Tracer) and leaf.to_concrete_value() is None for leaf in leaves):
        return _token_logprobs(model, tokens)
    return first_columns(_token_logprobs(model, pad_to_bucket(tokens)), tokens.shape[1])


def checked_tokens(model: Model, tokens: Any) -> Any:
    check_model(model)
    config = model.config
    tokens, _ = padded_tokens(tokens, None, vocab_size=config.vocab_size, max_length=config.max_model_len)
    if not len(tokens):
        raise RequestError("tokens has no rows.")
    return tokens


def hidden_states(model: Model, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length hidden"]:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return run_decoder(model, tokens, [None] * len(model.layers), StepContext(model.dtype).at(positions))[0]


def after_invalid_token(model: Model, tokens: Int[Array, "batch length"]) -> Bool[Array, "batch length"]:
    return jnp.cumsum((tokens < 0) | (tokens >= model.config.vocab_size), axis=1) > 0


@jax.jit
@on_mesh
def _forward(model: Model, tokens: jax.Array) -> jax.Array:
    return jnp.where(
        after_invalid_token(model, tokens)[..., None],
        jnp.nan,
        compute_logits(model, hidden_states(model, tokens), StepContext(model.dtype)),
    )


@jax.jit
@on_mesh
def _token_logprobs(model: Model, tokens: jax.Array) -> jax.Array:
    @jax.checkpoint  # or the gradient would keep every block's logits
    def score(hidden_and_next: tuple[jax.Array, jax.Array]) -> jax.Array:
        hidden, next_token = hidden_and_next
        logits = compute_logits(model, hidden, StepContext(model.dtype))
        return logits.at[next_token].get(mode="clip") - jax.nn.logsumexp(logits)

    pairs = hidden_states(model, tokens).reshape(tokens.size, -1), jnp.roll(tokens, -1, axis=1).reshape(-1)
    of_next = lax.map(score, pairs, batch_size=min(LOGIT_ROWS, tokens.size)).reshape(tokens.shape)
    return jnp.where(after_invalid_token(model, tokens), jnp.nan, jnp.pad(of_next[:, :-1], ((0, 0), (1, 0))))
