"""FP8 as Qwen and DeepSeek publish it, with a scale for each block, or with one for each tensor."""

from collections.abc import Sequence

import numpy as np

from jaxinfer.checkpoint.formats import parts
from jaxinfer.checkpoint.tensors import StoredTensor, Tensors
from jaxinfer.models.families.reader import ConfigReader
from kernels_pallas.quantized.weight import Scheme


class FP8(parts.Format):
    def __init__(self, config: ConfigReader) -> None:
        self.block = parts.read_block(config, "weight_block_size") if config.take("weight_block_size") else (0, 0)
        config.require("fmt", "e4m3")
        self.skipped = [
            str(name) for key in ("modules_to_not_convert", "ignored_layers") for name in _list(config, key)
        ]

    def scheme_of(self, names: Sequence[str], inputs: int) -> Scheme | None:
        return None if parts.is_listed(names, self.skipped) else parts.nominal("fp8", self.block[1], inputs, "float32")

    def join(self, tensors: Tensors) -> Tensors:
        for codes in [tensor for tensor in tensors.values() if tensor.dtype == "F8_E4M3"]:
            parts.check_matrix(codes, ("F8_E4M3",))
            suffix = "_scale" if f"{codes.name}_scale" in tensors else "_scale_inv"  # despite the name, both multiply
            scales = parts.take(tensors, codes.name + suffix, codes.name)
            tensors[codes.name] = _join(codes, parts.Grid(scales, codes.shape, self.block).checked())
        return tensors


def _join(codes: StoredTensor, scales: parts.Grid) -> StoredTensor:
    return parts.quantized_tensor(codes.name, "fp8", lambda box: codes.rows(box).view(np.uint8), [scales])


def _list(config: ConfigReader, key: str) -> list[object]:
    """These lists only serve an estimate, so a malformed one refuses nothing."""
    return value if isinstance(value := config.take(key), list) else []
