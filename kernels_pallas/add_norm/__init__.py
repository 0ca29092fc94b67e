"""Adds a layer's output to the residual stream, and takes the RMS norm of the sum for the next."""

from kernels_pallas.add_norm.api import add_norm, select
from kernels_pallas.add_norm.plain import rms_norm

__all__ = ["add_norm", "rms_norm", "select"]
