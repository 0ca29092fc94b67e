"""Reads a Hugging Face config.json into a ModelConfig. Each family is a reader in a small file."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families import llama, qwen, qwen3_5
from jaxinfer.models.families.options import Options

FAMILIES: dict[str, Callable[[Options], ModelConfig]] = {
    "llama": llama.read,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_text": qwen3_5.read,
}


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    options = Options(raw)
    model_type = options.take("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"The architecture {model_type!r} is not supported. These are: {', '.join(FAMILIES)}.")
    for name in options.items("architectures", str):
        if not name.lower().endswith(("forcausallm", "forconditionalgeneration")):
            raise ValueError(
                f"The architecture {name} does not generate text. Causal language models of these types do: "
                f"{', '.join(FAMILIES)}."
            )
    config = FAMILIES[model_type](options)
    options.account_for_the_rest()
    return config
