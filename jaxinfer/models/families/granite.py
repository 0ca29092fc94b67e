"""Granite MoE: Llama's attention with experts, and constant multipliers in four places."""

import dataclasses

from jaxinfer.models.config import ModelConfig, Multipliers
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder, read_moe
from jaxinfer.models.families.options import Options


def read(options: Options) -> ModelConfig:
    bias, scale = options.flag("attention_bias"), options.number("attention_multiplier", 1)
    attention, max_length = read_attention(options, scale=scale, qkv_bias=bias, output_bias=bias)
    mixers = attention_everywhere(options, attention)
    moe = read_moe(options, "intermediate_size", name="block_sparse_moe")
    multipliers = Multipliers(
        embedding=options.number("embedding_multiplier", 1),
        residual=options.number("residual_multiplier", 1),
        logits=1 / options.number("logits_scaling", 1),
    )
    config = read_decoder(options, "granitemoe", mixers, max_length, feed_forwards=[moe] * len(mixers))
    return dataclasses.replace(config, multipliers=multipliers)
