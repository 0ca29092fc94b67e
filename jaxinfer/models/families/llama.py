"""Llama 2 and 3, and SmolLM2."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder, read_mlp
from jaxinfer.models.families.options import Options


def read(options: Options) -> ModelConfig:
    bias = options.flag("attention_bias")
    attention, max_length = read_attention(options, qkv_bias=bias, output_bias=bias)
    mixers = attention_everywhere(options, attention)
    mlp = read_mlp(options, bias=options.flag("mlp_bias"))
    return read_decoder(options, "llama", mixers, max_length, feed_forwards=[mlp] * len(mixers))
