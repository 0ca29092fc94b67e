"""Causal grouped-query attention over a pool of pages."""

from kernels_pallas.paged_attention.api import paged_attention, select
from kernels_pallas.paged_attention.layout import TokenSplit, storage_dtype, write_pages
from kernels_pallas.paged_attention.merge import merge_parts, part_weights

__all__ = ["TokenSplit", "merge_parts", "paged_attention", "part_weights", "select", "storage_dtype", "write_pages"]
