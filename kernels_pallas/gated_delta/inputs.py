"""The inputs of the delta rule, and of the mixer around it."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

DIM = 128  # of keys and of values, in every kernel but the step's
TOKEN_BLOCK = 16  # of a tile, in registers at a time in the kernels around prefill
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


class Journal(NamedTuple):
    """What a run of decoding steps has added to each row's state, and not yet stored in it.

    Half of a step's traffic is the writing of the states. An entry is far smaller than one, so most steps only add an
    entry, and replay the earlier ones in registers: `S = decay * S + outer(update, key)`. Mamba2's states grow in the
    same way. Where its heads are smaller than `dim`, the rest of an update is not used.
    """

    vectors: Float[Array, "rows heads entries 2 dim"]  # the update and the key; this and the next are f32
    decays: Float[Array, "rows heads entries"]
    # Of the next step, and the same for every row that takes it.
    length: Int[Array, "1"] | None = None
    flushes: Int[Array, "1"] | None = None  # 1 if it stores the states. It must, once the journal is full
