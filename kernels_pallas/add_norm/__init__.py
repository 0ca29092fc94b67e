"""Adds a layer's output to the residual stream, and takes the RMS norm of the sum for the next."""

from kernels_pallas.add_norm.api import MAX_LOGITS, add_norm, add_norm_logits, norm, select
from kernels_pallas.add_norm.plain import rms_norm

__all__ = ["MAX_LOGITS", "add_norm", "add_norm_logits", "norm", "rms_norm", "select"]
