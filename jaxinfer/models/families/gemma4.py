"""Gemma 4: Gemma 3's layers, with larger heads in full attention. The larger models may have experts, and the smaller
have an embedding for each layer, and last layers that read the keys and values of earlier ones."""

import dataclasses
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_HEADS
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    check_divides,
    read_attention,
    read_mixers,
    read_moe,
    read_window,
)
from jaxinfer.models.families.family import POST_NORMS, Family, projections
from jaxinfer.models.families.gemma3 import PREFIXES, read_gemma, read_text_config
from jaxinfer.models.families.reader import ConfigReader, not_implemented
from jaxinfer.models.families.rope import FULL, SLIDING, read_rope, split_rope
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.norm import NormConfig
from jaxinfer.models.layers.parallel_moe import ParallelMoEConfig

_NAMES = {
    **POST_NORMS,
    "layer_scale": "layer_scalar",
    "router": "router.proj.weight",
    "router.norm": "router.scale",
    **dict.fromkeys(["experts.gate", "experts.up"], "experts.gate_up_proj"),
    "experts.down": "experts.down_proj",
    "experts.scales": "router.per_expert_scale",
    "experts.norm": "pre_feedforward_layernorm_2.weight",
    "experts.post_norm": "post_feedforward_layernorm_2.weight",
    "mlp.post_norm": "post_feedforward_layernorm_1.weight",
    "per_layer.embedding": "embed_tokens_per_layer.weight",
    "per_layer.projection": "per_layer_model_projection.weight",
    "per_layer.norm": "per_layer_projection_norm.weight",
    "per_layer.gate": "per_layer_input_gate.weight",
    "per_layer.output": "per_layer_projection.weight",
    "per_layer.post_norm": "post_per_layer_input_norm.weight",
}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


def read(reader: ConfigReader) -> ModelConfig:
    read_text_config(reader)
    reader.assume(vocab_size=262144, num_hidden_layers=30)
    reader.require("use_bidirectional_attention", "vision")  # which is only among an image's tokens
    mixers, max_model_len = _read_mixers(reader)
    mixers = _share_keys(mixers, reader.count("num_kv_shared_layers", 0, zero=True))
    size, doubles = reader.count("intermediate_size"), reader.flag("use_double_wide_mlp")
    sizes = [size * 2 if doubles and mixer.kv_source is not None else size for mixer in mixers]
    config = read_gemma(reader, "gemma4", mixers, [_read_feed_forward(reader, each) for each in sizes], max_model_len)
    reader.passes_over("vocab_size_per_layer_input")
    if embedding_size := reader.count("hidden_size_per_layer_input", 256, zero=True):
        reader.require("vocab_size_per_layer_input", config.vocab_size)
        reader.count("vocab_size_per_layer_input", config.vocab_size)
    return dataclasses.replace(config, layer_embedding_size=embedding_size, scaled_layers=True)


def _read_mixers(reader: ConfigReader) -> tuple[tuple[AttentionConfig, ...], int]:
    split_rope(reader, {} if reader.section("rope_parameters") else _FULL_ROPE, {})
    bias, window = reader.flag("attention_bias"), read_window(reader, 512)
    sliding, max_model_len = read_attention(
        reader, layer_type=SLIDING, scale=1.0, qkv_bias=bias, output_bias=bias, qk_norm=True, value_norm=True
    )
    full = dataclasses.replace(sliding, keys_as_values=reader.flag("attention_k_eq_v"))
    kinds: Any = {FULL: full} | ({SLIDING: dataclasses.replace(sliding, window=window)} if window else {})
    mixers: Any = (*read_mixers(reader, kinds, [SLIDING] * 5 + [FULL])[:-1], full)  # the last is always full

    reader.passes_over("global_head_dim", "num_global_key_value_heads", "per_layer_config")
    of_full = {"head_dim": reader.take("global_head_dim", 512)}
    of_full["num_key_value_heads"] = reader.take("num_global_key_value_heads") if full.keys_as_values else None
    by_layer = ConfigReader(
        {str(key).lstrip("0") or "0": each for key, each in reader.section("per_layer_config").items()}
    )
    is_listed = reader.take("per_layer_config") is not None
    own = (by_layer.section(str(n)) if is_listed else {} if each.window else of_full for n, each in enumerate(mixers))
    return tuple(_with_heads(reader, *pair) for pair in zip(mixers, own, strict=True)), max_model_len


def _with_heads(reader: ConfigReader, attention: AttentionConfig, entries: dict[str, Any]) -> AttentionConfig:
    own = ConfigReader(entries)
    head_dim = own.count("head_dim", attention.head_dim, maximum=MAX_HEADS)
    kv_heads = own.count("num_key_value_heads", attention.kv_heads)
    check_divides("num_key_value_heads", kv_heads, "num_attention_heads", attention.heads)
    if own.unread():
        raise not_implemented("per_layer_config", own.unread(), "head_dim and num_key_value_heads there")
    rotary, _ = read_rope(reader, head_dim, layer_type=SLIDING if attention.window else FULL)
    return dataclasses.replace(attention, head_dim=head_dim, kv_heads=kv_heads, rotary=rotary)


def _share_keys(mixers: tuple[AttentionConfig, ...], count: int) -> tuple[AttentionConfig, ...]:
    """Each of the last `count` layers reads the last layer of its kind before those."""
    shared, first = list(mixers), max(0, len(mixers) - count)
    last_of_kind = {mixer: layer for layer, mixer in enumerate(mixers[:first])}
    for layer, mixer in enumerate(mixers[first:], first):
        if (source := last_of_kind.get(mixer)) is None:
            raise CheckpointError(f"The config's num_kv_shared_layers, {count}, leaves layer {layer} no keys to read.")
        shared[layer] = dataclasses.replace(mixer, kv_source=source)
        shared[source] = dataclasses.replace(mixer, is_kv_source=True)
    return tuple(shared)


def _read_feed_forward(reader: ConfigReader, size: int) -> MLPConfig | MoEConfig:
    dense = MLPConfig(size, activation="gelu_tanh")
    reader.rename("expert_intermediate_size", "moe_intermediate_size")
    reader.passes_over("num_experts", "top_k_experts", "moe_intermediate_size")
    if not reader.flag("enable_moe_block"):
        return dense
    moe = read_moe(reader, "num_experts", "moe_intermediate_size", "top_k_experts", activation="gelu_tanh")
    return ParallelMoEConfig(**vars(moe), dense=dense, norm=NormConfig(reader.number("rms_norm_eps", 1e-6)))


GEMMA4 = Family(read, _NAMES, [projections("experts", "experts.{}")], quantized={}, prefixes=PREFIXES)
