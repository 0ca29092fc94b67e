"""Writes a checkpoint as GGUF with the `gguf` package, changing its tensors as llama.cpp's converter does."""

import json
import re

import gguf
import numpy as np
import safetensors.torch

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "granitemoe")},
    **{"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"},
    "granitemoehybrid": "granitehybrid",
}
KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
}
K_SCALES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}  # where a block's float16 fields are


def encode(values, type_name, rng):
    """The package cannot round to the K types, so those get random blocks of about the right size."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in K_SCALES:
        return gguf.quants.quantize(values, kind)
    blocks = rng.integers(256, size=(values.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    unit = values.std() / {"Q4_K": 250, "Q5_K": 500, "Q6_K": 1400}[type_name]
    for at, size in zip(K_SCALES[type_name], (unit, unit * (7.5 if type_name == "Q4_K" else 15.5)), strict=False):
        blocks[:, at : at + 2] = (rng.uniform(0.8, 1.2, (len(blocks), 1)) * size).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write(folder, path, type_of=lambda name: "F32", metadata=(), edit=lambda tensors: None, **options):
    """`type_of` gives the type of each matrix, by its GGUF name."""
    config = json.loads((folder / "config.json").read_text())
    architecture, rng = ARCHITECTURES[config["model_type"]], np.random.default_rng(0)
    tensors, writer = _tensors(folder, config, architecture), gguf.GGUFWriter(path, architecture, **options)
    entries = {f"{architecture}.{key}": value for key, value in _settings(config, tensors).items()}
    for key, value in (entries | _vocabulary(folder) | dict(metadata)).items():
        is_count = type(value) is int
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    edit(tensors)
    for name, values in tensors.items():
        is_matrix = values.ndim > 1 and not re.search("gate_inp|conv1d|ssm_(a|d|norm.weight)$", name)
        kind = type_of(name) if is_matrix else "F32"
        writer.add_tensor(
            name, encode(np.ascontiguousarray(values), kind, rng), raw_dtype=gguf.GGMLQuantizationType[kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(config, tensors):
    config = {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | config
    settings = {
        key: config[name] for key, names in KEYS.items() for name in names.split() if config.get(name) is not None
    }
    rope = config.get("rope_parameters") or {"rope_type": "default", "rope_theta": float(config["rope_theta"])}
    has_mtp = any("nextn" in name for name in tensors)
    settings |= {"block_count": config["num_hidden_layers"] + has_mtp, "rope.freq_base": rope["rope_theta"]}
    settings["rope.dimension_count"] = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "yarn":
        settings |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "linear_value_head_dim" in config:
        settings["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        settings |= {
            "full_attention_interval": 2,
            "rope.dimension_sections": [2, 1, 1, 0],
            "nextn_predict_layers": int(has_mtp),
        }
    if "mamba_expand" in config:
        settings["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
        settings["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
        heads = config["num_key_value_heads"]
        settings["attention.head_count_kv"] = [heads * ("linear" not in kind) for kind in config["layer_types"]]
    return settings


def _vocabulary(folder):
    if not (folder / "tokenizer.json").exists():
        return {}
    definition, settings = (json.loads((folder / f"tokenizer{name}.json").read_text()) for name in ("", "_config"))
    added = {token["content"]: token for token in definition["added_tokens"]}
    ids = definition["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    entries = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "eos_token_id": ids[settings["eos_token"]]}
    entries["merges"] = [each if isinstance(each, str) else " ".join(each) for each in definition["model"]["merges"]]
    entries["token_type"] = [4 - added[token]["special"] if token in added else 1 for token in tokens]
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()} | {
        "tokenizer.chat_template": settings["chat_template"]
    }


def _tensors(folder, config, architecture):
    layers, tensors = config["num_hidden_layers"], {}
    names = gguf.get_tensor_name_map(
        {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}[architecture], layers + 1
    )
    of_mtp = {
        "fc": "eh_proj",
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "norm": "shared_head_norm",
    }
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    for name in sorted(stored, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(4), name)):
        values = _convert(name, stored[name].float().numpy(), config, architecture)
        name = name.replace("mtp.layers.0", f"model.layers.{layers}").replace("dt_bias", "dt_proj.bias")
        layer = "blk." + name.split(".")[2] if ".layers." in name else None
        if name.startswith("mtp."):
            tensors[f"blk.{layers}.nextn.{of_mtp[name.split('.')[1]]}.weight"] = values
        elif expert := re.search(r"experts\.\d+\.(\w+)_proj", name):
            stack = f"{layer}.ffn_{expert[1]}_exps.weight"
            tensors[stack] = np.concatenate([*[tensors.get(stack)] * (stack in tensors), values[None]])
        elif "put_linear" in name:
            parts = ["gate", "up"] if "input" in name else ["down"]
            suffix = "_exps" if values.ndim == 3 else "_shexp" * bool(config["num_local_experts"])
            runs = zip(parts, np.split(values, len(parts), axis=-2), strict=True)
            tensors |= {f"{layer}.ffn_{part}{suffix}.weight": run for part, run in runs}
        elif "qkvz" in name:
            tensors[f"{layer}.ssm_in.weight"] = values
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def _convert(name, values, config, architecture):
    if re.search(r"\.[qk]_proj", name) and architecture.startswith(("llama", "granite")):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if "linear_attn" in name and architecture.startswith("qwen35") and ".norm" not in name:
        axis, key_heads = int("out_proj" in name), config["linear_num_key_heads"]
        start = 2 * key_heads * config["linear_key_head_dim"] * bool(re.search("qkv|conv1d", name))
        keys, tail = np.split(np.moveaxis(values, axis, 0), [start])
        tiled = tail.reshape(key_heads, config["linear_num_value_heads"] // key_heads, -1).swapaxes(0, 1)
        values = np.moveaxis(np.concatenate([keys, tiled.reshape(tail.shape)]), 0, axis)
    if "norm" in name and "linear_key_head_dim" in config and "linear_attn" not in name:
        values = values + 1
    values = -np.exp(values) if "A_log" in name else values
    if re.search(r"mamba\.(A_log|D|norm)", name):
        return values.reshape(config["mamba_n_groups"], -1) if "norm" in name else values[:, None]
    return values.squeeze() if re.search("conv1d|shared_expert_gate", name) else values
