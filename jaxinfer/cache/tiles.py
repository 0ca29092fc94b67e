"""The shape of a step: `[tiles, width]` tokens, each tile a run from one sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.ragged import locate_pieces

TILE_WIDTH = 64  # suits the chunked delta rule and the attention kernel


@struct.dataclass
class Tiles:
    seq: Int[Array, " tiles"]
    start: Int[Array, " tiles"]  # position of the first token
    count: Int[Array, " tiles"]  # real tokens; the rest is padding
    width: int = struct.field(pytree_node=False)
    # Whether a sequence may have several tiles. They are then adjacent and in order, and all but the last are full.
    chained: bool = struct.field(pytree_node=False)
    # Whether the tokens are drafts under verification, of which a commit keeps the first few.
    tentative: bool = struct.field(pytree_node=False, default=False)

    @property
    def positions(self) -> Int[Array, "tiles width"]:
        """-1 marks padding."""
        offsets = jnp.arange(self.width, dtype=jnp.int32)
        return jnp.where(offsets < self.count[:, None], self.start[:, None] + offsets, -1)

    @property
    def follows_previous(self) -> Bool[Array, " tiles"]:
        """Whether a tile carries on from the one before it in this step."""
        if not self.chained:
            return jnp.zeros(self.seq.shape, bool)
        return (self.seq == jnp.roll(self.seq, 1)).at[0].set(False) & (self.count > 0)


def one_tile_each(cached: jax.Array, counts: jax.Array, width: int, *, tentative: bool = False) -> Tiles:
    return Tiles(jnp.arange(len(cached), dtype=jnp.int32), cached, counts, width, chained=False, tentative=tentative)


def cut_tiles(cached: Int[Array, " seqs"], counts: Int[Array, " seqs"], width: int, indices: jax.Array) -> Tiles:
    """Cuts each sequence's `counts` new tokens into tiles, and takes those at `indices`, empty past the end."""
    seq, offset = locate_pieces(counts, width, indices)
    return Tiles(seq, cached[seq] + offset, jnp.clip(counts[seq] - offset, 0, width), width, chained=True)


class Chunk(NamedTuple):
    """Some tiles, once the model has run over them."""

    tiles: Tiles
    hidden: Float[Array, "tiles width hidden"]
    next_tokens: Int[Array, "tiles width"]  # the one after each, where the array of tokens has it
    last_input: Float[Array, "tiles width hidden"] | None = None  # of the model's last layer
