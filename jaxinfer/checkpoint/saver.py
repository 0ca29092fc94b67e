"""`save`: from a Model to a folder that transformers loads. Nothing in the folder is in a format of our own."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors

from jaxinfer.checkpoint.filenames import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    SINGLE_FILE,
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
)
from jaxinfer.checkpoint.formats.safetensors import list_file, read_index
from jaxinfer.checkpoint.gguf.source import open_source
from jaxinfer.checkpoint.loader import IMAGE_ENCODER, UNUSED
from jaxinfer.checkpoint.origins import check_one_tokenizer, likely_origins
from jaxinfer.checkpoint.published import published_config
from jaxinfer.checkpoint.source import Source, folder_path
from jaxinfer.checkpoint.staging import locked, staged
from jaxinfer.checkpoint.tokenizer import has_vocabulary, required_tokenizer_files
from jaxinfer.checkpoint.weight_files import write_weights
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt
from jaxinfer.core.validation import is_donated, is_traced
from jaxinfer.core.warning import warn
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.origin import Origin
from jaxinfer.models.spmd import check_weights
from kernels_pallas.quantized.weight import is_quantized

# transformers would mix these into a new tokenizer.
_OTHER_VOCABULARIES = (*VOCABULARY_FILES, "tokenizer.model", "chat_template.json")


def save(model: Model, path: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None) -> None:
    """Writes a model as a Hugging Face checkpoint, which `ji.load`, `LLM` and transformers can load.

    The folder gets the weights, the config, any multi-token prediction head, the tokenizer and the generation config. A
    quantised model is written in the compressed-tensors format. A checkpoint that is already in the folder is replaced
    once the new one is whole, and saves to one folder take turns.

    Args:
        model: A `Model` on one host. If it has an adapter, first merge that with `ji.merge_adapter`.
        path: The folder to write.
        tokenizer: A Hub id or a folder whose tokenizer and chat templates are written, instead of those that the model
            was loaded with.

    Raises:
        CheckpointError: The folder cannot be written, or its checkpoint has a part that would be lost, such as an image
            encoder.

    Example:
        >>> ji.save(model, "my-model")
        >>> ji.load("my-model").num_parameters == model.num_parameters
        True
    """
    check_model(model)
    folder = folder_path(path)
    _check_savable(model)
    origins = likely_origins(model)
    texts = _tokenizer_texts(origins, tokenizer)
    if origins[0].generation_config is not None:
        texts[GENERATION_CONFIG] = origins[0].generation_config
    config = published_config(model, origins[0])
    texts[CONFIG] = _as_json(config)
    try:
        with locked(folder):
            stale = [GENERATION_CONFIG, *_old_weights(folder, model), *_old_tokenizer(folder, texts)]
            with staged(folder, stale) as new:
                for name, text in texts.items():
                    (new / name).parent.mkdir(exist_ok=True)
                    (new / name).write_text(text, encoding="utf-8", newline="\n")
                if quantization := write_weights(model, new):
                    (new / CONFIG).write_text(
                        _as_json(config | {"quantization_config": quantization}), encoding="utf-8"
                    )
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot save to {excerpt(str(folder))}: {excerpt(str(error))}") from error


def _as_json(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, default=int) + "\n"  # a dict may hold NumPy integers


def _check_savable(model: Model) -> None:
    if is_traced(model):
        raise ValueError("ji.save writes files, so it cannot run under jit or grad. Save the model that they return.")
    if model._adapter is not None:
        raise ValueError(
            "This model has an adapter. Save that with ji.save_adapter, or save ji.merge_adapter's result."
        )
    check_weights(model)
    for path, weight in jax.tree.leaves_with_path(model, is_leaf=is_quantized):
        name = f"model{jax.tree_util.keystr(path)}"
        if not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize < 2:
            raise ValueError(f"{name} is {weight.dtype}. Cast the weights to float32, bfloat16 or float16.")
        if is_donated(weight):
            raise ValueError(f"{name} was donated or deleted. Save the model that the donating function returned.")
        if not all(getattr(array, "is_fully_addressable", True) for array in jax.tree.leaves(weight)):
            raise ValueError(f"{name} lies on several hosts, and ji.save needs all of the model on one.")


def _tokenizer_texts(origins: list[Origin], tokenizer: str | os.PathLike[str] | None) -> dict[str, str]:
    if tokenizer is not None:
        return required_tokenizer_files(open_source(tokenizer))
    check_one_tokenizer(origins)
    if has_vocabulary(files := origins[0].tokenizer):
        return dict(files)
    if files:
        warn("The model came with no tokenizer.json, so no tokenizer is saved. Pass tokenizer=.")
    return {}


def _old_tokenizer(folder: Path, texts: dict[str, str]) -> tuple[str, ...]:
    """The same vocabulary in other formats stays."""
    if not has_vocabulary(texts):
        return ()
    vocabulary = ["tokenizer.json"] if "tokenizer.json" in texts else VOCABULARY_FILES
    with contextlib.suppress(ValueError):
        if all(Source(folder).text(name) == texts[name] for name in vocabulary):
            return *TOKENIZER_FILES, TEMPLATES_FOLDER
    return *TOKENIZER_FILES, TEMPLATES_FOLDER, *_OTHER_VOCABULARIES


def _old_weights(folder: Path, model: Model) -> set[str]:
    """The weight files of the checkpoint that is about to be replaced."""
    names = {SINGLE_FILE, INDEX, *(file.name for file in folder.glob("model-*-of-*.safetensors"))}
    tensors: list[str] = []
    if _names_its_weights(folder):
        raise CheckpointError(
            f"The config in {folder} names its own weight files, and saving could overwrite others. Use another folder."
        )
    with contextlib.suppress(ValueError):  # a damaged checkpoint can be replaced too
        names |= {file.name for file in folder.glob("*.safetensors")} & {*read_index(Source(folder)).values()}
    for name in sorted(names - {INDEX}):
        with contextlib.suppress(ValueError):
            tensors += list_file(folder / name)
    if any(map(IMAGE_ENCODER.fullmatch, tensors)):
        raise CheckpointError(
            f"The checkpoint in {folder} has an image encoder, which would be lost. Use another folder."
        )
    family = FAMILIES[model.config.family]
    of_mtp = family.mtp_tensors(model.config, tensors)
    if model.mtp is None and of_mtp:
        raise CheckpointError(f"The checkpoint in {folder} has an MTP head, which would be lost. Use another folder.")
    for name in tensors:
        if not (family.is_of_the_decoder(name) or name in of_mtp or UNUSED.fullmatch(name)):
            raise CheckpointError(
                f"The checkpoint in {folder} has the tensor {excerpt(name)}, which would be lost. Use another folder."
            )
    return names


def _names_its_weights(folder: Path) -> bool:
    with contextlib.suppress(ValueError):
        return (Source(folder).json(CONFIG) or {}).get("transformers_weights") not in (None, SINGLE_FILE, INDEX)
    return False
