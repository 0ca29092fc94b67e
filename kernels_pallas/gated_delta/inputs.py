"""The per-token inputs of the delta rule."""

from typing import NamedTuple

from jaxtyping import Array, Float


class DeltaInputs(NamedTuple):
    """All in f32. Value head j reads key head `j // (heads // key_heads)`."""

    queries: Float[Array, "*tokens key_heads key_dim"]
    keys: Float[Array, "*tokens key_heads key_dim"]
    values: Float[Array, "*tokens heads value_dim"]
    log_decay: Float[Array, "*tokens heads"]
    beta: Float[Array, "*tokens heads"]
