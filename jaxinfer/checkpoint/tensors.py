"""A tensor of a checkpoint, in whatever format. Nothing is read until a part of it is asked for."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxinfer.core.errors import CheckpointError
from kernels_pallas.quantized.weight import Scheme, Weight, widen

Box = tuple[slice, ...]
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
USE_THE_ORIGINAL = "Use the model that it was made from, or one in a format that the quantisation guide lists."


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it. A quantised one stands for F32
    # Given a slice of each axis but the last, a NumPy array or a Quantized of them. It may be a view of the file.
    rows: Callable[[Box], Weight] = dataclasses.field(repr=False)
    scheme: Scheme | None = None

    def check(self, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_TYPES) -> None:
        if self.dtype not in dtypes:
            raise CheckpointError(f"The tensor {self.name} is {self.dtype}, which is not supported. {USE_THE_ORIGINAL}")
        if self.shape != shape:
            raise CheckpointError(
                f"The tensor {self.name} has shape {list(self.shape)}, and the config calls for {list(shape)}."
            )

    def read(self, box: Box | None = None) -> np.ndarray:
        """Its values, widened to f32 if it is quantised."""
        box = box or tuple(slice(0, size) for size in self.shape)
        return widen(self.rows(box[:-1]))[(..., *box[-1:])]


Tensors = dict[str, StoredTensor]
