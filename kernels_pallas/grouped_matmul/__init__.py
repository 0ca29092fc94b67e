"""Multiplies each group of rows by its own matrix, as the experts of a mixture need."""

from kernels_pallas.grouped_matmul.api import grouped_matmul, select

__all__ = ["grouped_matmul", "select"]
