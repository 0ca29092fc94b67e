"""What the quantised formats of safetensors share: a matrix is spread over several tensors, which a Format joins."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.formats.safetensors import DTYPES
from jaxinfer.checkpoint.tensors import FLOAT_TYPES, USE_THE_ORIGINAL, Box, StoredTensor, Tensors
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.validation import is_integer
from jaxinfer.models.families.reader import ConfigReader
from kernels_pallas.quantized.weight import Factor, Kind, Quantized, Scheme, pack_nibbles

Block = tuple[int, int]  # the outputs and the inputs that share a scale; 0 means all of them
EXPONENTS = ("U8", "F8_E8M0")  # scales that are powers of two, each stored as its biased exponent
# Calibration of activations and of the cache. jaxinfer has no use for it, since it never scales either statically.
CALIBRATION = re.compile(r".*[._](input(_global)?_scale|(input|output)_zero_point|(output|activation|[qkv]|kv)_scale)")


class Format:
    """The format of a checkpoint with no quantization_config, and the base class of the quantised ones."""

    def scheme_of(self, names: Sequence[str], inputs: int) -> Scheme | None:
        """What the config alone says of a module, which may have any of these names. In the end its tensors decide."""
        return None

    def join(self, tensors: Tensors) -> Tensors:
        """With one tensor for each quantised matrix, under the name that the wide one has."""
        for name, tensor in tensors.items():
            if tensor.dtype == "F8_E4M3" or name.endswith((".qweight", ".weight_packed")):
                raise CheckpointError(
                    f"The tensor {excerpt(name)} is quantised, and the config has no quantization_config to say how."
                )
        return tensors


@dataclasses.dataclass(frozen=True)
class Grid:
    """A tensor with an entry for each block of a matrix. Blocks at the edges may be partial."""

    tensor: StoredTensor
    matrix: tuple[int, ...]  # its shape
    block: Block

    @property
    def sizes(self) -> Block:
        return self.block[0] or self.matrix[-2], self.block[1] or self.matrix[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.matrix[:-2], *(-(-size // block) for size, block in zip(self.matrix[-2:], self.sizes, strict=True))

    @property
    def fits(self) -> bool:
        """Writers differ in the axes of size 1 that they keep."""
        return [size for size in self.shape if size > 1] == [size for size in self.tensor.shape if size > 1]

    @property
    def factor(self) -> Factor:
        dtype = {"F64": "F32", **dict.fromkeys(EXPONENTS, "BF16")}.get(self.tensor.dtype, self.tensor.dtype)
        return Factor(DTYPES[dtype], math.gcd(self.sizes[1], self.matrix[-1]))

    def checked(self, dtypes: tuple[str, ...] = (*FLOAT_TYPES, *EXPONENTS)) -> "Grid":
        self.tensor.check(self.tensor.shape if self.fits else self.shape, dtypes)
        return self

    def read(self, box: Box) -> np.ndarray:
        """`[groups, outputs]`, for those rows of the matrix."""
        rows = np.arange(box[-1].start, box[-1].stop) // self.sizes[0]
        columns = np.arange(0, self.matrix[-1], self.factor.group) // self.sizes[1]
        values = self.tensor.read().reshape(self.shape)[box[:-1]][..., rows, :][..., columns]
        values = values.view(jnp.float8_e8m0fnu) if self.tensor.dtype in EXPONENTS else values
        return values.astype(jnp.dtype(self.factor.dtype)).mT


def quantized_tensor(
    name: str,
    kind: Kind,
    codes: Callable[[Box], np.ndarray],
    scales: Sequence[Grid],
    zeros: Grid | None = None,
    order: np.ndarray | None = None,
) -> StoredTensor:
    """`codes` gives those of some rows, as `Quantized` holds them but for the `order`."""

    def rows(box: Box) -> Quantized:
        read = codes(box)
        if kind == "fp8" and (read | 0x80).max() == 0xFF:  # the fast way to widen FP8 would make a number of it
            raise CheckpointError(f"The tensor {excerpt(name)} holds NaN. Download it again.")
        if order is not None:
            read = read[..., order] if kind in ("fp8", "int8") else pack_nibbles(unpack(read, 4)[..., order])
        return Quantized(
            read, tuple(each.read(box) for each in scales), zeros and zeros.read(box), (), order, kind=kind
        )

    scheme = Scheme(kind, tuple(each.factor for each in scales), zeros is not None, reordered=order is not None)
    if kind in ("int4", "fp4") and scheme.group % 2:
        raise CheckpointError(f"The tensor {excerpt(name)} has groups of {scheme.group} inputs, which must be even.")
    return StoredTensor(name, scales[0].matrix, "F32", rows, scheme)


def take(tensors: Tensors, name: str, owner: str, what: str = "scales") -> StoredTensor:
    if name not in tensors:
        raise CheckpointError(
            f"The tensor {excerpt(owner)} is quantised, so it must have its {what} in {excerpt(name)}."
        )
    return tensors.pop(name)


def check_matrix(tensor: StoredTensor, dtypes: tuple[str, ...], ranks: tuple[int, ...] = (2, 3)) -> None:
    tensor.check(tensor.shape, dtypes)
    if len(tensor.shape) not in ranks or 0 in tensor.shape:
        raise CheckpointError(f"The tensor {tensor.name} is quantised, and {list(tensor.shape)} is no matrix's shape.")


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned codes in each word along the last axis, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)


def signed_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """The formats count their codes from 0, and `Quantized` from the middle."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data ^ 0x88 if bits == 4 else (data ^ 0x80).view(np.int8)


def signed_zeros(name: str, shape: tuple[int, ...], read: Callable[[], np.ndarray], bits: int) -> StoredTensor:
    """The zero points counted from the middle, as `Quantized` holds them. `read` gives all of them, from 0."""
    return StoredTensor(name, shape, "I8", lambda box: (read() - np.uint8(2 ** (bits - 1))).view(np.int8)[box])


def sorted_by_group(groups: StoredTensor, inputs: int, group: int) -> np.ndarray:
    """The inputs, in an order in which each group is a run."""
    groups.check((inputs,), ("I32", "I64"))
    order = np.argsort(of_input := groups.read(), kind="stable").astype(np.int32)
    if (of_input[order] != np.arange(inputs) // (group or inputs)).any():
        raise CheckpointError(f"The tensor {groups.name} does not put the inputs into groups of {group or inputs}.")
    return order


def read_block(reader: ConfigReader, key: str) -> Block:
    block = reader.items(key, int)
    if len(block) != 2 or min(block) < 1:
        raise CheckpointError(f"The config's {key} is {quoted(block)}; it must be two positive integers.")
    return block[0], block[1]


def read_group(reader: ConfigReader, key: str = "group_size") -> int:
    return 0 if is_integer(size := reader.take(key)) and size == -1 else reader.count(key)


def nominal(kind: Kind, group: int, inputs: int, dtype: str = "float16", zeros: bool = False) -> Scheme:
    return Scheme(kind, (Factor(dtype, math.gcd(group, inputs)),), zeros)


def is_listed(names: Sequence[str], entries: Sequence[str]) -> bool:
    """As transformers reads `modules_to_not_convert`: an entry is any run of the parts of a name."""
    return any(f".{entry.strip('.')}." in f".{name}." for name in names for entry in entries)


def matches(pattern: str, names: Sequence[str]) -> bool:
    try:
        return any(re.match(pattern, name) for name in names)
    except re.error as error:
        raise CheckpointError(f"The config's pattern {quoted(pattern)} is no regular expression: {error}.") from None


def unsupported(what: str) -> CheckpointError:
    return CheckpointError(
        f"By its quantization_config this checkpoint is quantised with {what}, which is not supported. "
        f"{USE_THE_ORIGINAL}"
    )
