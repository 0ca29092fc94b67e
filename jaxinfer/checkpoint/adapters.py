"""Makes, reads and writes LoRA adapters. The files are PEFT's, and nothing in them is in a format of our own."""

import collections
import json
import os
import re
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from jaxinfer.checkpoint.formats.parts import matches
from jaxinfer.checkpoint.formats.safetensors import SINGLE_FILE, list_file
from jaxinfer.checkpoint.gguf.source import open_source
from jaxinfer.checkpoint.loader import UNUSED, load_source
from jaxinfer.checkpoint.origins import likely_origins
from jaxinfer.checkpoint.source import INDEX, Source, folder_path
from jaxinfer.checkpoint.staging import ADAPTER_CONFIG, CONFIG, locked, staged
from jaxinfer.checkpoint.tensors import StoredTensor
from jaxinfer.core.errors import CheckpointError, RequestError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.validation import is_traced
from jaxinfer.models.adapter_layout import Factors, module_of
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.lora import ALL_LINEAR, Adapter, check_adapter, check_is_adapter, new_adapter, with_adapter
from jaxinfer.models.named_weights import embedding_name, head_name, state_dict, usual_name
from jaxinfer.sampling.params import check_seed

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# The tensors say which modules are adapted, and the rest of these bear only on training.
_PASSED_OVER = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *(
        "task_type",
        "auto_mapping",
        "peft_version",
        "inference_mode",
        "lora_dropout",
        "fan_in_fan_out",
        "runtime_config",
    ),
    *("megatron_config", "megatron_core", "eva_config", "qalora_group_size"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights
_MERGE = "Merge it into its base model with PEFT's merge_and_unload, and call save_pretrained."


def init_lora(
    model: Model, *, rank: int = 8, alpha: float = 16, targets: str | Sequence[str] = ALL_LINEAR, seed: int | None = 0
) -> Adapter:
    """A new adapter in float32, which does not change the model yet. Its update is scaled by `alpha / rank`.

    Each of `targets` is the end of a module's name, such as "q_proj", or a regular expression for all of it.
    "all-linear" is every matrix of the layers but for routers and routed experts.
    """
    check_model(model)
    check_seed(seed)
    origin = model.config.origin if is_traced(model) else likely_origins(model)[0]
    return new_adapter(model, rank, alpha, targets, seed, (origin.name, origin.revision))


def load_adapter(model: Model, path: str | os.PathLike[str], *, revision: str | None = None) -> Adapter:
    """The PEFT adapter of a folder or a Hub id, in float32. It is checked against the model that it is for."""
    check_model(model)
    return _read_adapter(model._bare, Source(path, revision))


def load_model_or_adapter(source: Source, dtype: Any, mesh: Mesh | None, mtp: bool, quantization: str | None) -> Model:
    """An adapter comes on top of the model that it names. Some trainers save that model's config beside it."""
    if not source.has(ADAPTER_CONFIG) or (source.has(CONFIG) and {SINGLE_FILE, INDEX} & {*source.filenames()}):
        return load_source(source, dtype, mesh, mtp, quantization)
    name, revision = _Settings(source).base  # what is wrong with its config shows before the model downloads
    if not name:
        raise CheckpointError(
            f"The {ADAPTER_CONFIG} of {source.name} names no base model. Load that yourself, and pass "
            "ji.with_adapter(model, ji.load_adapter(model, path))."
        )
    try:
        base = load_source(open_source(name, revision), dtype, mesh, mtp, quantization)
    except CheckpointError as error:
        raise CheckpointError(f"{source.name} is an adapter, and its base model cannot be loaded. {error}") from error
    return with_adapter(base, _read_adapter(base, source))


def _read_adapter(model: Model, source: Source) -> Adapter:
    with source.unchanged():
        settings, halves, saved = _Settings(source), collections.defaultdict[str, dict[str, Any]](dict), {}
        for name, tensor in _tensors(source).items():
            if found := _FACTOR.fullmatch(name):
                halves[found[1]][found[2]] = _read(tensor)
            elif ".lora_" in name:
                raise CheckpointError(f"{source.name} has the tensor {excerpt(name)}, which is not supported. {_MERGE}")
            else:
                saved[usual_name(model.config, name)] = _read(tensor)
    factors, alphas = {}, {}
    for module, pair in halves.items():
        own = usual_name(model.config, module)
        factors[own], alphas[own] = settings.checked(module, pair), settings.alpha(module)
    try:
        saved = _without_copies_of_the_base(model, saved)
        adapter = Adapter(factors, saved, tuple(sorted(alphas.items())), settings.rslora, settings.base)
        check_adapter(model, adapter)
    except RequestError as error:
        made_for = f" It was made for {excerpt(settings.base[0])}." if settings.base[0] else ""
        raise CheckpointError(f"Cannot use {source.name}. {error}{made_for}") from None
    return jax.device_put(adapter)


def save_adapter(adapter: Adapter, path: str | os.PathLike[str]) -> None:
    """Writes a folder that `load_adapter`, `LLM` and PEFT load. One that is there stays until the new one is whole."""
    check_is_adapter(adapter)
    if is_traced(adapter):
        raise ValueError("ji.save_adapter writes files, so it cannot run under jit or grad. Save what they return.")
    folder, tensors = folder_path(path), dict(adapter.saved)
    for module, factors in adapter.factors.items():
        suffix = "lora_embedding_{}" if module.endswith("embed_tokens") else "lora_{}.weight"
        tensors |= {f"{module}.{suffix.format(letter)}": each for letter, each in zip("AB", factors, strict=True)}
    arrays = {PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        with locked(folder), staged(folder, ()) as new:
            (new / ADAPTER_CONFIG).write_text(json.dumps(_config_of(adapter), indent=2) + "\n", encoding="utf-8")
            safetensors.numpy.save_file(arrays, new / WEIGHTS, {"format": "pt"})
            shutil.copymode(new / ADAPTER_CONFIG, new / WEIGHTS)  # the library ignores the umask
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot save to {excerpt(str(folder))}: {excerpt(str(error))}") from error


class _Settings:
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
        self.rslora = config.flag("use_rslora")
        name, revision = (next(iter(config.items(key, str)), None) for key in ("base_model_name_or_path", "revision"))
        self.base = name or None, revision
        others = [key for key in config.unread() if raw[key] and key not in _PASSED_OVER]
        for key in [key for key, is_met in wanted.items() if not is_met] + others:
            raise CheckpointError(
                f"{source.name} has {excerpt(key)}={quoted(raw[key])}, which is not supported. {_MERGE}"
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


def _tensors(source: Source) -> dict[str, StoredTensor]:
    if not (paths := source.weight_files([WEIGHTS])):
        pickled = " Its adapter_model.bin is a PyTorch pickle: if you trust it, save it again with PEFT."
        raise CheckpointError(
            f"{source.name} has no {WEIGHTS}." + pickled * ("adapter_model.bin" in source.filenames())
        )
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in list_file(paths[WEIGHTS]).items()}
    used = {name: tensor for name, tensor in tensors.items() if not UNUSED.fullmatch(name)}
    if not used:
        raise CheckpointError(f"The {WEIGHTS} of {source.name} has no tensor of a language model.")
    if len(used) < len(tensors):
        warnings.warn(f"{source.name} also adapts an image encoder, which is left out.", stacklevel=4)
    return used


def _read(tensor: StoredTensor) -> Any:
    tensor.check(tensor.shape)
    return np.array(tensor.read(), np.float32)


def _without_copies_of_the_base(model: Model, saved: dict[str, Any]) -> dict[str, Any]:
    """Beside an adapted embedding or head PEFT stores the whole matrix. Mostly that is the model's own."""
    kept = {name: tensor for name, tensor in saved.items() if ".base_layer." not in name}
    tied = [embedding_name(model.config), head_name(model.config)] * model.config.tied_head
    for stored in saved.keys() - kept.keys():
        name, tensor = stored.replace(".base_layer.", "."), saved[stored]
        own = state_dict(model, [name])[name]
        if not np.array_equal(own, tensor.astype(own.dtype)):
            kept |= dict.fromkeys(tied if name in tied else [name], tensor)
    return kept


def _config_of(adapter: Adapter) -> dict[str, Any]:
    ranks = {module: len(factors.a) for module, factors in adapter.factors.items()}
    alphas = {module: int(alpha) if alpha.is_integer() else alpha for module, alpha in adapter._alphas}
    (rank, other_ranks), (alpha, other_alphas) = _usual_and_others(ranks), _usual_and_others(alphas)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter._base[0],
        "revision": adapter._base[1],
        "target_modules": sorted(adapter.factors),
        "modules_to_save": sorted({module_of(name).removesuffix(".bias") for name in adapter.saved}) or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_alphas,
        "use_rslora": adapter._rslora,
    }


def _usual_and_others(by_module: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    ((usual, _),) = collections.Counter(by_module.values()).most_common(1) or [(8, 0)]
    return usual, {module: value for module, value in by_module.items() if value != usual}
