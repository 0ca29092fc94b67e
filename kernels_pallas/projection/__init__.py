"""Products of a few rows with a large weight, which take as long as reading the weight."""

from kernels_pallas.projection.api import linear, linear_by_expert, select

__all__ = ["linear", "linear_by_expert", "select"]
