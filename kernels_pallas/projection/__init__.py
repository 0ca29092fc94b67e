"""Products of a few rows with a large weight, which take as long as reading the weight."""

from kernels_pallas.projection.api import add_norm_linear, linear, linear_by_expert, select, takes_norm

__all__ = ["add_norm_linear", "linear", "linear_by_expert", "select", "takes_norm"]
