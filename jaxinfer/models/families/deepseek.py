"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, experts behind a sigmoid router, and an MTP layer."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_HEADS
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    attention_everywhere,
    check_divides,
    count_layers,
    read_decoder,
    read_mlp,
    read_moe,
)
from jaxinfer.models.families.family import Family, projections, single_experts
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.families.rope import read_rope
from jaxinfer.models.layers.latent_attention import LatentAttentionConfig
from jaxinfer.models.layers.moe import MoEConfig, SigmoidRouter
from jaxinfer.models.layers.rotary import yarn_gain

_NAMES = {
    "latent.query_down": "self_attn.q_a_proj.weight",
    "latent.query_norm": "self_attn.q_a_layernorm.weight",
    "latent.query_up": "self_attn.q_b_proj.weight",
    "latent.down": "self_attn.kv_a_proj_with_mqa.weight",
    "latent.norm": "self_attn.kv_a_layernorm.weight",
    "latent.up": "self_attn.kv_b_proj.weight",
    "router.correction": "mlp.gate.e_score_correction_bias",
    **projections("shared", "mlp.shared_experts"),
}


def read_deepseek(reader: ConfigReader) -> ModelConfig:
    reader.assume(n_group=8, topk_group=4, routed_scaling_factor=2.5)
    first = reader.count("first_k_dense_replace", 3, zero=True)
    return _read(reader, "deepseek_v3", [layer >= first for layer in range(count_layers(reader))], query_rank=1536)


def read_glm(reader: ConfigReader) -> ModelConfig:
    reader.assume(n_group=1, topk_group=1, routed_scaling_factor=1.8, rms_norm_eps=1e-5)
    count = count_layers(reader)
    kinds = reader.items("mlp_layer_types", str) or ["dense", *["sparse"] * (count - 1)]
    if len(kinds) != count or {*kinds} - {"dense", "sparse"}:
        raise CheckpointError(f"The config's mlp_layer_types must say dense or sparse for each of its {count} layers.")
    reader.restates("first_k_dense_replace", kinds.count("dense"))
    return _read(reader, "glm4_moe_lite", [kind == "sparse" for kind in kinds], query_rank=768)


def _read(reader: ConfigReader, family: str, has_experts: Sequence[bool], query_rank: int) -> ModelConfig:
    attention, max_model_len = _read_attention(reader, query_rank)
    moe, mlp = _read_experts(reader), read_mlp(reader)
    mixers, feed_forwards = attention_everywhere(reader, attention), [moe if each else mlp for each in has_experts]
    config = read_decoder(reader, family, mixers, max_model_len, feed_forwards=feed_forwards)
    reader.rename("num_mtp_layers", "num_nextn_predict_layers")
    return config.with_mtp() if reader.take("num_nextn_predict_layers") == 1 else config


def _read_attention(reader: ConfigReader, query_rank: int) -> tuple[LatentAttentionConfig, int]:
    heads = reader.count("num_attention_heads", maximum=MAX_HEADS)
    reader.require("num_key_value_heads", heads)
    reader.count("num_key_value_heads", heads)
    content_dim, rotary_dim = (reader.count(f"qk_{part}_head_dim", maximum=MAX_HEADS) for part in ("nope", "rope"))
    reader.passes_over("head_dim", "qk_head_dim")  # transformers works both out from those two
    rotary, max_model_len = read_rope(reader, rotary_dim)
    scale, rope = (content_dim + rotary_dim) ** -0.5, ConfigReader(reader.explicit["rope_parameters"])
    if rope.take("rope_type") != "default" and rope.take("mscale_all_dim"):
        scale *= yarn_gain(weight=rope.number("mscale_all_dim"), factor=rope.number("factor")) ** 2
    rank = reader.count_or_none("q_lora_rank", query_rank)
    if rank is None:
        reader.require("attention_bias", False)  # the queries would have none
    bias = reader.flag("attention_bias")
    attention = LatentAttentionConfig(
        *(heads, 1, content_dim + rotary_dim, rotary, scale, bias, bias),
        rank=reader.count("kv_lora_rank", 512),
        query_rank=rank,
        value_dim=reader.count("v_head_dim", maximum=MAX_HEADS),
        interleaved=reader.flag("rope_interleave", True),
    )
    return attention, max_model_len


def _read_experts(reader: ConfigReader) -> MoEConfig:
    for key, only in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        reader.require(key, only)  # DeepSeek's own code reads these
    reader.passes_over("ep_size", "aux_loss_alpha", "seq_aux")
    shared_size = reader.count("n_shared_experts", 1) * reader.count("moe_intermediate_size")
    return read_sigmoid_moe(reader, shared_size=shared_size)


def read_sigmoid_moe(reader: ConfigReader, **features: Any) -> MoEConfig:
    groups, top_groups = reader.count("n_group"), reader.count("topk_group")
    router = SigmoidRouter(
        groups, top_groups, reader.flag("norm_topk_prob", True), reader.number("routed_scaling_factor")
    )
    moe = read_moe(reader, "n_routed_experts", "moe_intermediate_size", router=router, **features)
    check_divides("n_group", groups, "n_routed_experts", moe.num_experts)
    if (size := moe.num_experts // groups) < 2 or top_groups > groups or top_groups * size < moe.top_k:
        raise CheckpointError(
            f"The config's n_group, {groups}, and topk_group, {top_groups}, must make groups of two experts or more, "
            f"and leave a token its {moe.top_k} experts."
        )
    return moe


DEEPSEEK_V3, GLM_FLASH = (
    Family(read, _NAMES, [single_experts("mlp")], single_experts("mlp"), own_code=code, mtp_is_a_layer=True)
    for read, code in ((read_deepseek, "modeling_deepseek"), (read_glm, None))
)
