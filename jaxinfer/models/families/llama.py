"""Llama 2 and 3, and SmolLM2."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder, read_mlp
from jaxinfer.models.families.entries import Entries


def read(entries: Entries) -> ModelConfig:
    bias = entries.flag("attention_bias")
    attention, max_model_len = read_attention(entries, qkv_bias=bias, output_bias=bias)
    mixers = attention_everywhere(entries, attention)
    mlp = read_mlp(entries, bias=entries.flag("mlp_bias"))
    return read_decoder(entries, "llama", mixers, max_model_len, feed_forwards=[mlp] * len(mixers))
