"""Products of a few rows with a large weight, which take as long as reading the weight."""

from kernels_pallas.projection.api import MAX_NARROW_ROWS, add_norm_linear, linear, linear_by_expert, select, takes_norm
from kernels_pallas.projection.inputs import AddNorm

__all__ = ["MAX_NARROW_ROWS", "AddNorm", "add_norm_linear", "linear", "linear_by_expert", "select", "takes_norm"]
