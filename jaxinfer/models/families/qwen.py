"""Qwen2 and 2.5, which add a bias to queries, keys and values, and Qwen3, which normalises queries and keys."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder
from jaxinfer.models.families.options import Options


def read_qwen2(options: Options) -> ModelConfig:
    _require_no_window(options)
    options.require("attention_bias", True)
    attention, max_length = read_attention(options, qkv_bias=True)
    return read_decoder(options, "qwen2", attention_everywhere(options, attention), max_length)


def read_qwen3(options: Options) -> ModelConfig:
    _require_no_window(options)
    bias = options.flag("attention_bias")
    attention, max_length = read_attention(options, head_dim=128, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return read_decoder(options, "qwen3", attention_everywhere(options, attention), max_length)


def _require_no_window(options: Options) -> None:
    options.require("use_sliding_window", False)
    options.take("sliding_window")  # both apply only when that switch is on
    options.take("max_window_layers")
