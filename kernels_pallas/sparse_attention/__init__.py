"""Attention to the blocks of tokens that an indexer scores highest. It has only a plain version."""

from kernels_pallas.sparse_attention.api import select
from kernels_pallas.sparse_attention.paged import attend_in_pages, best_blocks_in_pages, read_tokens
from kernels_pallas.sparse_attention.whole import attend_in_rows, best_blocks_in_rows, block_ends, weights_in_rows

__all__ = [
    "attend_in_pages",
    "attend_in_rows",
    "best_blocks_in_pages",
    "best_blocks_in_rows",
    "block_ends",
    "read_tokens",
    "select",
    "weights_in_rows",
]
