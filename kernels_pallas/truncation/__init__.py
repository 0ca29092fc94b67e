"""Finds where top-k and top-p cut each row of logits, exactly and with no sort of the vocabulary."""

from kernels_pallas.truncation.api import best_and_cut, select
from kernels_pallas.truncation.inputs import Filters, Logits

__all__ = ["Filters", "Logits", "best_and_cut", "select"]
