"""What a projection's kernel may do before and after its product."""

import dataclasses
from typing import NamedTuple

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


class SharedExpert(NamedTuple):
    """One that every token takes. With a gate, its share is the sigmoid of the product of the two."""

    weight: Float[Array, "outputs inputs"]
    gate: tuple[Float[Array, "tokens hidden"], Float[Array, " hidden"]] | None = None
