"""Turns the metadata of a GGUF file into the config.json and generation_config.json that it was made from."""

from typing import Any

import numpy as np

from jaxinfer.checkpoint.gguf.file import GGUFModel
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_LAYERS
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.models.families.reader import ConfigReader, not_implemented
from jaxinfer.models.layers import rotary

Entries = dict[str, str]  # the key in the metadata, after the architecture's name, for each key of config.json
_COMMON: Entries = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "sliding_window": "attention.sliding_window",
}
_EXPERTS: Entries = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SHARED: Entries = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_DELTA: Entries = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_GRANITE: Entries = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA: Entries = {
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}
# By architecture: the model_type, the class in transformers, and the entries beside the common ones.
ARCHITECTURES: dict[str, tuple[str, str, Entries]] = {
    "llama": ("llama", "Llama", {}),
    "qwen2": ("qwen2", "Qwen2", {}),
    "qwen3": ("qwen3", "Qwen3", {}),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe", _EXPERTS),
    "qwen35": ("qwen3_5_text", "Qwen3_5", _DELTA),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5Moe", _DELTA | _EXPERTS | _SHARED),
    "qwen3next": ("qwen3_next", "Qwen3Next", _DELTA | _EXPERTS | _SHARED),
    "granitemoe": ("granitemoe", "GraniteMoe", _GRANITE),
    "granitehybrid": ("granitemoehybrid", "GraniteMoeHybrid", _GRANITE | _MAMBA),
}
_YARN: Entries = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    **{key: f"yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")},
}
_LLAMA3 = {"original_max_position_embeddings": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def model_config(model: GGUFModel) -> dict[str, Any]:
    _refuse_others(model)
    model_type, class_name, entries = ARCHITECTURES[model.architecture]
    sizes = ConfigReader(model.metadata)
    blocks = sizes.count(f"{model.architecture}.block_count", maximum=MAX_LAYERS)
    layers = blocks - (
        sizes.count(f"{model.architecture}.nextn_predict_layers") if model.setting("nextn_predict_layers") else 0
    )
    config: dict[str, Any] = {key: model.setting(name) for key, name in (_COMMON | entries).items()}
    config = {key: _one_value(model, key, value) for key, value in config.items() if value is not None} | {
        "model_type": model_type,
        "architectures": [f"{class_name}ForCausalLM"],
        "num_hidden_layers": layers,
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    has, reader = {name.split(".", 2)[-1] for name in model.tensors}, ConfigReader(config)
    head_dim = reader.count("head_dim", reader.count("hidden_size") // reader.count("num_attention_heads"))
    config["rope_parameters"] = _rope(model, head_dim)
    if model.architecture != "qwen2":
        config["attention_bias"] = "attn_q.bias" in has
    if model.architecture == "llama":
        config["mlp_bias"] = "ffn_up.bias" in has
    if model.architecture in ("qwen3moe", "qwen3next"):
        config["norm_topk_prob"] = True
    if entries.keys() & (_DELTA.keys() | _MAMBA.keys()):
        is_recurrent = (f"blk.{index}.ssm_a" in model.tensors for index in range(layers))
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in is_recurrent]
    if entries.keys() >= _DELTA.keys():
        inner = sizes.count(f"{model.architecture}.ssm.inner_size")
        config["linear_value_head_dim"] = inner // reader.count("linear_num_value_heads")
        config["mtp_num_hidden_layers"] = blocks - layers
    if model.architecture == "granitehybrid":
        config.setdefault("num_local_experts", 0)
        config["mamba_expand"] = sizes.count("granitehybrid.ssm.inner_size") // config["hidden_size"]
        config |= {"mamba_conv_bias": "ssm_conv1d.bias" in has, "mamba_proj_bias": "ssm_in.bias" in has}
        config["position_embedding_type"] = "rope" if model.setting("rope.scaling.finetuned", True) else "nope"
    return config


def generation_config(model: GGUFModel) -> dict[str, Any] | None:
    given = {key: model.metadata.get(f"general.sampling.{name}") for key, name in _SAMPLING.items()}
    given["repetition_penalty"] = model.metadata.get("general.sampling.penalty_repeat")
    settings = {key: _decimal(value) for key, value in given.items() if value is not None}
    return {"do_sample": True, **settings} if settings else None


def _refuse_others(model: GGUFModel) -> None:
    if (kind := model.metadata.get("general.type", "model")) != "model":
        raise CheckpointError(f"This GGUF file is of the type {quoted(kind)}, and not a whole model.")
    if model.architecture not in ARCHITECTURES or (model.architecture == "llama" and model.setting("expert_count")):
        name = quoted(model.architecture) + " with experts" * (model.architecture == "llama")
        raise CheckpointError(f"The GGUF architecture {name} is not supported. These are: {', '.join(ARCHITECTURES)}.")
    for key in model.metadata:
        if "hadamard" in key:
            raise CheckpointError(
                f"By its {excerpt(key)}, this GGUF file's weights are rotated, which is not supported."
            )
    if "token_embd.weight" not in model.tensors:
        raise CheckpointError("This GGUF file lacks the tensor token_embd.weight, so it is not a whole model.")


def _one_value(model: GGUFModel, key: str, value: Any) -> Any:
    """A hybrid may list a size for each layer, with 0 where it does not apply."""
    values = (set(value) - {0} or {0}) if isinstance(value, list) and np.ndim(value) == 1 else [value]
    if len(values) > 1:
        raise not_implemented(key, value)
    return _decimal(*values)


def _decimal(value: Any) -> Any:
    """The file has 32 bits of a number such as 1e-05, and this is the shortest decimal with those."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _rope(model: GGUFModel, head_dim: int) -> dict[str, Any]:
    kind = model.setting("rope.scaling.type", "none")
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": _decimal(model.setting("rope.freq_base", 1e4)),
    }
    turned = ConfigReader(model.metadata).count(f"{model.architecture}.rope.dimension_count", head_dim)
    if model.architecture.startswith(("qwen35", "qwen3next")):
        rope["partial_rotary_factor"] = turned / head_dim
    elif turned != head_dim:
        raise not_implemented("rope.dimension_count", turned, f"the head size, {head_dim}")
    if isinstance(sections := model.setting("rope.dimension_sections"), list):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if kind != "none":
        entries = {"factor": "factor"} | (_YARN if kind == "yarn" else {})
        given = {key: model.setting(f"rope.scaling.{name}") for key, name in entries.items()}
        rope |= {key: _decimal(value) for key, value in given.items() if value is not None}
    if "rope_freqs.weight" in model.tensors:
        rope |= _llama3_rope(model, ConfigReader(rope).number("rope_theta"), head_dim)
    return rope


def _llama3_rope(model: GGUFModel, theta: float, head_dim: int) -> dict[str, Any]:
    """GGUF keeps only what each frequency is divided by. Every Llama 3 has the same settings but for the factor."""
    (tensor := model.tensors["rope_freqs.weight"]).check((head_dim // 2,))
    frequencies, factor = rotary.base_frequencies(theta, head_dim), float(tensor.read().max())
    share = rotary.llama3_share(frequencies, *_LLAMA3.values())  # type: ignore[arg-type]
    if not np.allclose(frequencies / tensor.read(), rotary.stretch(frequencies, factor, share), rtol=1e-4, atol=0):
        raise CheckpointError(
            "The tensor rope_freqs.weight does not hold Llama 3's scaling, and no other is supported."
        )
    return {"rope_type": "llama3", "factor": _decimal(factor), **_LLAMA3}
