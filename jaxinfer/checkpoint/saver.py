"""`save`: from a Model to a folder that transformers loads. Nothing in the folder is in a format of our own."""

import contextlib
import json
import math
import os
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import safetensors.numpy

from jaxinfer.checkpoint.loader import IMAGE_ENCODER, MTP_HEAD
from jaxinfer.checkpoint.published import published_config, published_specs
from jaxinfer.checkpoint.shards import as_tensors
from jaxinfer.checkpoint.source import CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER_FILES, Source, folder_path
from jaxinfer.checkpoint.staging import staged
from jaxinfer.checkpoint.tensors import SINGLE_FILE, list_tensors, read_index
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.validation import is_donated, is_traced

SHARD_BYTES = 2_000_000_000  # the host holds one shard at a time
# jaxinfer reads none of these, and transformers would mix them into the new tokenizer.
_OTHER_TOKENIZER_FILES = (
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "additional_chat_templates",
)


def save(model: Model, path: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None) -> None:
    """Writes the model, with its MTP head, tokenizer and generation config, as a Hugging Face checkpoint.

    A checkpoint already in the folder is replaced, once the new one is whole. `tokenizer` is a Hub id or a folder whose
    tokenizer and chat template are written instead of those that the model was loaded with.
    """
    check_model(model)
    folder, specs = folder_path(path), published_specs(model)
    _check_weights(model, specs)
    texts = dict(model.config.origin.files)
    if tokenizer is not None:
        source = Source(tokenizer)
        source.text("tokenizer.json", required=True)
        texts = {name: text for name, text in texts.items() if name not in TOKENIZER_FILES}
        texts |= source.texts(TOKENIZER_FILES)
    if "tokenizer.json" not in texts and texts.keys() & {*TOKENIZER_FILES}:
        warnings.warn("The model came with no tokenizer.json, so no tokenizer is saved. Pass tokenizer=.", stacklevel=2)
        texts = {name: text for name, text in texts.items() if name not in TOKENIZER_FILES}
    texts[CONFIG] = json.dumps(published_config(model), indent=2, default=int) + "\n"  # a dict may hold NumPy integers
    try:
        stale = [GENERATION_CONFIG, *_old_weights(folder, model), *_old_tokenizer(folder, texts.get("tokenizer.json"))]
        with staged(folder, stale) as new:
            for name, text in texts.items():
                (new / name).write_text(text, encoding="utf-8", newline="\n")
            _write_weights(model, specs, new)
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot save to {folder}: {error}") from error


def _check_weights(model: Model, specs: Model) -> None:
    if is_traced(model):
        raise ValueError("ji.save writes files, so it cannot run under jit or grad. Save the model that they return.")
    if len({jax.tree.structure(model), jax.tree.structure(specs)}) > 1:
        raise ValueError("Weights were added to this model or taken from it, so its config no longer describes it.")
    for (path, weight), spec in zip(jax.tree.leaves_with_path(model), jax.tree.leaves(specs), strict=True):
        name = f"model{jax.tree_util.keystr(path)}"
        if weight.shape != spec.shape:
            raise ValueError(f"{name} has shape {list(weight.shape)}, and the config calls for {list(spec.shape)}.")
        if not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize < 2:
            raise ValueError(f"{name} is {weight.dtype}. Cast the weights to float32, bfloat16 or float16.")
        if is_donated(weight):
            raise ValueError(f"{name} was donated or deleted. Save the model that the donating function returned.")
        if isinstance(weight, jax.Array) and not weight.is_fully_addressable:
            raise ValueError(f"{name} lies on several hosts, and ji.save needs all of the model on one.")


def _old_tokenizer(folder: Path, definition: str | None) -> tuple[str, ...]:
    if definition is None:
        return ()
    with contextlib.suppress(ValueError):
        if Source(folder).text("tokenizer.json") == definition:
            return TOKENIZER_FILES
    return *TOKENIZER_FILES, *_OTHER_TOKENIZER_FILES


def _old_weights(folder: Path, model: Model) -> set[str]:
    """The weight files of the checkpoint that is about to be replaced."""
    names, tensors = {SINGLE_FILE, INDEX, *(file.name for file in folder.glob("model-*-of-*.safetensors"))}, {}
    if folder.is_dir():
        source = Source(folder)
        with contextlib.suppress(ValueError):  # a damaged checkpoint can be replaced too
            names |= {file.name for file in folder.glob("*.safetensors")} & {*read_index(source).values()}
            tensors = list_tensors(source)
    if any(map(IMAGE_ENCODER.fullmatch, tensors)):
        raise ValueError(f"The checkpoint in {folder} has an image encoder, which would be lost. Use another folder.")
    if model.mtp is None and any(map(MTP_HEAD.fullmatch, tensors)):
        raise ValueError(f"The checkpoint in {folder} has an MTP head, which would be lost. Use another folder.")
    return names


def _write_weights(model: Model, specs: Model, folder: Path) -> None:
    sizes = {
        piece.tensor: math.prod(piece.tensor_shape) * weight.dtype.itemsize
        for spec, weight in zip(jax.tree.leaves(specs), jax.tree.leaves(model), strict=True)
        for piece in spec.pieces
    }
    shards = _group(sizes)
    file_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        filename = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        safetensors.numpy.save_file(as_tensors(specs, model, names), folder / filename, {"format": "pt"})
        shutil.copymode(folder / CONFIG, folder / filename)  # the library ignores the umask
        file_of |= dict.fromkeys(sorted(names), filename)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _group(sizes: dict[str, int]) -> list[set[str]]:
    """Runs of tensors that fit in a shard. A larger tensor has one to itself."""
    shards: list[set[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append(set())
            room = SHARD_BYTES
        shards[-1].add(name)
        room -= size
    return shards
