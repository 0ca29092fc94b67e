"""The settings of top-k and top-p, and the measure that their cuts are given in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logits = Float[Array, "rows vocab"]
Column = Float[Array, "rows 1"]

INFINITY_BITS = 0x7F800000  # non-negative floats order as their bits do, so 31 halvings find one exactly


class Filters(NamedTuple):
    temperature: Column
    top_k: Int[Array, "rows 1"]  # 0 for none
    top_p: Column  # 1 for none

    def depth(self, logits: jax.Array, best: Column) -> jax.Array:
        """How far each token lies below its row's best, in nats."""
        return jnp.abs(best - logits) / self.temperature
