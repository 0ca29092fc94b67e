"""Causal attention over whole sequences, with no cache and with a gradient."""

from kernels_pallas.whole_attention.api import whole_attention
from kernels_pallas.whole_attention.plain import attention_weights, within

__all__ = ["attention_weights", "whole_attention", "within"]
