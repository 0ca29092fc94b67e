"""The tensors in a checkpoint's safetensors files, read one at a time."""

import dataclasses
import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer.checkpoint.source import Source

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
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
            raise ValueError(f"The tensor {self.name} is {self.dtype}. Quantised weights are not supported.")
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
    index = source.json(_INDEX)
    if index is None:
        path = source.weight_files([_SINGLE_FILE]).get(_SINGLE_FILE)
        if path is None:
            raise ValueError(f"{source.name} has neither {_SINGLE_FILE} nor {_INDEX}. Only safetensors can be loaded.")
        return list_file(path)

    file_of = index.get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(filename, str) for filename in file_of.values()):
        raise ValueError(f"{_INDEX} of {source.name} needs a weight_map from tensor names to file names.")
    examples = {filename: name for name, filename in file_of.items()}
    paths = source.weight_files(list(examples))
    tensors: dict[str, StoredTensor] = {}
    for filename, example in examples.items():
        path = paths.get(filename)
        if path is None:
            raise ValueError(f"{source.name} lacks {filename}, which holds {example}. Download it again.")
        tensors |= {name: stored for name, stored in list_file(path).items() if file_of.get(name, filename) == filename}
    return tensors


def list_file(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, framework="numpy") as file:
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


def _first_cut_tensor(path: Path) -> str | None:
    """The safetensors library refuses a short file without saying what is lost."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = file.read(min(header_size, _MAX_HEADER_BYTES))
    data_size = path.stat().st_size - 8 - header_size
    try:
        ends = {name: entry["data_offsets"][1] for name, entry in json.loads(header).items() if name != "__metadata__"}
        return min((end, name) for name, end in ends.items() if end > data_size)[1]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError):
        return None
