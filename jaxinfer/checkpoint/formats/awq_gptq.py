"""AWQ and GPTQ. Both store a matrix transposed, with integer codes and zeros packed into words of 32 bits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfer.checkpoint.formats import parts
from jaxinfer.checkpoint.tensors import Box, StoredTensor, Tensors
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import quoted
from jaxinfer.models.families.reader import ConfigReader
from kernels_pallas.quantized.weight import Kind, Scheme, pack_nibbles

AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # where each of eight outputs is in a word
KINDS: dict[Any, Kind] = {4: "int4", 8: "int8"}


class AWQ(parts.Format):
    def __init__(self, config: ConfigReader) -> None:
        if (bits := config.take("bits", 4)) != 4:
            raise parts.unsupported(f"AWQ of {quoted(bits)} bits")
        if str(version := config.take("version", config.take("format", "gemm"))).lower() != "gemm":
            raise parts.unsupported(f"AWQ in the layout {quoted(version)}")
        config.require("zero_point", True)
        self.group, self.skipped = parts.read_group(config), config.items("modules_to_not_convert", str)

    def scheme_of(self, names: Sequence[str], inputs: int) -> Scheme | None:
        return None if parts.is_listed(names, self.skipped) else parts.nominal("int4", self.group, inputs, zeros=True)

    def join(self, tensors: Tensors) -> Tensors:
        for module in _modules(tensors):
            tensors[f"{module}.weight"] = self._join(module, tensors)
        return tensors

    def _join(self, module: str, tensors: Tensors) -> StoredTensor:
        words, scales, zeros = _take_parts(module, tensors)
        shape = words.shape[1] * 8, words.shape[0]

        def by_output(words: np.ndarray) -> np.ndarray:
            return parts.unpack(words, 4).reshape(len(words), -1, 8)[..., AWQ_NIBBLES].reshape(len(words), -1).T

        def codes(box: Box) -> np.ndarray:
            (rows,) = box
            around = by_output(words.read()[:, rows.start // 8 : -(-rows.stop // 8)])
            return pack_nibbles(around[rows.start % 8 :][: rows.stop - rows.start] ^ 8)

        grid = _scale_grid(scales, zeros, shape, self.group, bits=4)
        signed = parts.signed_zeros(zeros.name, grid.shape, lambda: by_output(zeros.read()), bits=4)
        return parts.quantized_tensor(f"{module}.weight", "int4", codes, [grid], parts.Grid(signed, shape, grid.block))


class GPTQ(parts.Format):
    def __init__(self, config: ConfigReader) -> None:
        self.bits, self.group = _gptq_sizes(config)
        layout = config.take("checkpoint_format", config.take("format", "gptq"))
        if layout not in ("gptq", "gptq_v2") or config.take("is_marlin_format"):
            raise parts.unsupported(f"GPTQ in the layout {quoted('marlin' if layout == 'gptq' else layout)}")
        config.require("pack_dtype", "int32")
        self.zeros_lack_one, self.has_zeros = layout == "gptq", not config.flag("sym", True)
        # By pattern, the sizes of some modules, or None where they are left wide. The first match counts.
        self.exceptions: dict[str, tuple[int, int] | None] = {}
        dynamic = ConfigReader(config.section("dynamic"))
        for pattern in dynamic.unread():
            usual = {"bits": self.bits, "group_size": self.group or -1}
            sizes = None if pattern.startswith("-:") else _gptq_sizes(ConfigReader(usual | dynamic.section(pattern)))
            self.exceptions[pattern.removeprefix("-:").removeprefix("+:")] = sizes
        self.skipped = config.items("modules_to_not_convert", str)
        self.only = [str(name) for names in config.items("modules_in_block_to_quantize", list) for name in names]

    def scheme_of(self, names: Sequence[str], inputs: int) -> Scheme | None:
        is_wide = parts.is_listed(names, self.skipped) or (self.only and not parts.is_listed(names, self.only))
        sizes = None if is_wide else self._sizes(names)
        return sizes and parts.nominal(KINDS[sizes[0]], sizes[1], inputs, zeros=self.has_zeros)

    def join(self, tensors: Tensors) -> Tensors:
        """Zeros and orders that say nothing are left out, if that holds for all matrices, so that they can be fused."""
        modules = {module: self._open(module, tensors) for module in _modules(tensors)}
        has_zeros = any(zeros.tensor.read().any() for *_, zeros, _ in modules.values())
        reordered = any((order[1:] < order[:-1]).any() for *_, order in modules.values())
        for module, (kind, codes, scales, zeros, order) in modules.items():
            others = zeros if has_zeros else None, order if reordered else None
            tensors[f"{module}.weight"] = parts.quantized_tensor(f"{module}.weight", kind, codes, [scales], *others)
        return tensors

    def _sizes(self, names: Sequence[str]) -> tuple[int, int] | None:
        matching = (sizes for pattern, sizes in self.exceptions.items() if parts.matches(pattern, names))
        return next(matching, (self.bits, self.group))

    def _open(self, module: str, tensors: Tensors) -> tuple[Kind, Any, parts.Grid, parts.Grid, np.ndarray]:
        (words, scales, zeros), (bits, group) = (
            _take_parts(module, tensors),
            self._sizes([module]) or (self.bits, self.group),
        )
        shape = words.shape[1], words.shape[0] * 32 // bits
        grid, groups = _scale_grid(scales, zeros, shape, group, bits), tensors.pop(f"{module}.g_idx", None)
        order = (
            np.arange(shape[1], dtype=np.int32) if groups is None else parts.sorted_by_group(groups, shape[1], group)
        )

        def read_zeros() -> np.ndarray:
            """The writer takes 1 from each with one subtraction for the whole word, so a zero of 0 borrows."""
            ones = np.uint32(self.zeros_lack_one * (2**32 - 1) // (2**bits - 1))
            return parts.unpack(zeros.read().view(np.uint32) + ones, bits).T

        signed = parts.Grid(parts.signed_zeros(zeros.name, grid.shape, read_zeros, bits), shape, grid.block)
        return KINDS[bits], functools.partial(_gptq_codes, words, bits), grid, signed, order


def _gptq_codes(words: StoredTensor, bits: int, box: Box) -> np.ndarray:
    return parts.signed_codes(words.read()[:, box[0]].T, bits)


def _gptq_sizes(config: ConfigReader) -> tuple[int, int]:
    if (bits := config.count("bits")) not in KINDS:
        raise parts.unsupported(f"GPTQ of {bits} bits")
    return bits, parts.read_group(config)


def _modules(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _take_parts(module: str, tensors: Tensors) -> tuple[StoredTensor, StoredTensor, StoredTensor]:
    parts.check_matrix(words := tensors.pop(f"{module}.qweight"), ("I32",), ranks=(2,))
    scales = parts.take(tensors, f"{module}.scales", words.name)
    return words, scales, parts.take(tensors, f"{module}.qzeros", words.name, "zeros")


def _scale_grid(scales: StoredTensor, zeros: StoredTensor, shape: tuple[int, int], group: int, bits: int) -> parts.Grid:
    outputs, groups = shape[0], -(-shape[1] // (group or shape[1]))
    if outputs * bits % 32:
        raise CheckpointError(f"The tensor {zeros.name} cannot hold the zeros of {outputs} outputs in whole words.")
    scales.check((groups, outputs))
    zeros.check((groups, outputs * bits // 32), ("I32",))
    transposed = StoredTensor(scales.name, (outputs, groups), scales.dtype, lambda box: scales.read().T[box])
    return parts.Grid(transposed, shape, (1, group))
