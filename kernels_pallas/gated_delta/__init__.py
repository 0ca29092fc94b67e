"""The gated delta rule of Gated DeltaNet.

Each value head keeps an f32 state S of `[value_dim, key_dim]`. For every token:

    S = exp(log_decay) * S
    S = S + outer(beta * (v - S @ k), k)
    output = S @ q

A token with `log_decay = 0` and `beta = 0` leaves the state as it was, which is how padding is expressed. With no
`beta` the second line is `S = S + outer(v, k)`, the recurrence of Mamba2.
"""

from kernels_pallas.gated_delta.api import (
    convolve_tiles,
    delta_rule_chunks,
    delta_rule_step,
    mix_tokens,
    norm_tiles,
    select,
    select_chunks,
    select_mixer,
    takes_tiles,
)
from kernels_pallas.gated_delta.inputs import UNIT_EPS, DecodeRows, DeltaInputs, Journal, MixerWeights
from kernels_pallas.gated_delta.journal import empty_journal, flush_row
from kernels_pallas.gated_delta.plain import delta_rule_sequences

__all__ = [
    "UNIT_EPS",
    "DecodeRows",
    "DeltaInputs",
    "Journal",
    "MixerWeights",
    "convolve_tiles",
    "delta_rule_chunks",
    "delta_rule_sequences",
    "delta_rule_step",
    "empty_journal",
    "flush_row",
    "mix_tokens",
    "norm_tiles",
    "select",
    "select_chunks",
    "select_mixer",
    "takes_tiles",
]
