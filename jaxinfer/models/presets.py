"""The published shapes of some models, as config.json would give them."""

from typing import Any


def _qwen3_5(hidden: int, layers: int, heads: int, kv_heads: int, delta_heads: int, mlp: int, tied: bool) -> dict:
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_value_heads": delta_heads,
        "linear_num_key_heads": 16,
        "intermediate_size": mlp,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
        "mtp_num_hidden_layers": 1,
        "eos_token_id": [248044, 248046],
    }


def _qwen3_5_moe(hidden: int, layers: int, heads: int, delta_heads: int, experts: int, top_k: int, size: int) -> dict:
    return _qwen3_5(hidden, layers, heads, 2, delta_heads, size, tied=False) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "shared_expert_intermediate_size": size,
    }


PRESETS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": _qwen3_5(1024, 24, 8, 2, 16, 3584, tied=True),
    "Qwen3.5-2B": _qwen3_5(2048, 24, 8, 2, 16, 6144, tied=True),
    "Qwen3.5-4B": _qwen3_5(2560, 32, 16, 4, 32, 9216, tied=True),
    "Qwen3.5-9B": _qwen3_5(4096, 32, 16, 4, 32, 12288, tied=False),
    "Qwen3.5-27B": _qwen3_5(5120, 64, 24, 4, 48, 17408, tied=False),
    "Qwen3.5-35B-A3B": _qwen3_5_moe(2048, 40, 16, 32, 256, 8, 512),
    "Qwen3.5-122B-A10B": _qwen3_5_moe(3072, 48, 32, 64, 256, 8, 1024),
    "Qwen3.5-397B-A17B": _qwen3_5_moe(4096, 60, 32, 64, 512, 10, 1024),
    "gemma-3-12b": {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "eos_token_id": [1, 106],
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "eos_token_id": 200002,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "GLM-4.7-Flash": {
        "model_type": "glm4_moe_lite",
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "max_position_embeddings": 202752,
        "rope_theta": 1e6,
        "num_nextn_predict_layers": 1,
    },
    "granite-4.0-h-micro": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 2048,
        "shared_intermediate_size": 8192,
        "num_local_experts": 0,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "position_embedding_type": "nope",
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "logits_scaling": 8,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "eos_token_id": 100257,
    },
}
