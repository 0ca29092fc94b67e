"""Gemma 3: norms before and after each part of a layer, GELU, and a window in five layers of six."""

import dataclasses
from collections.abc import Sequence

from jaxinfer.core.limits import MAX_LAYERS
from jaxinfer.models.config import ModelConfig, Multipliers
from jaxinfer.models.families.common import read_attention, read_decoder, read_window, some_sliding
from jaxinfer.models.families.family import POST_NORMS, Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.families.rope import FULL, split_rope
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig

PREFIXES = ("model.", "model.language_model.", "language_model.model.")


def read(reader: ConfigReader) -> ModelConfig:
    read_text_config(reader)
    reader.assume(vocab_size=262208, num_hidden_layers=26)
    reader.require("use_bidirectional_attention", False)
    reader.restates("attn_logit_softcapping")
    split_rope(reader, {"rope_theta": 1e6}, {"rope_theta": reader.take("rope_local_base_freq", 1e4)})
    bias, window = reader.flag("attention_bias"), read_window(reader, 4096)
    scale = reader.count("query_pre_attn_scalar", 256) ** -0.5
    attention, max_model_len = read_attention(
        reader, layer_type=FULL, scale=scale, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
    )
    period = reader.count("sliding_window_pattern", 6, maximum=MAX_LAYERS)
    mixers = some_sliding(reader, attention, [True] * (period - 1) + [False], own_rope=True)
    mlps = [MLPConfig(reader.count("intermediate_size"), activation="gelu_tanh")] * len(mixers)
    return read_gemma(reader, "gemma3", mixers, mlps, max_model_len, norm_offset=1.0)


def read_text_config(reader: ConfigReader) -> None:
    """Published configs leave out whatever equals transformers' default."""
    reader.lift("text_config")
    reader.assume(hidden_size=2304, intermediate_size=9216, max_position_embeddings=131072, tie_word_embeddings=True)
    reader.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    reader.require("hidden_activation", "gelu_pytorch_tanh")
    reader.restates("hidden_act", "gelu_pytorch_tanh")


def read_gemma(
    reader: ConfigReader,
    family: str,
    mixers: tuple[MixerConfig, ...],
    feed_forwards: Sequence[MLPConfig | MoEConfig],
    max_model_len: int,
    norm_offset: float = 0.0,
) -> ModelConfig:
    config = read_decoder(reader, family, mixers, max_model_len, feed_forwards=feed_forwards, norm_offset=norm_offset)
    cap = None if reader.take("final_logit_softcapping") is None else reader.number("final_logit_softcapping")
    multipliers = Multipliers(embedding=config.hidden_size**0.5, logit_cap=cap)
    return dataclasses.replace(config, post_norms=True, multipliers=multipliers)


GEMMA3 = Family(read, POST_NORMS, prefixes=PREFIXES)
