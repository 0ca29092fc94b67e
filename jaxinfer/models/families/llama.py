"""Llama 2 and 3, and SmolLM2."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder, read_mlp
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader


def read(reader: ConfigReader) -> ModelConfig:
    bias = reader.flag("attention_bias")
    attention, max_model_len = read_attention(reader, qkv_bias=bias, output_bias=bias)
    mixers = attention_everywhere(reader, attention)
    mlp = read_mlp(reader, bias=reader.flag("mlp_bias"))
    return read_decoder(reader, "llama", mixers, max_model_len, feed_forwards=[mlp] * len(mixers))


LLAMA = Family(read)
