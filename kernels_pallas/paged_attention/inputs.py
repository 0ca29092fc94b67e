"""What is done to queries and keys on their way into attention."""

from typing import NamedTuple

from jaxtyping import Array, Float


class HeadNorms(NamedTuple):
    queries: Float[Array, " dim"]
    keys: Float[Array, " dim"]


class Turn(NamedTuple):
    """A rotary embedding in f32. It turns dimension i with i + half, and leaves those from 2 * half on alone."""

    cos: Float[Array, "*tokens half"]
    sin: Float[Array, "*tokens half"]
