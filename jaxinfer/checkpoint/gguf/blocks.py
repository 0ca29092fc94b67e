"""The block types of GGUF, each turned into a Quantized that has the very same values.

A row is a run of blocks, and a block holds its scales and then its codes. Codes of 5 and 6 bits are held in 8.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from kernels_pallas.quantized.weight import Kind, Quantized, lowest_code, pack_nibbles


@dataclasses.dataclass(frozen=True)
class _Fields:
    """Of some blocks. Each array is `[blocks, entries]`."""

    kind: Kind
    codes: np.ndarray  # from 0 up if there are minima, and otherwise signed
    scales: tuple[np.ndarray, ...]
    minima: tuple[np.ndarray, ...] = ()


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16)


def _fields_of(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold several runs of numbers: the first in their lowest bits, the second above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return ((data.reshape(len(data), -1, 1, run) >> shifts) & (2**bits - 1)).reshape(len(data), -1).view(np.int8)


def _five_bits(data: np.ndarray) -> np.ndarray:
    return _fields_of(data[:, 4:], 4, 16) | (_fields_of(data[:, :4], 1, 1) << 4)


def _k_quant(kind: Kind, blocks: np.ndarray, codes: np.ndarray) -> _Fields:
    """Eight scales and eight minima of 6 bits in 12 bytes. The last four of each borrow the first four's top bits."""
    scales, minima, shared = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.concatenate([scales & 63, (shared & 15) | (scales >> 6 << 4)], axis=1).view(np.int8)
    minima = np.concatenate([minima & 63, (shared >> 4) | (minima >> 6 << 4)], axis=1).view(np.int8)
    return _Fields(kind, codes, (scales, _half(blocks, 0)), (minima, _half(blocks, 2)))


def _q6_k(blocks: np.ndarray) -> _Fields:
    codes = _fields_of(blocks[:, :128], 4, 64) | (_fields_of(blocks[:, 128:192], 2, 32) << 4)
    return _Fields("int8", codes - 32, (blocks[:, 192:208].view(np.int8), _half(blocks, 208)))


def _mxfp4(blocks: np.ndarray) -> _Fields:
    scales = blocks[:, :1].view(jnp.float8_e8m0fnu).astype(jnp.bfloat16)
    return _Fields("fp4", _fields_of(blocks[:, 1:], 4, 16), (scales,))


# By name: the bytes in a block, and its reader. A K file has Q5_0 or Q5_1 where a row is no multiple of 256.
TYPES: dict[str, tuple[int, Callable[[np.ndarray], _Fields]]] = {
    "Q8_0": (34, lambda b: _Fields("int8", b[:, 2:].view(np.int8), (_half(b, 0),))),
    "Q4_0": (18, lambda b: _Fields("int4", _fields_of(b[:, 2:], 4, 16) - 8, (_half(b, 0),))),
    "Q4_1": (20, lambda b: _Fields("int4", _fields_of(b[:, 4:], 4, 16), (_half(b, 0),), (-_half(b, 2),))),
    "Q5_0": (22, lambda b: _Fields("int8", _five_bits(b[:, 2:]) - 16, (_half(b, 0),))),
    "Q5_1": (24, lambda b: _Fields("int8", _five_bits(b[:, 4:]), (_half(b, 0),), (-_half(b, 2),))),
    "Q4_K": (144, lambda b: _k_quant("int4", b, _fields_of(b[:, 16:], 4, 32))),
    "Q5_K": (176, lambda b: _k_quant("int8", b, _fields_of(b[:, 48:], 4, 32) | (_fields_of(b[:, 16:48], 1, 32) << 4))),
    "Q6_K": (210, _q6_k),
    "MXFP4": (17, _mxfp4),
}


def read_blocks(type_name: str, rows: np.ndarray) -> Quantized:
    """`rows` is `[..., outputs, bytes]`."""
    size, read = TYPES[type_name]
    fields, leading = read(rows.reshape(-1, size)), rows.shape[:-1]
    codes = fields.codes.reshape(*leading, -1) + np.int8(lowest_code(fields.kind) if fields.minima else 0)
    scales, minima = (tuple(x.reshape(*leading, -1).mT for x in arrays) for arrays in (fields.scales, fields.minima))
    return Quantized(codes if fields.kind == "int8" else pack_nibbles(codes), scales, minima=minima, kind=fields.kind)
