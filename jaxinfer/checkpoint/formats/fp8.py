"""Block-FP8 tensors, which are dequantised as they are read."""

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.formats.safetensors import StoredTensor, read_header
from jaxinfer.core.errors import CheckpointError

_DTYPE = "F8_E4M3"
_SCALES = "_scale_inv"  # despite the name, they multiply
_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)  # quicker than a cast
_POWERS = np.arange(256, dtype=np.uint8).view(jnp.float8_e8m0fnu).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    offset: int  # in the file
    scales: StoredTensor  # [..., ceil(rows / block[0]), ceil(columns / block[1])]
    block: tuple[int, int]

    def read(self, box: tuple[slice, ...] | None = None) -> np.ndarray:
        box = box or tuple(slice(0, size) for size in self.shape)
        # The safetensors library cannot give FP8 to NumPy.
        values = _VALUES[np.memmap(self.file, np.uint8, "r", self.offset, self.shape)[box]]
        rows, columns = (np.arange(run.start, run.stop) // size for run, size in zip(box[-2:], self.block, strict=True))
        scales = self.scales.read()[box[:-2]].astype(np.float32)[..., columns]  # [..., row blocks, columns]
        for row in np.unique(rows):  # a box may start and end inside a block
            values[..., slice(*np.searchsorted(rows, [row, row + 1])), :] *= scales[..., row, None, :]
        return values


@dataclasses.dataclass(frozen=True)
class _Exponents(StoredTensor):
    """Scales in the format ue8m0: each is a byte, the biased exponent of a power of two."""

    offset: int

    def read(self, box: tuple[slice, ...] | None = None) -> np.ndarray:
        return _POWERS[np.memmap(self.file, np.uint8, "r", self.offset, self.shape)[box or ()]]


def join_scales(tensors: Mapping[str, StoredTensor], block: tuple[int, int] | None) -> dict[str, StoredTensor]:
    """Each FP8 tensor and its scales, as one float32 tensor."""
    joined = dict(tensors)
    quantised = [tensor for tensor in tensors.values() if tensor.dtype == _DTYPE]
    header = functools.cache(read_header)
    for tensor in quantised:
        name, shape = tensor.name, tensor.shape
        if block is None:
            raise CheckpointError(
                f"The tensor {name} is FP8, and the config has no quantization_config to give its blocks."
            )
        if len(shape) < 2 or name + _SCALES not in tensors:
            raise CheckpointError(
                f"The tensor {name} is FP8, so it must be a matrix with its scales in {name}{_SCALES}."
            )
        scales = joined.pop(name + _SCALES)
        if scales.dtype in ("F8_E8M0", "U8"):
            scales = _Exponents(scales.name, scales.file, scales.shape, "F32", header(scales.file)[scales.name][0])
        scales.check((*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])))
        joined[name] = ScaledTensor(name, tensor.file, shape, "F32", header(tensor.file)[name][0], scales, block)
    return joined
