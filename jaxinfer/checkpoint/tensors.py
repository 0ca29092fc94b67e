"""The tensors in a checkpoint's safetensors files, read one at a time."""

import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer.checkpoint.source import INDEX, Source
from jaxinfer.models.families.quantisation import USE_THE_ORIGINAL

SINGLE_FILE = "model.safetensors"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_MAX_HEADER_BYTES = 100_000_000


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _FLOAT_TYPES:
            raise ValueError(f"The tensor {self.name} is {self.dtype}, which is not supported. {USE_THE_ORIGINAL}")
        if self.shape != shape:
            raise ValueError(
                f"The tensor {self.name} has shape {list(self.shape)}, and the config calls for {list(shape)}."
            )

    def read(self, box: tuple[slice, ...] | None = None) -> np.ndarray:
        # Opened anew each time: pages of a mapping that stayed open would count as a second copy of the model.
        with safe_open(self.file, framework="numpy") as file:
            whole = box is None or tuple(run.stop - run.start for run in box) == self.shape
            return file.get_tensor(self.name) if whole else file.get_slice(self.name)[box]


def list_tensors(source: Source) -> dict[str, StoredTensor]:
    """Reads the headers alone."""
    file_of = read_index(source)
    examples = {filename: name for name, filename in file_of.items()}
    # Saving over a checkpoint in transformers can leave its old index behind, and there the single file wins.
    outranked = SINGLE_FILE not in examples and source.has(SINGLE_FILE)
    if outranked and examples:
        warnings.warn(f"{source.name} has {SINGLE_FILE}, so its {INDEX} is ignored, as in transformers.", stacklevel=4)
    paths = {} if outranked else source.weight_files(list(examples))
    if not paths and (single := source.weight_files([SINGLE_FILE])):
        return list_file(single[SINGLE_FILE])
    if not examples:
        raise source.lacking(f"has neither {SINGLE_FILE} nor {INDEX}. Only safetensors can be loaded.")

    tensors: dict[str, StoredTensor] = {}
    for filename, example in examples.items():
        path = paths.get(filename)
        if path is None:
            raise ValueError(f"{source.name} lacks {filename}, which holds {example}. Download it again.")
        tensors |= {name: stored for name, stored in list_file(path).items() if file_of.get(name, filename) == filename}
    return tensors


def read_index(source: Source) -> dict[str, str]:
    """Each tensor's file. Empty if there is no index."""
    if (index := source.json(INDEX)) is None:
        return {}
    file_of = index.get("weight_map")
    if not file_of or not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise ValueError(f"{INDEX} of {source.name} needs a weight_map from tensor names to file names.")
    return file_of


def list_file(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, framework="numpy") as file:
            if (file.metadata() or {}).get("format") == "mlx":  # some shapes agree where the values do not
                raise ValueError(f"{path} was written by MLX, which stores weights its own way. {USE_THE_ORIGINAL}")
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
            return {
                name: StoredTensor(name, path, tuple(view.get_shape()), view.get_dtype())
                for name, view in views.items()
            }
    except SafetensorError as error:
        cut = _first_cut_tensor(path)
        problem = f"is truncated, from the tensor {cut} on" if cut else f"is not a whole safetensors file ({error})"
        raise ValueError(f"{path} {problem}. Download it again; a git clone needs `git lfs pull`.") from error
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def read_header(path: Path) -> dict[str, tuple[int, int]]:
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
        return min((end, name) for name, (_, end) in read_header(path).items() if end > size)[1]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError):
        return None
