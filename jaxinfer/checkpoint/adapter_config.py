"""Reads and writes PEFT's adapter_config.json."""

import collections
from typing import Any

from jaxinfer.checkpoint.filenames import ADAPTER_CONFIG
from jaxinfer.checkpoint.formats.parts import matches
from jaxinfer.checkpoint.source import Source
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.models.adapter_layout import Factors, module_of
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.lora import Adapter

# The tensors say which modules are adapted, and the rest of these bear only on training.
_PASSED_OVER = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("runtime_config", "megatron_config", "megatron_core", "eva_config", "qalora_group_size"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights
MERGE = "Merge it into its base model with PEFT's merge_and_unload, and call save_pretrained."


class AdapterSettings:
    """An adapter_config.json. An option that is set and is not known here is refused."""

    def __init__(self, source: Source) -> None:
        self._name, raw = source.name, source.json(ADAPTER_CONFIG, required=True) or {}
        config = ConfigReader(raw)
        if (kind := config.take("peft_type")) is None:
            raise source.lacking(f"is no PEFT adapter: its {ADAPTER_CONFIG} has no peft_type.")
        wanted = {"peft_type": kind == "LORA", "bias": config.take("bias", "none") == "none"}
        wanted["init_lora_weights"] = config.take("init_lora_weights", True) in _KEEP_THE_BASE
        self._rank, self._alpha = config.count("r", 8), config.number("lora_alpha", 8)
        self._ranks, self._alphas = (ConfigReader(config.section(f"{each}_pattern")) for each in ("rank", "alpha"))
        self.rslora, self.chooses_layers = config.flag("use_rslora"), raw.get("layers_to_transform") is not None
        name, revision = (next(iter(config.items(key, str)), None) for key in ("base_model_name_or_path", "revision"))
        self.base = name or None, revision
        others = [key for key in config.unread() if raw[key] and key not in _PASSED_OVER]
        for key in [key for key, is_met in wanted.items() if not is_met] + others:
            raise CheckpointError(
                f"{source.name} has {excerpt(key)}={quoted(raw[key])}, which is not supported. {MERGE}"
            )

    def alpha(self, module: str) -> float:
        return self._alphas.number(key) if (key := _pattern_for(module, self._alphas)) else self._alpha

    def checked(self, module: str, pair: dict[str, Any]) -> Factors:
        for letter in {"A", "B"} - pair.keys():
            raise CheckpointError(f"{self._name} lacks the lora_{letter} of {excerpt(module)}.")
        rank = self._ranks.count(key) if (key := _pattern_for(module, self._ranks)) else self._rank
        if pair["A"].shape[:1] != (rank,):
            raise CheckpointError(
                f"In {self._name}, the lora_A of {excerpt(module)} has shape {list(pair['A'].shape)}, and the config "
                f"gives it rank {rank}."
            )
        return Factors(pair["A"], pair["B"])


def _pattern_for(module: str, patterns: ConfigReader) -> str | None:
    return next((key for key in patterns.explicit if matches(rf"(.*\.)?({key})$", [module])), None)


def config_of(adapter: Adapter) -> dict[str, Any]:
    ranks = {module: len(factors.a) for module, factors in adapter.factors.items()}
    alphas = {module: int(alpha) if alpha.is_integer() else alpha for module, alpha in adapter._alphas}
    (rank, other_ranks), (alpha, other_alphas) = _usual_and_others(ranks), _usual_and_others(alphas)
    saved = {module_of(name).removesuffix(".bias") for name in adapter.saved}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter._base[0],
        "revision": adapter._base[1],
        "target_modules": sorted(adapter.factors),
        "modules_to_save": sorted(saved - adapter.factors.keys()) or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_alphas,
        "use_rslora": adapter._rslora,
    }


def _usual_and_others(by_module: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    ((usual, _),) = collections.Counter(by_module.values()).most_common(1) or [(8, 0)]
    return usual, {module: value for module, value in by_module.items() if value != usual}
