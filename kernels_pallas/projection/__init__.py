"""Products of a few rows with a large weight, which take as long as reading the weight."""

from kernels_pallas.projection.api import (
    HOPPER,
    MAX_ROWS,
    add_norm_linear,
    fits,
    linear,
    linear_by_expert,
    linear_by_tile,
    mix_experts,
    select,
    suits,
    takes_mix,
    takes_norm,
)
from kernels_pallas.projection.inputs import AddNorm, SharedExpert

__all__ = [
    "HOPPER",
    "MAX_ROWS",
    "AddNorm",
    "SharedExpert",
    "add_norm_linear",
    "fits",
    "linear",
    "linear_by_expert",
    "linear_by_tile",
    "mix_experts",
    "select",
    "suits",
    "takes_mix",
    "takes_norm",
]
