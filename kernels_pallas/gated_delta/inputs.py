"""The inputs of the delta rule, and of the mixer around it."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

DIM = 128  # of keys and of values, in every kernel but the step's
UNIT_EPS = 1e-6  # under the root that scales queries and keys to unit length


class DeltaInputs(NamedTuple):
    """Value head j reads key head `j // (heads // key_heads)`.

    All are in f32, but the prefill kernel also takes queries and keys in bf16.
    """

    queries: Float[Array, "*tokens key_heads key_dim"]
    keys: Float[Array, "*tokens key_heads key_dim"]
    values: Float[Array, "*tokens heads value_dim"]
    log_decay: Float[Array, "*tokens heads"]
    beta: Float[Array, "*tokens heads"] | None  # None: the values are written uncorrected, in plain JAX only


class MixerWeights(NamedTuple):
    conv: Float[Array, "taps channels"]
    log_rate: Float[Array, " heads"]  # this and the rest are f32
    step_bias: Float[Array, " heads"]
    norm: Float[Array, " value_dim"]


class DecodeRows(NamedTuple):
    slots: Int[Array, " rows"]  # -1 for an idle row
    starts: Int[Array, " rows"]  # at 0 a row starts from nothing, whatever its slot holds
    counts: Int[Array, " rows"]  # real tokens; the others' outputs are 0
