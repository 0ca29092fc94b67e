"""An MTP head in a folder of its own, apart from the model that it was made for.

Format version 1 is one file, `mtp.safetensors`. Its tensors have the names that Qwen3.5 gives them, and `fingerprint`
holds a few rows of the model's embedding. Its metadata has `format`, `version`, `model` (a description) and, unless the
head has the model's own experts, `mlp_size`.
"""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import safetensors.numpy

from jaxinfer.checkpoint.fingerprint import FINGERPRINT_ROWS, fingerprint_of, similarity
from jaxinfer.checkpoint.formats.safetensors import list_file, read_index
from jaxinfer.checkpoint.loader import check_tensors
from jaxinfer.checkpoint.shards import as_tensors, read_weight
from jaxinfer.checkpoint.source import Source, folder_path
from jaxinfer.checkpoint.tensors import StoredTensor
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.validation import is_traced
from jaxinfer.models.conversion import with_wide_head
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.spmd import placed_specs
from jaxinfer.speculation.drafter import Drafter
from jaxinfer.speculation.selection import DRAFTER_NAMES, select_drafter

FILE = "mtp.safetensors"
FORMAT, VERSION = "jaxinfer-mtp-head", 1
MIN_SIMILARITY = 0.9  # a fine-tuned model stays near 1, and an unrelated one of the same shape falls near 0


def save_head(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a model's multi-token prediction head by itself, for `ji.training.load_head` or `drafter=` to read.

    Args:
        model: A `Model` with a head.
        folder: Where to write `mtp.safetensors`. A head that is already there is replaced.

    Raises:
        CheckpointError: The model has no head, or the file cannot be written or is a part of a checkpoint.

    Example:
        >>> ji.training.save_head(ji.training.attach_head(model), "my-head")
    """
    check_model(model)
    model = with_wide_head(model)
    if model.config.mtp is None:
        raise CheckpointError("This model has no MTP head to save. Train one with jaxinfer.training.train_head.")
    tensors = as_tensors(placed_specs(model.config, model.mesh).mtp, model.mtp) | {"fingerprint": fingerprint_of(model)}
    metadata = {"format": FORMAT, "version": str(VERSION), "model": _describe(model)}
    if isinstance(mlp := model.config.mtp.feed_forward, MLPConfig):
        metadata["mlp_size"] = str(mlp.size)
    path = _file_in(folder)
    if path.is_file() and FILE in read_index(Source(path.parent)).values():
        raise CheckpointError(f"{path} is a part of the checkpoint in that folder. Use another folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # an interrupted save keeps the old head
            with (Path(scratch) / FILE).open("wb") as file:
                file.write(safetensors.numpy.save(tensors, metadata))
                file.flush()
                os.fsync(file.fileno())
            (Path(scratch) / FILE).replace(path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}") from error


def load_head(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Puts a head that `ji.training.save_head` wrote on a model.

    Args:
        model: The `Model` that the head was made for, or a fine-tuned version of it.
        folder: The folder with `mtp.safetensors`.

    Returns:
        The `Model` with that head, which is in the model's dtype and on its mesh.

    Raises:
        CheckpointError: The folder has no such head, or the head was made for another model.

    Example:
        >>> ji.training.save_head(ji.training.attach_head(model), "my-head")
        >>> ji.training.load_head(model, "my-head").has_mtp_head
        True
    """
    check_model(model)
    path = _file_in(folder)
    if not path.is_file():
        raise CheckpointError(f"There is no {path}. Give the folder that jaxinfer.training.save_head wrote.")
    tensors = list_file(path)
    metadata = _read_metadata(path, tensors)
    another = f"The head in {path.parent} was made for another model"
    if metadata.get("model") != _describe(model):
        raise CheckpointError(
            f"{another}: {excerpt(metadata.get('model', ''))}. This one is {_describe(model)}. Train a head for it."
        )
    fingerprint = tensors.pop("fingerprint")
    fingerprint.check((FINGERPRINT_ROWS, model.config.hidden_size))
    config = model.config.with_mtp(int(metadata["mlp_size"]) if "mlp_size" in metadata else None)
    specs = placed_specs(config, model.mesh, tensors).mtp
    try:
        check_tensors(specs, tensors, str(path))
    except ValueError as error:
        raise CheckpointError(f"{another}, or is damaged. {error}") from error
    # Under jit the model's values are unknown, so only the shapes can be checked.
    if not is_traced(model.embedding) and not similarity(fingerprint.read(), fingerprint_of(model)) >= MIN_SIMILARITY:
        raise CheckpointError(f"{another}, of the same shape but with other weights. Train a head for this one.")
    with jax.ensure_compile_time_eval():
        head = jax.tree.map(lambda spec: read_weight(spec, tensors, model.dtype, model.mesh), specs)
    return dataclasses.replace(model, mtp=head, config=config)


def with_drafter(model: Model, drafter: Any, num_drafts: int) -> tuple[Model, Drafter | None]:
    """Resolves the `drafter` option. A folder's head goes on the model."""
    if names_a_folder(drafter):
        if not _file_in(drafter).parent.exists():
            raise CheckpointError(
                f"drafter={quoted(os.fspath(drafter))} is neither a folder nor one of {', '.join(DRAFTER_NAMES)}."
            )
        model, drafter = load_head(model, drafter), "mtp"
    return model, select_drafter(model, drafter, num_drafts)


def names_a_folder(drafter: Any) -> bool:
    return isinstance(drafter, os.PathLike) or (isinstance(drafter, str) and drafter not in DRAFTER_NAMES)


def _file_in(folder: Any) -> Path:
    return folder_path(folder) / FILE


def _read_metadata(path: Path, tensors: dict[str, StoredTensor]) -> dict[str, str]:
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
    if metadata.get("format") == FORMAT and metadata.get("version") != str(VERSION):
        version = excerpt(metadata.get("version", ""))
        raise CheckpointError(f"{path} has format version {version}, and this jaxinfer reads {VERSION}. Upgrade it.")
    if (
        metadata.get("format") != FORMAT
        or "fingerprint" not in tensors
        or not metadata.get("mlp_size", "1").isdecimal()
    ):
        raise CheckpointError(f"{path} was not written by save_head. A checkpoint's own head comes with ji.load.")
    return metadata


def _describe(model: Model) -> str:
    """A part of the format: `load_head` compares it."""
    config = model.config
    return f"{len(config.mixers)} layers, hidden size {config.hidden_size}, vocabulary {config.vocab_size}"
