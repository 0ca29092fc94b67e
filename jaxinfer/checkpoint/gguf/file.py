"""The metadata and the tensors of a GGUF model, which may be split over several files."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.gguf import blocks
from jaxinfer.checkpoint.tensors import Box, StoredTensor, Tensors
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt
from kernels_pallas.quantized.weight import Weight

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_AGAIN = "Download it again; a git clone needs `git lfs pull`."


@dataclasses.dataclass(frozen=True)
class GGUFModel:
    metadata: dict[str, Any]
    tensors: Tensors

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)


def read_files(paths: Sequence[Path]) -> GGUFModel:
    first, *others = map(_read_file, paths)
    if (count := first.metadata.get("split.count") or 1) != len(paths):
        raise CheckpointError(f"{paths[0]} is one of {count} files, and {len(paths)} of them are there. {_AGAIN}")
    return GGUFModel(first.metadata, {name: each for file in (first, *others) for name, each in file.tensors.items()})


def _read_file(path: Path) -> GGUFModel:
    try:
        import gguf
    except ImportError as error:
        raise CheckpointError(f"{path} is GGUF, which needs the extra: pip install 'jaxinfer[gguf]'.") from error
    try:
        reader = gguf.GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            raise CheckpointError(f"{path} has a tensor of an unknown type: {excerpt(str(error))}.") from error
        raise CheckpointError(f"{path} is truncated, or is no GGUF file ({excerpt(str(error))}). {_AGAIN}") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error
    if reader.byte_order == "S":
        raise CheckpointError(f"{path} was written for a machine of the other byte order. Use the usual file.")
    return GGUFModel(metadata, {tensor.name: _stored(path, tensor) for tensor in reader.tensors})


def _stored(path: Path, tensor: Any) -> StoredTensor:
    name, type_name, shape = tensor.name, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1])
    if type_name not in FLOATS and (type_name not in blocks.TYPES or len(shape) < 2):
        raise CheckpointError(
            f"The tensor {excerpt(name)} of {path} has the GGUF type {type_name}, which is not supported. These are: "
            f"{', '.join([*FLOATS, *blocks.TYPES])}. Choose another file, such as Q4_K_M or Q8_0."
        )
    if not shape or 0 in shape:
        raise CheckpointError(f"The tensor {excerpt(name)} of {path} is empty. {_AGAIN}")
    rows = functools.partial(_map_rows, path, tensor.data_offset, tensor.n_bytes, shape, type_name)
    if type_name in FLOATS:
        return StoredTensor(name, shape, type_name, rows)
    return StoredTensor(name, shape, "F32", rows, rows((slice(0, 1),) * (len(shape) - 1)).scheme)


def _map_rows(path: Path, start: int, size: int, shape: tuple[int, ...], type_name: str, box: Box) -> Weight:
    """The reader's own mapping stays open, and its pages would count as a second copy of the model."""
    rows = np.asarray(np.memmap(path, np.uint8, "r", start, size)).reshape(*shape[:-1], -1)[box]
    return rows.view(jnp.dtype(FLOATS[type_name])) if type_name in FLOATS else blocks.read_blocks(type_name, rows)
