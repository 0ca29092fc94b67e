"""LoRA's update to a product, for one adapter or for several that share a batch."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from kernels_pallas.numerics import gather_rows, project

NO_SLOT = -1  # of a sequence that takes no adapter


@struct.dataclass
class LowRank:
    """x @ a.T @ b.T, in the layout of one device's Linear.

    The ranks of all the modules that are fused in the Linear lie side by side, and so do those of several adapters.
    So there are only two products, and between them each sequence keeps its own adapter's run.
    """

    a: Float[Array, "slots*rank inputs"]
    b: Float[Array, "outputs slots*rank"]  # with the scale in it
    slots: Any = None  # [seqs], or None where there is one adapter for all
    rank: int = struct.field(pytree_node=False, default=0)

    def __call__(self, x: Float[Array, "tiles ... inputs"], seqs: Int[Array, " tiles"] | None) -> jax.Array:
        return self._up(project(x, self.a, self.a.dtype), seqs)

    def of_tokens(self, tokens: Int[Array, "tiles width"], seqs: Int[Array, " tiles"] | None) -> jax.Array:
        """For an embedding, whose input is one-hot."""
        return self._up(jnp.where(tokens[..., None] >= 0, gather_rows(self.a.T, tokens), 0), seqs)

    def _up(self, narrow: Float[Array, "tiles ... slots*rank"], seqs: Int[Array, " tiles"] | None) -> jax.Array:
        if self.slots is not None:
            slots = NO_SLOT if seqs is None else self.slots[seqs].reshape(-1, *[1] * (narrow.ndim - 1))
            narrow = jnp.where(jnp.arange(len(self.a)) // self.rank == slots, narrow, 0)
        return project(narrow, self.b, self.b.dtype)  # in f32, it would cost more to store than to compute
