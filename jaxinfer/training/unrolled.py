"""Several draft steps from every position at once, with no cache. Plain JAX, so gradients work."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.core.validation import check_count, integer_array
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.attention import Attention
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import Linear, embed
from jaxinfer.models.sequences import Sequences, after_invalid_token, checked_sequences
from jaxinfer.models.spmd import on_mesh
from jaxinfer.speculation.drafter import MAX_DRAFTS
from kernels_pallas.numerics import product


def head_logits(model: Model, tokens: Any, *, draft_steps: int = 1) -> Float[Array, "draft_steps batch length vocab"]:
    """Computes the logits of a model's multi-token prediction head at every position, with no cache.

    It is pure and differentiable, for a loss or a measure of your own.

    Args:
        model: A `Model` with a head.
        tokens: An integer array `[batch, length]`.
        draft_steps: How many drafts in a row to compute from each position, from 1 to 8.

    Returns:
        An array `[draft_steps, batch, length, vocab]`. Entry `[j, b, i]` predicts token i + j + 2, from the model's
        state at i and the tokens up to i + j + 1. Those are the logits of draft j + 1 when the drafts before it are
        right. They are 0 where `tokens` ends too soon.

    Example:
        >>> with_head = ji.training.attach_head(model)
        >>> ji.training.head_logits(with_head, [[5, 6, 7, 8]], draft_steps=2).shape[:3]
        (2, 1, 4)
    """
    tokens = checked_sequences(model, integer_array("tokens", tokens, ("batch", "length"))).tokens
    if model.mtp is None:
        raise ValueError("This model has no MTP head. Train one with jaxinfer.training.train_head.")
    return _head_logits(model, tokens, steps=check_draft_steps(draft_steps))


def check_draft_steps(steps: Any) -> int:
    if check_count("draft_steps", steps) > MAX_DRAFTS:
        raise ValueError(f"draft_steps={steps} must be from 1 to {MAX_DRAFTS}.")
    return int(steps)


def unroll_head(
    model: Model, tokens: Int[Array, "batch length"], hidden: Float[Array, "batch length hidden"], steps: int
) -> list[Float[Array, "batch length hidden"]]:
    """Entry i of step j is the head's guess at the hidden state of position i + j + 1."""
    assert model.mtp is not None
    layer = dataclasses.replace(model.mtp.layer, mixer=_ChainAttention(model.mtp.layer.mixer))  # type: ignore[arg-type]
    head = dataclasses.replace(model.mtp, layer=layer)
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    embeddings, earlier, guesses = embed(model.embedding, tokens, model.vocab), _EarlierSteps(), []
    for step in range(steps):
        hidden, earlier = head(
            hidden, jnp.roll(embeddings, -step - 1, axis=1), earlier, StepContext(model.dtype).at(positions + step)
        )
        guesses.append(hidden)
    return guesses


@functools.partial(jax.jit, static_argnames="steps")
@on_mesh
def _head_logits(model: Model, tokens: jax.Array, *, steps: int) -> jax.Array:
    logits = compute_logits(
        model, jnp.stack(unroll_head(model, tokens, Sequences(tokens).run(model), steps)), StepContext(model.dtype)
    )
    last_read = jnp.arange(tokens.shape[1]) + jnp.arange(1, steps + 1)[:, None]  # [steps, length]
    bad = after_invalid_token(model, tokens).at[:, last_read].get(mode="clip").swapaxes(0, 1)
    return jnp.where((last_read < tokens.shape[1])[:, None, :, None], jnp.where(bad[..., None], jnp.nan, logits), 0)


@struct.dataclass
class _EarlierSteps:
    """Stands in for a layer's cache."""

    keys: tuple[Float[Array, "batch length kv_heads dim"], ...] = ()
    values: tuple[Float[Array, "batch length kv_heads dim"], ...] = ()


@struct.dataclass
class _ChainAttention:
    """What a draft sees in decoding: the first step's slots up to its start, then its own chain of later steps."""

    attention: Attention

    @property
    def input(self) -> Linear:
        return self.attention.input

    @property
    def output(self) -> Linear:
        return self.attention.output

    def __call__(
        self, projected: jax.Array, earlier: _EarlierSteps, ctx: StepContext
    ) -> tuple[jax.Array, _EarlierSteps]:
        queries, new_keys, new_values = self.attention.split_heads(projected, ctx.positions)
        keys, values = (*earlier.keys, new_keys), (*earlier.values, new_values)
        batch, length, kv_heads, dim = new_keys.shape
        grouped = queries.reshape(batch, length, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)

        def per_head(x: jax.Array) -> jax.Array:  # [batch, kv_heads, 1, length, dim]
            return x.astype(jnp.float32).swapaxes(1, 2)[:, :, None]

        scores = [jnp.where(jnp.tri(length, dtype=bool), product("bhgid,bthd->bhgit", grouped, keys[0]), -jnp.inf)]
        scores += [(grouped * per_head(key)).sum(axis=-1, keepdims=True) for key in keys[1:]]
        weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1) * self.attention.config.scale)
        mixed = product("bhgit,bthd->bhgid", weights[..., :length].astype(projected.dtype), values[0])
        for step, value in enumerate(values[1:]):
            mixed += weights[..., length + step, None] * per_head(value)
        mixed = self.attention.heads.own(mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape), axis=2)
        return self.attention.join_heads(mixed, projected), _EarlierSteps(keys, values)
