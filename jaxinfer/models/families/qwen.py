"""Qwen2 and 2.5, which add a bias to queries, keys and values, and Qwen3 and its MoE, which normalise q and k."""

from typing import Any

from jaxinfer.core.validation import is_integer
from jaxinfer.models.config import MixerConfig, ModelConfig
from jaxinfer.models.families.common import (
    attention_everywhere,
    count_layers,
    read_attention,
    read_decoder,
    read_mlp,
    read_moe,
)
from jaxinfer.models.families.entries import Entries
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig


def read_qwen2(entries: Entries) -> ModelConfig:
    _require_no_window(entries)
    attention, max_model_len = read_attention(entries, qkv_bias=True)
    return read_decoder(entries, "qwen2", attention_everywhere(entries, attention), max_model_len)


def read_qwen3(entries: Entries) -> ModelConfig:
    return read_decoder(entries, "qwen3", *_read_qwen3_mixers(entries, head_dim=128))


def read_qwen3_moe(entries: Entries) -> ModelConfig:
    entries.explicit.pop("max_window_layers", None)  # here a window would apply to every layer
    feed_forwards = read_sparse_layers(entries, renormalise=entries.flag("norm_topk_prob"))
    return read_decoder(entries, "qwen3_moe", *_read_qwen3_mixers(entries, head_dim=None), feed_forwards=feed_forwards)


def read_sparse_layers(entries: Entries, **features: Any) -> list[MLPConfig | MoEConfig]:
    """Experts in every `decoder_sparse_step`-th layer, except in the `mlp_only_layers`."""
    moe = read_moe(entries, "num_experts", "moe_intermediate_size", **features)
    step, dense = entries.count("decoder_sparse_step", 1), entries.items("mlp_only_layers", int)
    entries.explicit["mlp_only_layers"] = dense
    entries.passes_over("intermediate_size")  # given even where no layer is dense
    layers = range(count_layers(entries))
    return [read_mlp(entries) if layer in dense or (layer + 1) % step else moe for layer in layers]


def _read_qwen3_mixers(entries: Entries, head_dim: int | None) -> tuple[tuple[MixerConfig, ...], int]:
    _require_no_window(entries)
    bias = entries.flag("attention_bias")
    attention, max_model_len = read_attention(entries, head_dim=head_dim, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return attention_everywhere(entries, attention), max_model_len


def _require_no_window(entries: Entries) -> None:
    """A window applies only when its switch is on, and then to the layers from `max_window_layers` on."""
    entries.take("sliding_window")
    entries.take("max_window_layers")
    first: Any = entries.explicit.get("max_window_layers")
    if entries.explicit.get("sliding_window", 1) is None or (is_integer(first) and first >= count_layers(entries)):
        entries.take("use_sliding_window")
        entries.explicit["use_sliding_window"] = False
    else:
        entries.require("use_sliding_window", False)
