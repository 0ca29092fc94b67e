"""Writes a model's weights as safetensors files."""

import collections
import json
import math
import shutil
from pathlib import Path
from typing import Any

import jax
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory

from jaxinfer.checkpoint.filenames import CONFIG, INDEX
from jaxinfer.checkpoint.formats.compressed_tensors_writer import Writer, has_a_form
from jaxinfer.checkpoint.shards import as_tensors
from jaxinfer.core.quoting import listed
from jaxinfer.core.warning import warn
from jaxinfer.models.decoder import Model, stored_constants
from jaxinfer.models.spmd import placed_specs
from jaxinfer.models.weights import weights_of

SHARD_BYTES = 2_000_000_000  # the host holds one shard at a time


def write_weights(model: Model, folder: Path) -> dict[str, Any] | None:
    """Returns the quantization_config, if they need one."""
    specs = placed_specs(model.config, model.mesh, published="quantized" if model.config.quantization else "wide")
    wide, writer, sizes = _tensors_to_widen(specs), Writer(), {}
    for spec, weight in zip(jax.tree.leaves(specs), weights_of(model), strict=True):
        stored = sum(array.nbytes for array in jax.tree.leaves(weight)) / math.prod(spec.shape)
        for piece in spec.pieces:
            sizes[piece.tensor] = int(
                math.prod(piece.tensor_shape) * (weight.dtype.itemsize if piece.tensor in wide else stored)
            )
    shards = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    file_of: dict[str, str] = {}
    for filename, names in shards.filename_to_tensors.items():
        tensors = as_tensors(specs, model, set(names), wide)
        arrays = dict(item for name in names for item in writer.arrays(name, tensors.pop(name)).items())
        arrays |= {} if file_of else stored_constants(model.config)
        safetensors.numpy.save_file(arrays, folder / filename, {"format": "pt"})
        shutil.copymode(folder / CONFIG, folder / filename)  # the library ignores the umask
        file_of |= dict.fromkeys(arrays, filename)
        del arrays
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": file_of}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    if widened := [*sorted(wide), *writer.widened]:
        warn(
            f"compressed-tensors has no form for these tensors as they are quantised, so they are saved in "
            f"{model.dtype.name}: {listed(widened)}."
        )
    if not writer.suits_transformers():
        warn(
            "The checkpoint is whole, but transformers fails on experts that are quantised like these, or misreads "
            "them. For transformers, save ji.quantize(model, 'none')."
        )
    return writer.config()


def _tensors_to_widen(specs: Model) -> set[str]:
    schemes: dict[str, set[Any]] = collections.defaultdict(set)  # of a tensor's parts, by tensor
    for spec in jax.tree.leaves(specs):
        for piece in spec.pieces:
            is_linear = not piece.role.endswith("embedding") and not piece.axes  # as transformers builds it
            suits = not spec.scheme or (is_linear and has_a_form(piece.tensor, piece.tensor_shape, spec.scheme))
            schemes[piece.tensor] |= {spec.scheme} if suits else {spec.scheme, None}
    return {name for name, own in schemes.items() if len(own) > 1}
