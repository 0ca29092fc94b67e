"""Qwen2 and 2.5, which add a bias to queries, keys and values, and Qwen3 and its MoE, which normalise q and k."""

from typing import Any

from jaxinfer.core.validation import is_integer
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    attention_everywhere,
    count_layers,
    read_attention,
    read_decoder,
    read_mlp,
    read_moe,
)
from jaxinfer.models.families.family import QWEN_VARIANTS, Family, single_experts
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig, SoftmaxRouter


def read_qwen2(reader: ConfigReader) -> ModelConfig:
    _require_no_window(reader)
    attention, max_model_len = read_attention(reader, qkv_bias=True)
    return read_decoder(reader, "qwen2", attention_everywhere(reader, attention), max_model_len)


def read_qwen3(reader: ConfigReader) -> ModelConfig:
    return read_decoder(reader, "qwen3", *_read_qwen3_mixers(reader, head_dim=128))


def read_qwen3_moe(reader: ConfigReader) -> ModelConfig:
    reader.explicit.pop("max_window_layers", None)  # here a window would apply to every layer
    feed_forwards = read_sparse_layers(reader, router=SoftmaxRouter(reader.flag("norm_topk_prob")))
    return read_decoder(reader, "qwen3_moe", *_read_qwen3_mixers(reader, head_dim=None), feed_forwards=feed_forwards)


def read_sparse_layers(reader: ConfigReader, **features: Any) -> list[MLPConfig | MoEConfig]:
    """Experts in every `decoder_sparse_step`-th layer, except in the `mlp_only_layers`."""
    moe = read_moe(reader, "num_experts", "moe_intermediate_size", **features)
    step, dense = reader.count("decoder_sparse_step", 1), reader.items("mlp_only_layers", int)
    reader.explicit["mlp_only_layers"] = dense
    reader.passes_over("intermediate_size")  # given even where no layer is dense
    layers = range(count_layers(reader))
    return [read_mlp(reader) if layer in dense or (layer + 1) % step else moe for layer in layers]


def _read_qwen3_mixers(reader: ConfigReader, head_dim: int | None) -> tuple[tuple[MixerConfig, ...], int]:
    _require_no_window(reader)
    bias = reader.flag("attention_bias")
    attention, max_model_len = read_attention(reader, head_dim=head_dim, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return attention_everywhere(reader, attention), max_model_len


def _require_no_window(reader: ConfigReader) -> None:
    """A window applies only when its switch is on, and then to the layers from `max_window_layers` on."""
    reader.take("sliding_window")
    reader.take("max_window_layers")
    first: Any = reader.explicit.get("max_window_layers")
    if reader.explicit.get("sliding_window", 1) is None or (is_integer(first) and first >= count_layers(reader)):
        reader.take("use_sliding_window")
        reader.explicit["use_sliding_window"] = False
    else:
        reader.require("use_sliding_window", False)


QWEN2, QWEN3 = Family(read_qwen2), Family(read_qwen3)
QWEN3_MOE = Family(read_qwen3_moe, variants=QWEN_VARIANTS, published=single_experts("mlp"))
