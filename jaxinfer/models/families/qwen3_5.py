"""Qwen3.5, 3.6 and Qwen3-Next: Gated DeltaNet layers, with gated attention in every fourth."""

from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_HEADS, MAX_LAYERS
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    check_divides,
    count_layers,
    read_attention,
    read_decoder,
    read_mixers,
    read_moe,
)
from jaxinfer.models.families.family import QWEN_VARIANTS, Family, single_experts
from jaxinfer.models.families.qwen import read_sparse_layers
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.gated_delta_net import GatedDeltaConfig
from jaxinfer.models.layers.moe import SoftmaxRouter
from jaxinfer.models.scope import Interleaved

DELTA_NAMES = {
    **dict.fromkeys(["delta.query", "delta.key", "delta.value"], "linear_attn.in_proj_qkv.weight"),
    "delta.gate": "linear_attn.in_proj_z.weight",
    "delta.strength": "linear_attn.in_proj_b.weight",
    "delta.step": "linear_attn.in_proj_a.weight",
    "delta.conv": "linear_attn.conv1d.weight",
    "delta.log_rate": "linear_attn.A_log",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta.norm": "linear_attn.norm.weight",
    "delta.output": "linear_attn.out_proj.weight",
}
_NEXT_NAMES = {
    **{f"delta.{part}": Interleaved("linear_attn.in_proj_qkvz.weight") for part in ("query", "key", "value", "gate")},
    **{f"delta.{part}": Interleaved("linear_attn.in_proj_ba.weight") for part in ("strength", "step")},
    **single_experts("mlp"),
}


def read_dense(reader: ConfigReader) -> ModelConfig:
    reader.lift("text_config")
    return read_decoder(reader, "qwen3_5", *_read_mixers(reader), norm_offset=1.0)


def read_with_experts(reader: ConfigReader) -> ModelConfig:
    """Unlike Qwen3-Next, it has experts in every layer."""
    reader.lift("text_config")
    reader.restates("norm_topk_prob", True)
    reader.restates("decoder_sparse_step", 1)
    reader.passes_over("intermediate_size")
    shared_size = reader.count("shared_expert_intermediate_size")
    moe = read_moe(reader, "num_experts", "moe_intermediate_size", shared_size=shared_size, shared_gate=True)
    feed_forwards = [moe] * count_layers(reader)
    return read_decoder(reader, "qwen3_5_moe", *_read_mixers(reader), feed_forwards=feed_forwards, norm_offset=1.0)


def read_next(reader: ConfigReader) -> ModelConfig:
    router, size = SoftmaxRouter(reader.flag("norm_topk_prob", True)), reader.count("shared_expert_intermediate_size")
    feed_forwards = read_sparse_layers(reader, router=router, shared_size=size, shared_gate=True)
    return read_decoder(reader, "qwen3_next", *_read_mixers(reader), feed_forwards=feed_forwards, norm_offset=1.0)


def _read_mixers(reader: ConfigReader) -> tuple[tuple[MixerConfig, ...], int]:
    reader.restates("output_gate_type", "swish", "silu")  # DeltaNet's gate; attention's is always a sigmoid
    bias = reader.flag("attention_bias")
    attention, max_model_len = read_attention(
        reader, head_dim=256, partial_rotary=0.25, qkv_bias=bias, output_bias=bias, qk_norm=True, gated=True
    )
    kinds: dict[str, MixerConfig] = {"linear_attention": read_delta(reader), "full_attention": attention}
    return read_mixers(reader, kinds, read_pattern(reader)), max_model_len


def read_delta(reader: ConfigReader) -> GatedDeltaConfig:
    reader.take("mamba_ssm_dtype")  # the state is kept in float32, whatever would suffice
    delta = GatedDeltaConfig(
        heads=reader.count("linear_num_value_heads", 32, maximum=MAX_HEADS),
        key_heads=reader.count("linear_num_key_heads", 16),
        key_dim=reader.count("linear_key_head_dim", 128),
        value_dim=reader.count("linear_value_head_dim", 128),
        conv_taps=reader.count("linear_conv_kernel_dim", 4),
    )
    check_divides("linear_num_key_heads", delta.key_heads, "linear_num_value_heads", delta.heads)
    if not 2 <= delta.conv_taps <= TILE_WIDTH:
        raise CheckpointError(
            f"The config's linear_conv_kernel_dim is {delta.conv_taps}; it must be 2 to {TILE_WIDTH}."
        )
    return delta


def read_pattern(reader: ConfigReader) -> list[str]:
    """The kinds of layer that repeat, where the config does not list them all."""
    interval = reader.count("full_attention_interval", 4, maximum=MAX_LAYERS)
    return ["linear_attention"] * (interval - 1) + ["full_attention"]


DENSE, WITH_EXPERTS = (
    Family(read, DELTA_NAMES, [_NEXT_NAMES, *QWEN_VARIANTS]) for read in (read_dense, read_with_experts)
)
NEXT = Family(read_next, DELTA_NAMES, [_NEXT_NAMES, *QWEN_VARIANTS], published=_NEXT_NAMES)
