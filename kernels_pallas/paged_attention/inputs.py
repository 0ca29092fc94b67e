"""What is done to queries and keys on their way into attention."""

from typing import Literal, NamedTuple

from jaxtyping import Array, Float

# What a layer projects. With "qk" the values are the keys before their norm, and with "q" it reads another's pages.
Sections = Literal["qkv", "qk", "q"]


class HeadNorms(NamedTuple):
    """A weight as long as all the heads together is that of one norm over them all."""

    queries: Float[Array, " size"]
    keys: Float[Array, " key_size"] | None


class LatentWeights(NamedTuple):
    norm: Float[Array, " latent_dim"]
    up: Float[
        Array, "heads*rows latent_dim"
    ]  # each head's rows give its key, without the rotary part, and then its value


class Turn(NamedTuple):
    """A rotary embedding in f32. It turns dimension i with i + half, and leaves those from 2 * half on alone."""

    cos: Float[Array, "*tokens half"]
    sin: Float[Array, "*tokens half"]
