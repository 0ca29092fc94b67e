"""Qwen2 and 2.5, which add a bias to queries, keys and values, and Qwen3 and its MoE, which normalise q and k."""

from typing import Any

from jaxinfer.models.config import MixerConfig, ModelConfig
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder, read_mlp, read_moe
from jaxinfer.models.families.options import Options
from jaxinfer.models.mlp import MLPConfig
from jaxinfer.models.moe import MoEConfig


def read_qwen2(options: Options) -> ModelConfig:
    _require_no_window(options)
    options.require("attention_bias", True)
    attention, max_length = read_attention(options, qkv_bias=True)
    return read_decoder(options, "qwen2", attention_everywhere(options, attention), max_length)


def read_qwen3(options: Options) -> ModelConfig:
    return read_decoder(options, "qwen3", *_read_qwen3_mixers(options, head_dim=128))


def read_qwen3_moe(options: Options) -> ModelConfig:
    feed_forwards = read_sparse_layers(options, renormalise=options.flag("norm_topk_prob"))
    return read_decoder(options, "qwen3_moe", *_read_qwen3_mixers(options, head_dim=None), feed_forwards=feed_forwards)


def read_sparse_layers(options: Options, **features: Any) -> list[MLPConfig | MoEConfig]:
    """Experts in every `decoder_sparse_step`-th layer, except in the `mlp_only_layers`."""
    moe = read_moe(options, "moe_intermediate_size", **features)
    step, dense = options.count("decoder_sparse_step", 1), options.items("mlp_only_layers", int)
    options.take("intermediate_size")  # given even where no layer is dense
    layers = range(options.count("num_hidden_layers"))
    return [read_mlp(options) if layer in dense or (layer + 1) % step else moe for layer in layers]


def _read_qwen3_mixers(options: Options, head_dim: int | None) -> tuple[tuple[MixerConfig, ...], int]:
    _require_no_window(options)
    bias = options.flag("attention_bias")
    attention, max_length = read_attention(options, head_dim=head_dim, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return attention_everywhere(options, attention), max_length


def _require_no_window(options: Options) -> None:
    options.require("use_sliding_window", False)
    options.take("sliding_window")  # both apply only when that switch is on
    options.take("max_window_layers")
