"""Drafts by lookup: what followed the row's last few tokens before is likely to follow them again."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.sampling.packing import NO_TOKEN
from jaxinfer.speculation.drafter import DraftContext, Drafter

LONGEST_MATCH = 8


class NgramDrafter(Drafter):
    """Continues from the longest earlier match of the row's end, and from the latest of several as long."""

    def propose(self, context: DraftContext, state: Any) -> tuple[jax.Array, Any]:
        tokens, last = context.tokens, context.lengths[:, None] - 1
        width = tokens.shape[1]
        position = jnp.arange(width, dtype=jnp.int32)
        matching = position < last  # whether the match that ends here reaches this far back
        match_length = jnp.zeros_like(tokens)
        for back in range(min(LONGEST_MATCH, width)):
            earlier = jnp.pad(tokens[:, : width - back], ((0, 0), (back, 0)), constant_values=NO_TOKEN)
            matching &= earlier == jnp.take_along_axis(tokens, jnp.maximum(last - back, 0), axis=1)
            match_length += matching
        longest, end = jnp.divmod((match_length * width + position).max(axis=1, keepdims=True), width)
        # A continuation that runs into the row's end goes round again, as the text would if it kept repeating.
        offsets = jnp.arange(context.num_speculative_tokens) % jnp.maximum(last - end, 1)
        return jnp.where(longest > 0, jnp.take_along_axis(tokens, end + 1 + offsets, axis=1), NO_TOKEN), state
