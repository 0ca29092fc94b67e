"""Nemotron-H: each layer is only one of Mamba2, attention with no rotary embedding, an MLP, or experts."""

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_HEADS, MAX_LAYERS
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import check_divides, read_decoder
from jaxinfer.models.families.deepseek import read_sigmoid_moe
from jaxinfer.models.families.family import Family, projections, single_experts
from jaxinfer.models.families.granite import MAMBA_NAMES, read_step_limits
from jaxinfer.models.families.reader import ConfigReader, not_implemented
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.mamba2 import Mamba2Config
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.rotary import Rotary

_NAMES = {
    "embedding": "embeddings.weight",
    "final_norm": "norm_f.weight",
    **dict.fromkeys(["mixer_norm", "feed_forward_norm"], "norm.weight"),
    **{role: f"mixer.{name}" for role, name in MAMBA_NAMES.items()},
    **{f"attention.{part}": f"mixer.{part[0]}_proj.weight" for part in ("query", "key", "value", "output")},
    **projections("mlp", "mixer"),
    **projections("shared", "mixer.shared_experts"),
    **single_experts("mixer"),
    "router": "mixer.gate.weight",
    "router.correction": "mixer.gate.e_score_correction_bias",
    "experts.to_latent": "mixer.fc1_latent_proj.weight",
    "experts.from_latent": "mixer.fc2_latent_proj.weight",
}
_STACKED_EXPERTS = {f"experts.{part}": f"mixer.experts.{part}_proj" for part in ("up", "down")}
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_OLDER_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OLDER_KEYS |= {"mamba_dt_limit": "time_step_limit"}
# For training, for a way of computing that gives the same result, or for the MTP head, which is not read.
_IDLE_KEYS = (
    *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "mamba_dt_min", "mamba_dt_max"),
    *("mamba_dt_init_floor", "hidden_dropout", "rescale_prenorm_residual", "expand", "mamba_expand"),
    *("chunk_size", "mamba_chunk_size", "use_mamba_kernels", "num_logits_to_keep", "moe_shared_expert_overlap"),
    *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    *("rope_theta", "partial_rotary_factor", "hidden_act"),  # published configs have them, and no layer reads them
)
# The keys of each kind of layer, which may hold anything in a model that has no such layer.
_OF_MAMBA = (
    *("mamba_num_heads", "n_groups", "mamba_num_groups", "mamba_head_dim", "ssm_state_size", "mamba_state_dim"),
    *("conv_kernel", "use_conv_bias", "use_bias", "mamba_proj_bias", "time_step_limit", "mamba_hidden_act"),
    "mamba_ssm_cache_dtype",
)
_OF_ATTENTION = (
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_head_dim", "attention_bias"),
    "sliding_window",
)
_OF_EXPERTS = (
    *("n_routed_experts", "num_local_experts", "num_experts_per_tok", "n_shared_experts", "norm_topk_prob", "n_group"),
    *("topk_group", "routed_scaling_factor", "moe_intermediate_size", "moe_shared_expert_intermediate_size"),
    "moe_latent_size",
)


def read(reader: ConfigReader) -> ModelConfig:
    reader.passes_over(*_IDLE_KEYS)
    for older, key in _OLDER_KEYS.items():
        if (value := reader.take(older)) is not None:
            reader.put(key, value)
    reader.require("mlp_hidden_act", "relu2")
    reader.restates("residual_in_fp32", False)
    reader.put("rms_norm_eps", eps := reader.number("layer_norm_epsilon", 1e-5))
    reader.restates("norm_eps", eps)
    pattern, bias = _read_pattern(reader), reader.flag("mlp_bias")
    mixers: dict[str, MixerConfig] = {}
    for letter, read_mixer, keys in (("M", _read_mamba, _OF_MAMBA), ("*", _read_attention, _OF_ATTENTION)):
        if letter in pattern:
            mixers[letter] = read_mixer(reader)
        else:
            reader.passes_over(*keys)
    feed_forwards: dict[str, MLPConfig | MoEConfig] = {}
    if "-" in pattern:
        feed_forwards["-"] = MLPConfig(reader.count("intermediate_size", 21504), bias, "relu2", gated=False)
    if "E" in pattern:
        feed_forwards["E"] = _read_experts(reader, bias)
    reader.passes_over(*reader.unread().keys() & {"intermediate_size", *_OF_EXPERTS})
    return read_decoder(
        reader,
        "nemotron_h",
        [mixers.get(letter) for letter in pattern],
        reader.count("max_position_embeddings", 4096),
        feed_forwards=[feed_forwards.get(letter) for letter in pattern],
    )


def _read_pattern(reader: ConfigReader) -> list[str]:
    """A letter for each layer."""
    reader.rename("layer_types", "layers_block_type")
    pattern = list("".join(reader.items("hybrid_override_pattern", str)))
    for letter in sorted({*pattern} - {*_LETTERS.values()}):
        raise not_implemented("hybrid_override_pattern", letter, "M, *, - and E")
    kinds = reader.items("layers_block_type", str)
    for kind in sorted({*kinds} - {*_LETTERS}):
        raise not_implemented("layers_block_type", kind, ", ".join(_LETTERS))
    pattern = [_LETTERS[kind] for kind in kinds] or pattern
    if len(pattern) > MAX_LAYERS or not {"M", "*"} & {*pattern}:
        raise CheckpointError(
            f"The config's layers_block_type or hybrid_override_pattern must list at most {MAX_LAYERS:,} layers, "
            "with Mamba2 or attention among them."
        )
    reader.restates("num_hidden_layers", len(pattern))
    return pattern


def _read_attention(reader: ConfigReader) -> AttentionConfig:
    heads, kv_heads = reader.count("num_attention_heads", 32, maximum=MAX_HEADS), reader.count("num_key_value_heads", 8)
    check_divides("num_key_value_heads", kv_heads, "num_attention_heads", heads)
    head_dim = reader.count("head_dim", 128, maximum=MAX_HEADS)
    for key, always in {"attention_head_dim": head_dim, "attention_bias": False, "sliding_window": None}.items():
        reader.restates(key, always)
    return AttentionConfig(heads, kv_heads, head_dim, Rotary(()), head_dim**-0.5)


def _read_mamba(reader: ConfigReader) -> Mamba2Config:
    reader.require("mamba_hidden_act", "silu", "swish")
    mamba = Mamba2Config(
        heads=reader.count("mamba_num_heads", 128, maximum=MAX_HEADS),
        groups=reader.count("n_groups", 8),
        head_dim=reader.count("mamba_head_dim", 64),
        state_dim=reader.count("ssm_state_size", 128),
        conv_taps=reader.count("conv_kernel", 4),
        conv_bias=reader.flag("use_conv_bias", True),
        projection_bias=reader.flag("use_bias"),
        step_limits=read_step_limits(reader),
    )
    check_divides("n_groups", mamba.groups, "mamba_num_heads", mamba.heads)
    restated = {"mamba_num_groups": mamba.groups, "mamba_state_dim": mamba.state_dim}
    for key, always in (restated | {"mamba_proj_bias": False, "mamba_ssm_cache_dtype": "float32"}).items():
        reader.restates(key, always)
    return mamba


def _read_experts(reader: ConfigReader, bias: bool) -> MoEConfig:
    reader.rename("num_local_experts", "n_routed_experts")
    reader.assume(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=7688)
    reader.assume(n_group=1, topk_group=1, routed_scaling_factor=1.0)
    reader.restates("n_shared_experts", 1)
    return read_sigmoid_moe(
        reader,
        shared_size=reader.count("moe_shared_expert_intermediate_size", 7688),
        latent_size=reader.count_or_none("moe_latent_size", None) or 0,
        activation="relu2",
        gated=False,
        dense_bias=bias,
    )


NEMOTRON_H = Family(
    read,
    _NAMES,
    [_STACKED_EXPERTS],
    quantized={},
    prefixes=("backbone.", "model."),
    module_prefix="model.",
    refused_by_peft=("out_proj",),
    foreign_mtp=".eh_proj.",
    own_code="modeling_nemotron_h",
)
