"""Joins attention results over disjoint sets of keys: a kernel's splits, or DCP ranks."""

import jax.numpy as jnp
from jaxtyping import Array, Float

LOWEST_SCORE = -1e30  # finite, so that a row with no visible key never computes inf - inf


def merge_parts(
    outputs: Float[Array, "parts ... dim"], lses: Float[Array, "parts ..."]
) -> tuple[Float[Array, "... dim"], Float[Array, "..."]]:
    """Weights each part by its log-sum-exp. An empty part is (0, -inf), and so is a merge of empty parts."""
    if len(outputs) == 1:
        return outputs[0], lses[0]
    weights, lse = part_weights(lses)
    return (outputs * weights[..., None]).sum(axis=0).astype(outputs.dtype), lse


def merge_sinks(
    output: Float[Array, "... heads dim"], lse: Float[Array, "... heads"], sinks: Float[Array, " heads"]
) -> tuple[Float[Array, "... heads dim"], Float[Array, "... heads"]]:
    """A sink is a score with no value, and so one more part, whose output is 0."""
    weights, lse = part_weights(jnp.stack([lse, jnp.broadcast_to(sinks, lse.shape)]))
    return (output * weights[0][..., None]).astype(output.dtype), lse


def part_weights(lses: Float[Array, "parts ..."]) -> tuple[Float[Array, "parts ..."], Float[Array, "..."]]:
    """Each part's share of the softmax, and the log-sum-exp of them all."""
    top = jnp.maximum(lses.max(axis=0), jnp.finfo(lses.dtype).min)
    weights = jnp.exp(lses - top)
    total = weights.sum(axis=0)  # 0 if every part is empty, else at least 1
    return weights / jnp.maximum(total, 1), top + jnp.log(total)
