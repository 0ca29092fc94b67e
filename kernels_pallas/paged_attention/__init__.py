"""Causal grouped-query attention over a pool of pages."""

from kernels_pallas.paged_attention.api import (
    MAX_JOINT_NORM_TOKENS,
    MAX_LATENT_QUERIES,
    MAX_PREPARED_TOKENS,
    paged_attention,
    prepare_heads,
    prepare_latents,
    select,
    select_inputs,
    select_latent,
    select_latent_inputs,
    select_sliding,
)
from kernels_pallas.paged_attention.inputs import HeadNorms, LatentWeights, Turn
from kernels_pallas.paged_attention.layout import TokenSplit, storage_dtype, write_pages
from kernels_pallas.paged_attention.merge import merge_parts, part_weights

__all__ = [
    "MAX_JOINT_NORM_TOKENS",
    "MAX_LATENT_QUERIES",
    "MAX_PREPARED_TOKENS",
    "HeadNorms",
    "LatentWeights",
    "TokenSplit",
    "Turn",
    "merge_parts",
    "paged_attention",
    "part_weights",
    "prepare_heads",
    "prepare_latents",
    "select",
    "select_inputs",
    "select_latent",
    "select_latent_inputs",
    "select_sliding",
    "storage_dtype",
    "write_pages",
]
