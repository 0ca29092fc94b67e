"""The families that the tests know. tests/test_families.py puts each row through every check.

`python -m tests.family_table` writes the table of docs/reference/models.md from it.
"""

from typing import NamedTuple

from tests.doc_examples import ROOT, read


class Row(NamedTuple):
    config: dict  # of a tiny model, in which every dimension differs from the others
    models: str = ""  # for the docs. A row without it tries other options of a family
    quick: bool = False  # whether the default run checks its logits and its saving


VOCAB = 211
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
HYBRID = _COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
_HYBRID_MOE = HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 40}
# With so many heads in the indexer, no two blocks tie at a score of 0, where transformers' choice is arbitrary.
_QWEN4 = {"hc_count": 3, "hc_lowrank": 14, "indexer_n_heads": 21, "indexer_kv_heads": 1, "indexer_head_dim": 34}
_QWEN4 |= {"indexer_budget": 12, "indexer_compress_ratio": 4}
_NGRAMS = {"ple_embed_dim": 30, "heads_per_ngram": 3, "ngram_vocab_size_base": 50, "split_ngram_parts": 12}
_NGRAMS |= {"eos_token_id": [7, 3], "ple_layer_ids": [3]}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.7,
}
_MAMBA = (
    _COMMON
    | _MULTIPLIERS
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "shared_intermediate_size": 40,
        "mamba_n_heads": 12,
        "mamba_d_state": 10,
        "mamba_chunk_size": 32,
    }
)
_WINDOW = {"sliding_window": 11}  # no multiple of a page
_WIDE_WINDOW = {"sliding_window": 71}  # where every layer slides, no narrower one could fill a pool
_SWITCH = {"use_sliding_window": True}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_BOTH_KINDS = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 4.0], "long_factor": [2.0, 5.0, 9.0]}
_GEMMA4 = _COMMON | _BOTH_KINDS | {"model_type": "gemma4_text", "global_head_dim": 24, "final_logit_softcapping": 2.5}
_LATENT = {key: value for key, value in _COMMON.items() if key != "head_dim"} | {"num_key_value_heads": 6}
_LATENT |= {"kv_lora_rank": 24, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "num_nextn_predict_layers": 1}
_LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
_NEMOTRON = {key: value for key, value in _COMMON.items() if key != "num_hidden_layers"} | {"model_type": "nemotron_h"}
_NEMOTRON |= {"mamba_num_heads": 12, "mamba_head_dim": 6, "n_groups": 3, "ssm_state_size": 10, "chunk_size": 32}
_NEMOTRON |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 40, "layer_norm_epsilon": 0.01}
TABLE = {
    "llama": Row(
        _COMMON | {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 0.01},
        "Llama 2 and 3, SmolLM2",
        quick=True,
    ),
    "llama3-rope": Row(
        _COMMON
        | {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        quick=True,
    ),
    "llama-yarn": Row(
        _COMMON | {"model_type": "llama", "rope_parameters": _STRETCHED | {"rope_type": "yarn"}}, quick=True
    ),
    "qwen2": Row(_COMMON | {"model_type": "qwen2"}, "Qwen2 and 2.5", quick=True),
    "qwen2-window": Row(_COMMON | _WINDOW | _SWITCH | {"model_type": "qwen2", "max_window_layers": 1}),
    "qwen3": Row(_COMMON | {"model_type": "qwen3"}, "Qwen3", quick=True),
    "qwen3-window": Row(_COMMON | _WIDE_WINDOW | _SWITCH | {"model_type": "qwen3", "max_window_layers": 0}),
    "qwen3_moe": Row(_COMMON | _EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "Qwen3 MoE", quick=True),
    "qwen3_moe-window": Row(_COMMON | _EXPERTS | _WIDE_WINDOW | _SWITCH | {"model_type": "qwen3_moe"}),
    "qwen3_5": Row(HYBRID | {"model_type": "qwen3_5_text"}, "Qwen3.5 and 3.6, dense, text only", quick=True),
    # Heads that divide on every test mesh, with fewer key heads than devices.
    "qwen3_5_moe": Row(
        _HYBRID_MOE | {"model_type": "qwen3_5_moe_text", "num_attention_heads": 8, "linear_num_value_heads": 8},
        "Qwen3.5 and 3.6 MoE, text only",
        quick=True,
    ),
    "qwen3_next": Row(
        _HYBRID_MOE | {"model_type": "qwen3_next", "rope_parameters": {"rope_theta": 1e3}}, "Qwen3-Next", quick=True
    ),
    "qwen4": Row(
        HYBRID
        | _QWEN4
        | {"model_type": "qwen4_text", "num_hidden_layers": 2, "indexer_compress_ratio": 2}
        | {"layer_types": ["full_attention", "linear_attention"]},
        "Qwen4, dense, text only",
    ),
    "qwen4_moe": Row(
        _HYBRID_MOE
        | _QWEN4
        | _NGRAMS
        | {"model_type": "qwen4_moe_text", "output_gate_type": "sigmoid"}
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "ple_layer_ids": [1]}
        | {"indexer_compress_ratio": 3},  # its blocks straddle pages
        "Qwen4 MoE, text only",
        quick=True,
    ),
    "qwen4_exp": Row(
        _HYBRID_MOE
        | _QWEN4
        | _NGRAMS
        | {"model_type": "qwen4_exp_text", "norm_topk_prob": False, "seed": 5}
        | {"ple_layer_ids": [1, 3], "ngram_size": 4, "heads_per_ngram": 2, "ple_conv_kernel_size": 3},
        "Qwen4-Exp, text only",
    ),
    "qwen4_exp-two-states": Row(  # as published, only one of its recurrent layers has n-grams
        _HYBRID_MOE
        | _QWEN4
        | _NGRAMS
        | {"model_type": "qwen4_exp_text", "ple_layer_ids": [2]}
        | {"layer_types": ["linear_attention", "linear_attention", "qwen_sparse_attention"]}
    ),
    "granite": Row(_COMMON | _MULTIPLIERS | {"model_type": "granite", "mlp_bias": True}, "Granite 3, dense"),
    "granitemoe": Row(
        _COMMON | _MULTIPLIERS | _LOCAL_EXPERTS | {"model_type": "granitemoe"},
        "Granite 3 MoE",
        quick=True,
    ),
    "granite_hybrid": Row(
        _MAMBA
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3},
        "Granite 4.0 and 4.0-H, dense and MoE",
        quick=True,
    ),
    "granite_hybrid_moe": Row(_MAMBA | _LOCAL_EXPERTS | {"position_embedding_type": "nope"}, quick=True),
    "mistral": Row(_COMMON | _WIDE_WINDOW | {"model_type": "mistral"}, "Mistral 7B and Nemo, Ministral 8B"),
    "ministral": Row(_COMMON | _BOTH_KINDS | {"model_type": "ministral"}),
    "mixtral": Row(_COMMON | _LOCAL_EXPERTS | {"model_type": "mixtral"}, "Mixtral"),
    "phi3": Row(_COMMON | _WIDE_WINDOW | {"model_type": "phi3"}, "Phi-3, 3.5 and 4, dense", quick=True),
    "phi3-longrope": Row(
        _COMMON
        | {"model_type": "phi3", "head_dim": 8, "original_max_position_embeddings": 300}
        | {"rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.75}}
    ),
    "smollm3": Row(
        _COMMON | _WINDOW | _SWITCH | {"model_type": "smollm3", "no_rope_layer_interval": 2},
        "SmolLM3",
    ),
    "olmo3": Row(
        _COMMON | _BOTH_KINDS | {"model_type": "olmo3", "rope_scaling": _STRETCHED | {"rope_type": "yarn"}},
        "OLMo 3",
        quick=True,
    ),
    "gpt2": Row(
        {key: value for key, value in _COMMON.items() if key in ("vocab_size", "bos_token_id", "eos_token_id")}
        | {"model_type": "gpt2", "n_embd": 48, "n_head": 6, "n_layer": 2, "n_inner": 88, "n_positions": 300}
        | {"scale_attn_by_inverse_layer_idx": True},
        "GPT-2, DistilGPT2",
        quick=True,
    ),
    "gemma3": Row(
        _COMMON
        | _BOTH_KINDS
        | {"model_type": "gemma3_text", "query_pre_attn_scalar": 7, "final_logit_softcapping": 2.5}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0},
        "Gemma 3, text only",
        quick=True,
    ),
    "gemma4": Row(
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _BOTH_KINDS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB, "use_double_wide_mlp": True},
        "Gemma 4, dense and MoE, text only",
        quick=True,
    ),
    "gemma4-moe": Row(
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 28},
        quick=True,
    ),
    "gpt_oss": Row(
        _COMMON
        | _WINDOW
        | _LOCAL_EXPERTS
        | {"model_type": "gpt_oss", "swiglu_limit": 1.5, "swiglu_alpha": 1.3}
        | {"rope_parameters": _STRETCHED | {"rope_type": "yarn", "truncate": False}},
        "gpt-oss",
        quick=True,
    ),
    "deepseek_v3": Row(
        _LATENT
        | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "v_head_dim": 12}
        | {"q_lora_rank": 20, "attention_bias": True, "n_shared_experts": 2}
        | {"rope_parameters": _STRETCHED | {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3}},
        "DeepSeek-V3 and R1",
        quick=True,
    ),
    "glm4_moe_lite": Row(
        _LATENT
        | {"model_type": "glm4_moe_lite", "q_lora_rank": None, "v_head_dim": 22, "rms_norm_eps": 0.01}
        | {"rope_interleave": False, "norm_topk_prob": False},
        "GLM-4.7-Flash",
    ),
    "nemotron_h": Row(
        _NEMOTRON
        | {"hybrid_override_pattern": "M*E-", "moe_latent_size": 20, "mlp_bias": True, "use_bias": True}
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7},
        "Nemotron-H, Nemotron Nano 2 and Nemotron 3",
        quick=True,
    ),
    "nemotron_h-no-latent": Row(
        _NEMOTRON
        | {"layers_block_type": ["mamba", "moe", "attention"], "n_groups": 1, "norm_topk_prob": False}
        | {"use_conv_bias": False, "conv_kernel": 3}
    ),
}
QUICK = [name for name, row in TABLE.items() if row.quick]
_LAYERS = {
    "AttentionConfig": "full attention",
    "LatentAttentionConfig": "latent attention",
    "SparseAttentionConfig": "sparse attention",
    "window": "sliding window",
    "GatedDeltaConfig": "Gated DeltaNet",
    "Mamba2Config": "Mamba2",
}
PAGE, HEADER = "docs/reference/models.md", "| `model_type` | Models | Layers |\n"


def support_page():
    """The page, with the table that these rows give."""
    from jaxinfer.models.families import FAMILIES, read_config

    lines = []
    for row in (row for row in TABLE.values() if row.models):
        family = FAMILIES[row.config["model_type"]]
        names = ", ".join(f"`{name}`" for name, each in FAMILIES.items() if each is family)
        configs = [read_config(each.config) for each in TABLE.values() if FAMILIES[each.config["model_type"]] is family]
        mixers = {mixer for config in configs for mixer in config.mixers}
        kinds = {"window" if getattr(mixer, "window", None) else type(mixer).__name__ for mixer in mixers}
        layers = [words for kind, words in _LAYERS.items() if kind in kinds]
        layers += ["experts"] * any(config.mixtures for config in configs)
        layers += ["hyper-connections"] * any(config.connection for config in configs)
        layers += ["n-gram embeddings"] * any(config.ngrams for config in configs)
        lines.append(f"| {names} | {row.models} | {', '.join(layers)} |\n")
    before, _, rest = read(PAGE).partition(HEADER)
    return before + HEADER + "|---|---|---|\n" + "".join(lines) + rest[rest.index("\n\n") + 1 :]


if __name__ == "__main__":
    (ROOT / PAGE).write_text(support_page(), encoding="utf-8")
