"""Qwen3.5, 3.6 and Qwen3-Next: Gated DeltaNet layers, with gated attention in every fourth."""

from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.models.config import MixerConfig, ModelConfig
from jaxinfer.models.families.common import check_divides, read_attention, read_decoder, read_mixers
from jaxinfer.models.families.entries import Entries
from jaxinfer.models.families.qwen import read_sparse_layers
from jaxinfer.models.gated_delta_net import GatedDeltaConfig


def read_dense(entries: Entries) -> ModelConfig:
    entries.lift("text_config")
    return read_decoder(entries, "qwen3_5", *_read_mixers(entries), norm_offset=1.0)


def read_with_experts(entries: Entries) -> ModelConfig:
    entries.lift("text_config")
    entries.require("norm_topk_prob", True)
    return _read_sparse(entries, "qwen3_5_moe", renormalise=True)


def read_next(entries: Entries) -> ModelConfig:
    return _read_sparse(entries, "qwen3_next", renormalise=entries.flag("norm_topk_prob", True))


def _read_sparse(entries: Entries, family: str, renormalise: bool) -> ModelConfig:
    shared_size = entries.count("shared_expert_intermediate_size")
    feed_forwards = read_sparse_layers(entries, renormalise=renormalise, shared_size=shared_size)
    return read_decoder(entries, family, *_read_mixers(entries), feed_forwards=feed_forwards, norm_offset=1.0)


def _read_mixers(entries: Entries) -> tuple[tuple[MixerConfig, ...], int]:
    entries.require("attn_output_gate", True)
    entries.require("output_gate_type", "swish", "silu")  # DeltaNet's gate; attention's is always a sigmoid
    entries.require("mamba_ssm_dtype", "float32")

    bias = entries.flag("attention_bias")
    attention, max_model_len = read_attention(
        entries, head_dim=256, partial_rotary=0.25, qkv_bias=bias, output_bias=bias, qk_norm=True, gated=True
    )
    delta = GatedDeltaConfig(
        heads=entries.count("linear_num_value_heads", 32),
        key_heads=entries.count("linear_num_key_heads", 16),
        key_dim=entries.count("linear_key_head_dim", 128),
        value_dim=entries.count("linear_value_head_dim", 128),
        conv_taps=entries.count("linear_conv_kernel_dim", 4),
    )
    check_divides("linear_num_key_heads", delta.key_heads, "linear_num_value_heads", delta.heads)
    if not 2 <= delta.conv_taps <= TILE_WIDTH:
        raise ValueError(f"The config's linear_conv_kernel_dim is {delta.conv_taps}; it must be 2 to {TILE_WIDTH}.")

    pattern = ["linear_attention"] * (entries.count("full_attention_interval", 4) - 1) + ["full_attention"]
    return read_mixers(entries, {"linear_attention": delta, "full_attention": attention}, pattern), max_model_len
