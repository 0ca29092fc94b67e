"""Granite: Llama's attention, with constant multipliers in four places. Granite 3 has experts, and 4.0-H has Mamba2."""

import dataclasses
import math
from collections.abc import Sequence

from jaxinfer.core.limits import MAX_HEADS
from jaxinfer.core.quoting import quoted
from jaxinfer.models.config import MixerConfig, ModelConfig, Multipliers
from jaxinfer.models.families.common import (
    attention_everywhere,
    check_divides,
    read_attention,
    read_decoder,
    read_mixers,
    read_moe,
)
from jaxinfer.models.families.entries import Entries
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.mamba2 import Mamba2Config
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.rotary import Rotary


def read(entries: Entries) -> ModelConfig:
    attention, max_model_len = _read_attention(entries)
    moe = read_moe(entries, "num_local_experts", "intermediate_size", name="block_sparse_moe")
    return _read_decoder(entries, "granitemoe", attention_everywhere(entries, attention), moe, max_model_len)


def read_hybrid(entries: Entries) -> ModelConfig:
    entries.rename("layers_block_type", "layer_types")
    attention, max_model_len = _read_attention(entries)
    entries.require("position_embedding_type", "rope", "nope")
    entries.restates("normalization_function", "rmsnorm")
    if entries.take("position_embedding_type") != "rope":
        attention = dataclasses.replace(attention, rotary=Rotary(()))
    mamba = _read_mamba(entries)
    # transformers 5 renamed both kinds.
    kinds: dict[str, MixerConfig] = {"mamba": mamba, "attention": attention}
    mixers = read_mixers(entries, kinds | {"linear_attention": mamba, "full_attention": attention}, ["mamba"])

    shared = MLPConfig(entries.count("shared_intermediate_size", 1024), name="shared_mlp", fused=True)
    feed_forward: MLPConfig | MoEConfig = shared
    if entries.take("num_local_experts") != 0:
        feed_forward = read_moe(
            entries, "num_local_experts", "intermediate_size", name="block_sparse_moe", beside=shared
        )
    # These are for training, for a way of computing that gives the same result, or for experts where there are none.
    entries.passes_over("init_method", "time_step_min", "time_step_max", "mamba_chunk_size")
    entries.passes_over("intermediate_size", "num_experts_per_tok")
    return _read_decoder(entries, "granitemoehybrid", mixers, feed_forward, max_model_len)


def _read_attention(entries: Entries) -> tuple[AttentionConfig, int]:
    bias, scale = entries.flag("attention_bias"), entries.number("attention_multiplier", 1)
    return read_attention(entries, scale=scale, qkv_bias=bias, output_bias=bias)


def _read_mamba(entries: Entries) -> Mamba2Config:
    heads, groups = entries.count("mamba_n_heads", 128, maximum=MAX_HEADS), entries.count("mamba_n_groups", 1)
    size = entries.count("mamba_expand", 2) * entries.count("hidden_size")
    check_divides("mamba_n_groups", groups, "mamba_n_heads", heads)
    check_divides("mamba_n_heads", heads, "mamba_expand times hidden_size", size)
    entries.require("mamba_d_head", size // heads, "auto")
    return Mamba2Config(
        heads=heads,
        groups=groups,
        head_dim=size // heads,
        state_dim=entries.count("mamba_d_state", 256),
        conv_taps=entries.count("mamba_d_conv", 4),
        conv_bias=entries.flag("mamba_conv_bias", True),
        projection_bias=entries.flag("mamba_proj_bias"),
        step_limits=_read_step_limits(entries),
    )


def _read_step_limits(entries: Entries) -> tuple[float, float]:
    limits = entries.take("time_step_limit", (0.0, math.inf))
    entries.passes_over("time_step_limit")
    try:  # transformers 5 writes infinity as {"__float__": "Infinity"}
        low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in limits)
    except (TypeError, ValueError, KeyError, OverflowError):
        low = high = math.nan
    if not 0 <= low <= high:
        raise ValueError(f"The config's time_step_limit is {quoted(limits)}; it must be a lower and an upper limit.")
    return low, high


def _read_decoder(
    entries: Entries,
    family: str,
    mixers: Sequence[MixerConfig],
    feed_forward: MLPConfig | MoEConfig,
    max_model_len: int,
) -> ModelConfig:
    multipliers = Multipliers(
        embedding=entries.number("embedding_multiplier", 1),
        residual=entries.number("residual_multiplier", 1),
        logits=1 / entries.number("logits_scaling", 1),
    )
    config = read_decoder(entries, family, tuple(mixers), max_model_len, feed_forwards=[feed_forward] * len(mixers))
    return dataclasses.replace(config, multipliers=multipliers)
