"""What a projection's kernel may do before its product."""

import dataclasses

import jax
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AddNorm:
    """The arguments of `add_norm`, but for the stream."""

    update: Float[Array, "... inputs"]
    weight: Float[Array, " inputs"]
    factor: float = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(metadata={"static": True})
