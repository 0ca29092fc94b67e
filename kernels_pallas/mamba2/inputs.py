"""The weights of a Mamba2 mixer, on one device."""

from typing import NamedTuple

from jaxtyping import Array, Float

STATE_DIM = 128  # the one that the kernel takes: a channel of B or C to each thread


class MixerWeights(NamedTuple):
    conv: Float[Array, "taps channels"]  # the channels are x, then B, then C
    conv_bias: Float[Array, " channels"] | None
    log_rate: Float[Array, " heads"]  # this and the rest are f32
    step_bias: Float[Array, " heads"]
    skip: Float[Array, " heads"]
    norm: Float[Array, " heads*head_dim"]
