"""Reads config.json into a ModelConfig. Each family has a small file: its reader and its tensors' names."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_TOKENS, check_depth
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    nemotron_h,
    olmo3,
    phi3,
    qwen,
    qwen3_5,
    qwen4,
    smollm3,
)
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.origin import Origin

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_moe": qwen3_5.WITH_EXPERTS,
    "qwen3_5_moe_text": qwen3_5.WITH_EXPERTS,
    "qwen3_next": qwen3_5.NEXT,
    "qwen4": qwen4.DENSE,
    "qwen4_text": qwen4.DENSE,
    "qwen4_moe": qwen4.WITH_EXPERTS,
    "qwen4_moe_text": qwen4.WITH_EXPERTS,
    "qwen4_exp": qwen4.EXPERIMENTAL,
    "qwen4_exp_text": qwen4.EXPERIMENTAL,
    "granite": granite.DENSE,
    "granitemoe": granite.MOE,
    "granitemoehybrid": granite.HYBRID,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "phi3": phi3.PHI3,
    "smollm3": smollm3.SMOLLM3,
    "olmo3": olmo3.OLMO3,
    "gpt2": gpt2.GPT2,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4,
    "gpt_oss": gpt_oss.GPT_OSS,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "glm4_moe_lite": deepseek.GLM_FLASH,
    "nemotron_h": nemotron_h.NEMOTRON_H,
}


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    check_depth("The config", dict(raw), CheckpointError)
    reader = ConfigReader(raw)
    model_type = reader.take("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"The architecture {quoted(model_type)} is not supported. These are: {', '.join(FAMILIES)}."
        )
    family, stem = FAMILIES[model_type], model_type.removesuffix("_text").replace("_", "")
    for name in reader.items("architectures", str):
        spelled = name.lower().replace("_", "").removeprefix("fsdp")  # training with FSDP renames the class
        if spelled not in (f"{stem}forcausallm", f"{stem}forconditionalgeneration", *map(str.lower, family.classes)):
            raise CheckpointError(
                f"The architecture {excerpt(name)} is not supported. The causal language models of these types are: "
                f"{', '.join(FAMILIES)}."
            )
    code = [str(target) for name, target in reader.section("auto_map").items() if name.startswith("AutoModel")]
    if any(target.rpartition("--")[2].partition(".")[0] != family.own_code for target in code):  # [repo--]module.Class
        raise CheckpointError("The config's auto_map names model code of its own, which jaxinfer does not run.")
    config = family.read(reader)
    # These say how the tensors are stored, which is the loader's job.
    for key in ("quantization", "quantization_config"):
        reader.take(key)
    has_head = reader.take("mtp_num_hidden_layers") == 1 and config.attentions  # the loader goes by the tensors
    reader.account_for_the_rest()
    origin = Origin(copy.deepcopy(reader.explicit))
    # Some configs write a huge number for "no limit".
    config = dataclasses.replace(config, origin=origin, max_model_len=min(config.max_model_len, MAX_TOKENS))
    return config.with_mtp() if has_head and not config.connection else config
