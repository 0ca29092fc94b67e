"""The tensors in a checkpoint's safetensors files, read one at a time."""

import functools
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer.checkpoint.filenames import INDEX, SINGLE_FILE
from jaxinfer.checkpoint.source import Source
from jaxinfer.checkpoint.tensors import USE_THE_ORIGINAL, Box, StoredTensor
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.warning import warn

_MAX_HEADER_BYTES = 100_000_000
DTYPES = {
    **{
        f"{letter}{bits}": f"{name}{bits}"
        for letter, name in {"I": "int", "U": "uint"}.items()
        for bits in (8, 16, 32, 64)
    },
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
}


def list_tensors(source: Source, named_file: Any = None) -> dict[str, StoredTensor]:
    """Reads the headers alone. `named_file` is the config's `transformers_weights`: one file, or an index."""
    if named_file is not None:
        return _list_named(source, named_file)
    # Saving over a checkpoint in transformers can leave its old index behind, and there the single file wins.
    single = source.weight_files([SINGLE_FILE]).get(SINGLE_FILE)
    file_of = read_index(source) if single is None or source.has(INDEX) else {}
    if single is None and not file_of:
        raise source.lacking(f"has neither {SINGLE_FILE} nor {INDEX}. Only safetensors can be loaded.")
    if single is None or SINGLE_FILE in file_of.values():
        return _list_shards(source, file_of)
    if file_of:
        warn(f"{source.name} has {SINGLE_FILE}, so its {INDEX} is ignored, as in transformers.")
    return list_file(single)


def _list_named(source: Source, filename: Any) -> dict[str, StoredTensor]:
    option = f"The config's transformers_weights, {quoted(filename)},"
    if not isinstance(filename, str) or not filename.endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(f"{option} must name a safetensors file or the index of several.")
    if not (paths := source.weight_files([filename])):
        raise CheckpointError(f"{option} is not in {source.name}. Add that file, or take the entry out.")
    return (
        _list_shards(source, read_index(source, filename)) if filename.endswith(".json") else list_file(paths[filename])
    )


def _list_shards(source: Source, file_of: dict[str, str]) -> dict[str, StoredTensor]:
    examples = {filename: name for name, filename in file_of.items()}
    paths = source.weight_files(list(examples))
    tensors: dict[str, StoredTensor] = {}
    for filename, example in examples.items():
        path = paths.get(filename)
        if path is None:
            raise CheckpointError(
                f"{source.name} lacks {excerpt(filename)}, which holds {excerpt(example)}. Download it again."
            )
        tensors |= {name: stored for name, stored in list_file(path).items() if file_of.get(name, filename) == filename}
    return tensors


def read_index(source: Source, filename: str = INDEX) -> dict[str, str]:
    """Each tensor's file. Empty if there is no index."""
    if (index := source.json(filename)) is None:
        return {}
    file_of = index.get("weight_map")
    if not file_of or not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise CheckpointError(f"{filename} of {source.name} needs a weight_map from tensor names to file names.")
    return file_of


def list_file(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, framework="numpy") as file:
            if (file.metadata() or {}).get("format") == "mlx":  # some shapes agree where the values do not
                raise CheckpointError(
                    f"{path} was written by MLX, which stores weights its own way. {USE_THE_ORIGINAL}"
                )
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
            kinds = {name: (tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()}
        return {
            name: StoredTensor(name, *kinds[name], functools.partial(_map_rows, path, start, *kinds[name]))
            for name, (start, _) in _read_header(path).items()
        }
    except SafetensorError as error:
        cut = _first_cut_tensor(path)
        problem = (
            f"is truncated, from the tensor {excerpt(cut)} on"
            if cut
            else f"is not a whole safetensors file ({excerpt(str(error))})"
        )
        raise CheckpointError(f"{path} {problem}. Download it again; a git clone needs `git lfs pull`.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def _map_rows(path: Path, start: int, shape: tuple[int, ...], dtype: str, box: Box) -> np.ndarray:
    """The safetensors library cannot give FP8 to NumPy.

    The file is mapped anew each time: pages of a mapping that stayed open would count as a second copy of the model.
    """
    whole = np.asarray(np.memmap(path, jnp.dtype(DTYPES[dtype]), "r", start, shape))
    return whole[box] if box else whole


def _read_header(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start and end in the file, which the safetensors library does not tell."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
    offsets = {name: entry["data_offsets"] for name, entry in entries.items() if name != "__metadata__"}
    return {name: (8 + size + start, 8 + size + end) for name, (start, end) in offsets.items()}


def _first_cut_tensor(path: Path) -> str | None:
    """The safetensors library refuses a short file without saying what is lost."""
    size = path.stat().st_size
    try:
        return min((end, name) for name, (_, end) in _read_header(path).items() if end > size)[1]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        return None
