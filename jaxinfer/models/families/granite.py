"""Granite: Llama's attention, with constant multipliers in four places. Some have experts, and 4.0-H has Mamba2."""

import dataclasses
import math
from collections.abc import Sequence

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_HEADS
from jaxinfer.core.quoting import quoted
from jaxinfer.models.config import ModelConfig, Multipliers
from jaxinfer.models.families.common import (
    attention_everywhere,
    check_divides,
    read_attention,
    read_decoder,
    read_mixers,
    read_mlp,
    read_moe,
)
from jaxinfer.models.families.family import Family, fused_experts, single_experts
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.mamba2 import Mamba2Config
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.rotary import Rotary

MAMBA_NAMES = {
    "mamba.input": "in_proj.weight",
    "mamba.conv": "conv1d.weight",
    "mamba.log_rate": "A_log",
    "mamba.step_bias": "dt_bias",
    "mamba.skip": "D",
    "mamba.norm": "norm.weight",
    "mamba.output": "out_proj.weight",
}
_EXPERTS = "block_sparse_moe"
_NAMES = {
    "router": f"{_EXPERTS}.router.layer.weight",
    **{
        f"{role}.{part}": f"{module}.{side}_linear.weight"
        for role, module in {"experts": _EXPERTS, "shared": "shared_mlp", "mlp": "shared_mlp"}.items()
        for part, side in {"gate": "input", "up": "input", "down": "output"}.items()
    },
    **{role: f"mamba.{name}" for role, name in MAMBA_NAMES.items()},
}
_VARIANTS = [
    {"router": f"{_EXPERTS}.router.weight", **fused_experts(_EXPERTS)},
    {"router": f"{_EXPERTS}.gate.weight", **single_experts(_EXPERTS)},
]


def read_dense(reader: ConfigReader) -> ModelConfig:
    attention, max_model_len = _read_attention(reader)
    mlp = read_mlp(reader, bias=reader.flag("mlp_bias"))
    return _read_decoder(reader, "granite", attention_everywhere(reader, attention), mlp, max_model_len)


def read(reader: ConfigReader) -> ModelConfig:
    attention, max_model_len = _read_attention(reader)
    moe = read_moe(reader, "num_local_experts", "intermediate_size")
    return _read_decoder(reader, "granitemoe", attention_everywhere(reader, attention), moe, max_model_len)


def read_hybrid(reader: ConfigReader) -> ModelConfig:
    reader.rename("layers_block_type", "layer_types")
    attention, max_model_len = _read_attention(reader)
    reader.require("position_embedding_type", "rope", "nope")
    reader.restates("normalization_function", "rmsnorm")
    if reader.take("position_embedding_type") != "rope":
        attention = dataclasses.replace(attention, rotary=Rotary(()))
    mamba = _read_mamba(reader)
    # transformers 5 renamed both kinds.
    kinds: dict[str, MixerConfig] = {"mamba": mamba, "attention": attention}
    mixers = read_mixers(reader, kinds | {"linear_attention": mamba, "full_attention": attention}, ["mamba"])

    shared = MLPConfig(reader.count("shared_intermediate_size", 1024))
    feed_forward: MLPConfig | MoEConfig = shared
    if reader.take("num_local_experts") != 0:
        feed_forward = read_moe(reader, "num_local_experts", "intermediate_size", shared_size=shared.size)
    # These are for training, for a way of computing that gives the same result, or for experts where there are none.
    reader.passes_over("init_method", "time_step_min", "time_step_max", "mamba_chunk_size")
    reader.passes_over("intermediate_size", "num_experts_per_tok")
    return _read_decoder(reader, "granitemoehybrid", mixers, feed_forward, max_model_len)


def _read_attention(reader: ConfigReader) -> tuple[AttentionConfig, int]:
    bias, scale = reader.flag("attention_bias"), reader.number("attention_multiplier", 1)
    return read_attention(reader, scale=scale, qkv_bias=bias, output_bias=bias)


def _read_mamba(reader: ConfigReader) -> Mamba2Config:
    heads, groups = reader.count("mamba_n_heads", 128, maximum=MAX_HEADS), reader.count("mamba_n_groups", 1)
    size = reader.count("mamba_expand", 2) * reader.count("hidden_size")
    check_divides("mamba_n_groups", groups, "mamba_n_heads", heads)
    check_divides("mamba_n_heads", heads, "mamba_expand times hidden_size", size)
    reader.require("mamba_d_head", size // heads, "auto")
    return Mamba2Config(
        heads=heads,
        groups=groups,
        head_dim=size // heads,
        state_dim=reader.count("mamba_d_state", 256),
        conv_taps=reader.count("mamba_d_conv", 4),
        conv_bias=reader.flag("mamba_conv_bias", True),
        projection_bias=reader.flag("mamba_proj_bias"),
        step_limits=read_step_limits(reader),
    )


def read_step_limits(reader: ConfigReader) -> tuple[float, float]:
    limits = reader.take("time_step_limit", (0.0, math.inf))
    reader.passes_over("time_step_limit")
    try:  # transformers 5 writes infinity as {"__float__": "Infinity"}
        low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in limits)
    except (TypeError, ValueError, KeyError, OverflowError):
        low = high = math.nan
    if not 0 <= low <= high:
        raise CheckpointError(
            f"The config's time_step_limit is {quoted(limits)}; it must be a lower and an upper limit."
        )
    return low, high


def _read_decoder(
    reader: ConfigReader,
    family: str,
    mixers: Sequence[MixerConfig],
    feed_forward: MLPConfig | MoEConfig,
    max_model_len: int,
) -> ModelConfig:
    multipliers = Multipliers(
        embedding=reader.number("embedding_multiplier", 1),
        residual=reader.number("residual_multiplier", 1),
        logits=1 / reader.number("logits_scaling", 1),
    )
    config = read_decoder(reader, family, tuple(mixers), max_model_len, feed_forwards=[feed_forward] * len(mixers))
    return dataclasses.replace(config, multipliers=multipliers)


DENSE = Family(read_dense)
MOE, HYBRID = (Family(each, _NAMES, _VARIANTS, quantized={}) for each in (read, read_hybrid))
