"""Qwen2 and 2.5, which add a bias to queries, keys and values, and Qwen3 and its MoE, which normalise q and k."""

from typing import Any

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    attention_everywhere,
    count_layers,
    read_attention,
    read_decoder,
    read_mlp,
    read_moe,
    read_switched_window,
    some_sliding,
)
from jaxinfer.models.families.family import QWEN_VARIANTS, Family, single_experts
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig, SoftmaxRouter


def read_qwen2(reader: ConfigReader) -> ModelConfig:
    attention, max_model_len = read_attention(reader, qkv_bias=True, window=read_switched_window(reader, 4096))
    return read_decoder(reader, "qwen2", _later_layers_slide(reader, attention), max_model_len)


def read_qwen3(reader: ConfigReader) -> ModelConfig:
    attention, max_model_len = _read_qwen3_attention(reader, head_dim=128)
    return read_decoder(reader, "qwen3", _later_layers_slide(reader, attention), max_model_len)


def read_qwen3_moe(reader: ConfigReader) -> ModelConfig:
    reader.passes_over("max_window_layers")  # here a window applies to every layer
    feed_forwards = read_sparse_layers(reader, router=SoftmaxRouter(reader.flag("norm_topk_prob")))
    attention, max_model_len = _read_qwen3_attention(reader, head_dim=None)
    mixers = attention_everywhere(reader, attention)
    return read_decoder(reader, "qwen3_moe", mixers, max_model_len, feed_forwards=feed_forwards)


def read_sparse_layers(reader: ConfigReader, **features: Any) -> list[MLPConfig | MoEConfig]:
    """Experts in every `decoder_sparse_step`-th layer, except in the `mlp_only_layers`."""
    moe = read_moe(reader, "num_experts", "moe_intermediate_size", **features)
    step, dense = reader.count("decoder_sparse_step", 1), reader.items("mlp_only_layers", int)
    reader.explicit["mlp_only_layers"] = dense
    reader.passes_over("intermediate_size")  # given even where no layer is dense
    layers = range(count_layers(reader))
    return [read_mlp(reader) if layer in dense or (layer + 1) % step else moe for layer in layers]


def _read_qwen3_attention(reader: ConfigReader, head_dim: int | None) -> tuple[AttentionConfig, int]:
    bias, window = reader.flag("attention_bias"), read_switched_window(reader, 4096)
    return read_attention(reader, head_dim=head_dim, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)


def _later_layers_slide(reader: ConfigReader, attention: AttentionConfig) -> tuple[MixerConfig, ...]:
    reader.passes_over("max_window_layers")
    first = reader.count("max_window_layers", 28, zero=True) if attention.window else count_layers(reader)
    return some_sliding(reader, attention, [layer >= first for layer in range(count_layers(reader))])


QWEN2, QWEN3 = Family(read_qwen2), Family(read_qwen3)
QWEN3_MOE = Family(read_qwen3_moe, variants=QWEN_VARIANTS, published=single_experts("mlp"))
