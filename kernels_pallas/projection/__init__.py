"""Products of a few rows with a large weight, which take as long as reading the weight."""

from kernels_pallas.projection.api import (
    MAX_NARROW_ROWS,
    MAX_ROWS,
    add_norm_linear,
    fits,
    linear,
    linear_by_expert,
    linear_by_tile,
    select,
    takes_norm,
)
from kernels_pallas.projection.inputs import AddNorm

__all__ = [
    "MAX_NARROW_ROWS",
    "MAX_ROWS",
    "AddNorm",
    "add_norm_linear",
    "fits",
    "linear",
    "linear_by_expert",
    "linear_by_tile",
    "select",
    "takes_norm",
]
