"""OLMo 3: norms after each part of a layer and none before it, and a window in three layers of four."""

import dataclasses

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import read_attention, read_decoder, read_window, some_sliding
from jaxinfer.models.families.family import POST_NORMS, Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.families.rope import FULL, split_rope


def read(reader: ConfigReader) -> ModelConfig:
    reader.assume(rms_norm_eps=1e-5)
    usual = {"rope_theta": reader.section("rope_parameters").get("rope_theta", reader.take("rope_theta", 5e5))}
    split_rope(reader, usual, usual)
    bias, window = reader.flag("attention_bias"), read_window(reader, 4096)
    attention, max_model_len = read_attention(
        reader, layer_type=FULL, qkv_bias=bias, output_bias=bias, qk_norm=True, joint_norm=True, window=window
    )
    mixers = some_sliding(reader, attention, [True, True, True, False], own_rope=True)
    return dataclasses.replace(read_decoder(reader, "olmo3", mixers, max_model_len), pre_norms=False, post_norms=True)


OLMO3 = Family(read, POST_NORMS)
