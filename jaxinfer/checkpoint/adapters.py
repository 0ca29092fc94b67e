"""Makes, reads and writes LoRA adapters. The files are PEFT's, and nothing in them is in a format of our own."""

import collections
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from jaxinfer.checkpoint.adapter_config import MERGE, AdapterSettings, config_of
from jaxinfer.checkpoint.filenames import ADAPTER_CONFIG, CONFIG, INDEX, SINGLE_FILE
from jaxinfer.checkpoint.formats.safetensors import list_file
from jaxinfer.checkpoint.gguf.source import open_source
from jaxinfer.checkpoint.loader import UNUSED, load_source, with_text_settings
from jaxinfer.checkpoint.origins import name_and_revision
from jaxinfer.checkpoint.source import Source, folder_path, lasting_name
from jaxinfer.checkpoint.staging import locked, staged
from jaxinfer.checkpoint.tensors import StoredTensor
from jaxinfer.core.errors import CheckpointError, RequestError
from jaxinfer.core.quoting import excerpt
from jaxinfer.core.validation import is_traced
from jaxinfer.core.warning import warn
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.lora import (
    ALL_LINEAR,
    Adapter,
    adaptable,
    check_adapter,
    check_is_adapter,
    new_adapter,
    with_adapter,
)
from jaxinfer.models.named_weights import embedding_name, head_name, state_dict, usual_name
from jaxinfer.sampling.params import check_seed
from kernels_pallas.quantized.weight import is_quantized

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
_IN_A_LAYER = re.compile(r"(.+?)\.(\d+)\.(.+)")
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_QUANTIZATION_ERROR = 0.2  # of a row's norm; rounding to 4 bits changes it by about half as much


def init_lora(
    model: Model, *, rank: int = 8, alpha: float = 16, targets: str | Sequence[str] = ALL_LINEAR, seed: int | None = 0
) -> Adapter:
    """Makes a new LoRA adapter in float32. Until it is trained, it does not change the model's output.

    Args:
        model: The `Model` to adapt, which may be quantised.
        rank: The inner size of each pair of factors.
        alpha: The update is scaled by `alpha / rank`.
        targets: The modules to adapt, as a string or a list of strings. Each is the end of a module's name, such as
            "q_proj", or a regular expression for the whole name. "all-linear" is every matrix of the layers except
            routers and routed experts, which cannot be adapted. "embed_tokens" and "lm_head" can be named too.
        seed: Chooses the random factors. With None they differ in every call.

    Returns:
        An `Adapter`.

    Raises:
        RequestError: A target matches no module.

    Example:
        >>> adapter = ji.init_lora(model, rank=4, targets=["q_proj", "v_proj"])
        >>> len(adapter.factors) == 2 * len(model.layers)
        True
    """
    check_model(model)
    check_seed(seed)
    return new_adapter(model, rank, alpha, targets, seed, name_and_revision(model))


def load_adapter(model: Model, path: str | os.PathLike[str], *, revision: str | None = None) -> Adapter:
    """Loads a LoRA adapter in PEFT's format, and checks it against the model that it is for.

    It reads plain LoRA, rsLoRA, ranks and alphas by module, and `modules_to_save`.

    Args:
        model: The base `Model`.
        path: The adapter's folder or Hub id.
        revision: A branch, a tag or a commit, when the source is a Hub id.

    Returns:
        An `Adapter` in float32.

    Raises:
        CheckpointError: The adapter cannot be read, uses another variant such as DoRA, or does not fit the model.

    Example:
        >>> ji.save_adapter(ji.init_lora(model, rank=4, targets=["q_proj", "v_proj"]), "my-adapter")
        >>> adapted = ji.with_adapter(model, ji.load_adapter(model, "my-adapter"))
    """
    check_model(model)
    return _read_adapter(model._bare, Source(path, revision))


def load_model_or_adapter(source: Source, dtype: Any, mesh: Mesh | None, mtp: bool, quantization: str | None) -> Model:
    """An adapter comes on top of the model that it names, with its own tokenizer, template and sampling settings."""
    if not is_an_adapter(source):
        return load_source(source, dtype, mesh, mtp, quantization)
    name, revision = base_of(source)  # what is wrong with its config shows before the model downloads
    try:
        base = load_source(open_source(name, revision), dtype, mesh, mtp, quantization)
    except CheckpointError as error:
        raise CheckpointError(f"{source.name} is an adapter, and its base model cannot be loaded. {error}") from error
    base = dataclasses.replace(base, config=with_text_settings(base.config, source))
    return with_adapter(base, _read_adapter(base, source))


def is_an_adapter(source: Source) -> bool:
    """Some trainers save the base model's config beside it."""
    return source.has(ADAPTER_CONFIG) and not (source.has(CONFIG) and {SINGLE_FILE, INDEX} & {*source.filenames()})


def base_of(source: Source) -> tuple[str, str | None]:
    name, revision = AdapterSettings(source).base
    if not name:
        raise CheckpointError(
            f"The {ADAPTER_CONFIG} of {source.name} names no base model. Load that yourself, and pass "
            "ji.with_adapter(model, ji.load_adapter(model, path))."
        )
    return name, revision


def _read_adapter(model: Model, source: Source) -> Adapter:
    with source.unchanged():
        settings, halves, saved = AdapterSettings(source), collections.defaultdict[str, dict[str, Any]](dict), {}
        for name, tensor in (tensors := _tensors(source)).items():
            if found := _FACTOR.fullmatch(name):
                halves[found[1]][found[2]] = _read(tensor)
            elif ".lora_" in name:
                raise CheckpointError(f"{source.name} has the tensor {excerpt(name)}, which is not supported. {MERGE}")
            elif ".original_module." not in name:  # that is the model's own, beside the one that replaces it
                saved[usual_name(model.config, name.replace(".modules_to_save.", "."))] = _read(tensor)
    others = FAMILIES[model.config.family].prefixes[1:]
    prefix = next((each for each in others for name in tensors if name.startswith(each)), None)
    factors, alphas = {}, {}
    for module, pair in halves.items():
        own = usual_name(model.config, module)
        factors[own], alphas[own] = settings.checked(module, pair), settings.alpha(module)
    try:
        saved = _without_copies_of_the_base(model, saved)
        adapter = Adapter(factors, saved, tuple(sorted(alphas.items())), settings.rslora, settings.base, prefix)
        check_adapter(model, adapter)
    except RequestError as error:
        made_for = f" It was made for {excerpt(settings.base[0])}." if settings.base[0] else ""
        raise CheckpointError(f"Cannot use {source.name}. {error}{made_for}") from None
    if not settings.chooses_layers:
        _warn_if_it_ends_early(model, adapter, source.name)
    return jax.device_put(adapter)


def _warn_if_it_ends_early(model: Model, adapter: Adapter, name: str) -> None:
    """That is all that shows of an adapter for a shallower model of the same widths."""
    by_layer = collections.defaultdict(set)
    for found in filter(None, map(_IN_A_LAYER.fullmatch, adapter.factors)):
        by_layer[int(found[2])].add((found[1], found[3]))
    count, modules = len(by_layer), adaptable(model.config)
    goes_on = any(f"{before}.{count}.{after}" in modules for before, after in by_layer.get(count - 1, ()))
    if count > 1 and sorted(by_layer) == [*range(count)] and goes_on:
        warn(
            f"{name} adapts only the first {count} of this model's {len(model.layers)} layers. Unless that is meant, "
            "it was made for a smaller model."
        )


def save_adapter(
    adapter: Adapter, path: str | os.PathLike[str], *, base_model: str | os.PathLike[str] | None = None
) -> None:
    """Writes a LoRA adapter in PEFT's format, which `ji.load_adapter`, `LLM` and PEFT can load.

    Args:
        adapter: An `Adapter`.
        path: The folder to write. An adapter that is already there stays until the new one is whole.
        base_model: The Hub id or the folder of the model that `LLM` will put the adapter on. The default is the
            checkpoint that it was made from. Give it if you have changed that model's weights.

    Raises:
        CheckpointError: The folder cannot be written.

    Example:
        >>> adapter = ji.init_lora(model, rank=4, targets=["q_proj", "v_proj"])
        >>> ji.save_adapter(adapter, "my-adapter")
    """
    check_is_adapter(adapter)
    if is_traced(adapter):
        raise ValueError("ji.save_adapter writes files, so it cannot run under jit or grad. Save what they return.")
    if base_model is not None:
        adapter = dataclasses.replace(adapter, _base=(lasting_name(os.fspath(base_model)), None))
    folder, adapter = folder_path(path), _under_its_prefix(adapter)
    tensors = {}
    for name, tensor in adapter.saved.items():
        module, _, kind = name.rpartition(".")
        tensors[f"{module}.base_layer.{kind}" if module in adapter.factors else name] = tensor
    embeddings = {name for family in FAMILIES.values() for name in family.tensor_names("embedding")}
    for module, factors in adapter.factors.items():
        suffix = "lora_embedding_{}" if f"{module}.weight" in embeddings else "lora_{}.weight"
        tensors |= {f"{module}.{suffix.format(letter)}": each for letter, each in zip("AB", factors, strict=True)}
    arrays = {PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        with locked(folder), staged(folder, ()) as new:
            (new / ADAPTER_CONFIG).write_text(json.dumps(config_of(adapter), indent=2) + "\n", encoding="utf-8")
            safetensors.numpy.save_file(arrays, new / WEIGHTS, {"format": "pt"})
            shutil.copymode(new / ADAPTER_CONFIG, new / WEIGHTS)  # the library ignores the umask
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot save to {excerpt(str(folder))}: {excerpt(str(error))}") from error


def _under_its_prefix(adapter: Adapter) -> Adapter:
    def renamed(by_name: Any) -> Any:
        prefix = adapter._prefix or r"\g<0>"
        return {re.sub(r"^(model|backbone)\.", prefix, name): each for name, each in dict(by_name).items()}

    factors, saved, alphas = map(renamed, (adapter.factors, adapter.saved, adapter._alphas))
    return dataclasses.replace(adapter, factors=factors, saved=saved, _alphas=tuple(alphas.items()))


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
        warn(f"{source.name} also adapts an image encoder, which is left out.")
    return used


def _read(tensor: StoredTensor) -> Any:
    tensor.check(tensor.shape)
    return np.array(tensor.read(), np.float32)


def _without_copies_of_the_base(model: Model, saved: dict[str, Any]) -> dict[str, Any]:
    """Beside an adapted embedding or head PEFT stores the whole matrix. Mostly that is the model's own."""
    kept = {name: tensor for name, tensor in saved.items() if ".base_layer." not in name}
    stored = {name.replace(".base_layer.", "."): tensor for name, tensor in saved.items() if name not in kept}
    changed = {name: tensor for name, tensor in stored.items() if not _is_the_models_own(model, name, tensor)}
    tied = [embedding_name(model.config), head_name(model.config)] * model.config.tied_head
    twins = {twin: tensor for name, tensor in changed.items() if name in tied for twin in tied}
    return twins | changed | kept


def _is_the_models_own(model: Model, name: str, tensor: Any) -> bool:
    """But for rounding: the trainer may have held the model in another dtype, and this one may be quantised."""
    own = np.asarray(state_dict(model, [name])[name])
    if own.shape != tensor.shape:
        return False
    if is_quantized(model._lm_head.weight if name == head_name(model.config) else model.embedding):
        norms, errors = (np.linalg.norm(rows, axis=-1) for rows in (tensor, tensor - own))
        return bool((errors <= _QUANTIZATION_ERROR * (norms + norms.mean() / 100)).all())  # unused rows round to 0
    return any(np.array_equal(own.astype(dtype), tensor.astype(dtype)) for dtype in (jnp.bfloat16, jnp.float16))
