"""MXFP4 as gpt-oss stores its experts: FP4 in groups of 32, each scaled by a power of two."""

from collections.abc import Sequence

from jaxinfer.checkpoint.formats import parts
from jaxinfer.checkpoint.tensors import StoredTensor, Tensors
from jaxinfer.models.families.reader import ConfigReader
from kernels_pallas.quantized.weight import Scheme

GROUP = 32


class MXFP4(parts.Format):
    def __init__(self, config: ConfigReader) -> None:
        self.skipped = config.items("modules_to_not_convert", str)

    def scheme_of(self, names: Sequence[str], inputs: int) -> Scheme | None:
        is_quantized = parts.is_listed(names, ["experts"]) and not parts.is_listed(names, self.skipped)
        return parts.nominal("fp4", GROUP, inputs, "bfloat16") if is_quantized else None

    def join(self, tensors: Tensors) -> Tensors:
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            tensors[name] = _join(name, tensors.pop(f"{name}_blocks"), parts.take(tensors, f"{name}_scales", name))
        return tensors


def _join(name: str, blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """`blocks` is `[experts, outputs, groups, bytes]`."""
    parts.check_matrix(blocks, ("U8",), ranks=(3, 4))
    blocks.check((*blocks.shape[:-1], GROUP // 2), ("U8",))
    grid = parts.Grid(scales, (*blocks.shape[:-2], blocks.shape[-2] * GROUP), (1, GROUP)).checked(parts.EXPONENTS)
    return parts.quantized_tensor(
        name, "fp4", lambda box: (rows := blocks.rows(box)).reshape(*rows.shape[:-2], -1), [grid]
    )
