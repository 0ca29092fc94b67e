"""Reads compressed-tensors, the format of llm-compressor and vLLM: FP8, int8, W4A16, NVFP4 and MXFP4."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.formats import parts
from jaxinfer.checkpoint.tensors import FLOAT_TYPES, Box, StoredTensor, Tensors
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.models.families.reader import ConfigReader
from kernels_pallas.quantized.weight import BITS, Factor, Kind, Scheme

KINDS: dict[tuple[str, int], Kind] = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4", ("float", 4): "fp4"}
FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


@dataclasses.dataclass(frozen=True)
class Group:
    """An entry of `config_groups`."""

    targets: list[str]
    kind: Kind
    block: parts.Block
    symmetric: bool
    has_global_scale: bool


class CompressedTensors(parts.Format):
    def __init__(self, config: ConfigReader) -> None:
        if config.section("transform_config"):
            raise parts.unsupported("compressed-tensors and a transform_config, such as a rotation")
        if (sparsity := config.section("sparsity_config").get("format", "dense")) != "dense":
            raise parts.unsupported(f"compressed-tensors and the sparse format {quoted(sparsity)}")
        groups = ConfigReader(config.section("config_groups"))
        entries = (ConfigReader({"format": config.take("format")} | groups.section(name)) for name in groups.unread())
        self.groups = [_read_group(entry) for entry in entries if entry.take("weights")]
        self.ignored = config.items("ignore", str)

    def scheme_of(self, names: Sequence[str], inputs: int) -> Scheme | None:
        group = next((each for each in self._groups_for(names) if _lists(each.targets, [*names, "Linear"])), None)
        if group is None or _lists(self.ignored, names):
            return None
        if group.has_global_scale:
            return Scheme(group.kind, (Factor("float8_e4m3fn", group.block[1]), Factor("float32", 0))).within(inputs)
        return parts.nominal(group.kind, group.block[1], inputs, "bfloat16", zeros=not group.symmetric)

    def join(self, tensors: Tensors) -> Tensors:
        def holds_codes(name: str) -> bool:
            return name.endswith("_packed") or (name.endswith(".weight") and tensors[name].dtype in ("I8", "F8_E4M3"))

        tensors |= _narrowed({name: each for name, each in tensors.items() if name.endswith(".weight_scale")})
        for name in list(filter(holds_codes, tensors)):
            tensor = self._join(tensors.pop(name), tensors)
            tensors[tensor.name] = tensor
        return tensors

    def _groups_for(self, names: Sequence[str]) -> list[Group]:
        """A group that names a module goes before one that takes every Linear."""
        return sorted(self.groups, key=lambda group: not _lists(group.targets, names))

    def _join(self, codes: StoredTensor, tensors: Tensors) -> StoredTensor:
        name = codes.name.removesuffix("_packed")
        parts.check_matrix(codes, ("I32", "U8") if name != codes.name else ("I8", "F8_E4M3"))
        scales, shape = parts.take(tensors, f"{name}_scale", name), _unpacked_shape(name, codes, tensors)
        kinds = {"F8_E4M3": ["fp8"], "I8": ["int8", "int4"], "U8": ["fp4"], "I32": ["int4", "int8"]}[codes.dtype]
        groups = [group for group in self._groups_for([name.removesuffix(".weight")]) if group.kind in kinds]
        if codes.dtype == "I32":
            groups = [group for group in groups if codes.shape == (*shape[:-1], -(-shape[-1] * BITS[group.kind] // 32))]
        if not groups:
            raise CheckpointError(
                f"The tensor {excerpt(codes.name)} is {codes.dtype} {list(codes.shape)}, which none of the config's "
                "config_groups describes."
            )
        group = max(groups, key=lambda group: parts.Grid(scales, shape, group.block).fits)
        grids = [parts.Grid(scales, shape, group.block).checked((*FLOAT_TYPES, *parts.EXPONENTS, "F8_E4M3"))]
        if group.has_global_scale:
            divisor = parts.Grid(parts.take(tensors, f"{name}_global_scale", name), shape, (0, 0)).checked(FLOAT_TYPES)
            inverse = StoredTensor(name, divisor.shape, "F32", lambda box: _inverse(divisor)[box])
            grids.append(parts.Grid(inverse, shape, (0, 0)))
        zeros = (
            None
            if group.symmetric
            else _zeros(parts.take(tensors, f"{name}_zero_point", name, "zeros"), grids[0], group)
        )
        tensors.pop(f"{name}_zero_point", None)
        groups_of, order = tensors.pop(f"{name}_g_idx", None), None
        if groups_of is not None and groups_of.read().max() > 0:  # unused, it is all -1
            order = parts.sorted_by_group(groups_of, shape[-1], group.block[1])

        def read(box: Box) -> np.ndarray:
            if codes.dtype == "I32":
                return parts.signed_codes(codes.rows(box), BITS[group.kind])[..., : shape[-1] * BITS[group.kind] // 8]
            return codes.rows(box).view(np.int8 if codes.dtype == "I8" else np.uint8)

        return parts.quantized_tensor(name, "int8" if codes.dtype == "I8" else group.kind, read, grids, zeros, order)


def _read_group(entry: ConfigReader) -> Group:
    if (layout := entry.take("format")) not in FORMATS:
        raise parts.unsupported(f"compressed-tensors in the format {quoted(layout)}")
    weights = ConfigReader(entry.section("weights"))
    kind, bits = str(weights.take("type", "int")), weights.count("num_bits", 8)
    if (kind, bits) not in KINDS:
        raise parts.unsupported(f"compressed-tensors and weights of type {excerpt(kind)} in {bits} bits")
    strategy: Any = weights.take("strategy", "group" if weights.take("group_size") else "tensor")
    if strategy in ("group", "tensor_group"):
        block = 1, parts.read_group(weights)
    elif strategy == "block":
        block = parts.read_block(weights, "block_structure")
    elif strategy in ("tensor", "channel"):
        block = int(strategy == "channel"), 0
    else:
        raise parts.unsupported(f"compressed-tensors and the strategy {quoted(strategy)}")
    symmetric = weights.flag("symmetric", True) or kind == "float"
    return Group(entry.items("targets", str), KINDS[kind, bits], block, symmetric, strategy == "tensor_group")


def _narrowed(scales: Tensors) -> Tensors:
    """A float32 model is saved with float32 scales. If bfloat16 holds every one exactly, they go back to it."""

    def narrow(tensor: StoredTensor) -> StoredTensor:
        return dataclasses.replace(tensor, dtype="BF16", rows=lambda box: tensor.rows(box).astype(jnp.bfloat16))

    fit = all(each.dtype == "F32" and not (each.read().view(np.uint32) & 0xFFFF).any() for each in scales.values())
    return {name: narrow(each) for name, each in scales.items()} if fit else {}


def _lists(entries: Sequence[str], names: Sequence[str]) -> bool:
    return any(parts.matches(entry[3:], names) if entry.startswith("re:") else entry in names for entry in entries)


def _unpacked_shape(name: str, codes: StoredTensor, tensors: Tensors) -> tuple[int, ...]:
    if codes.dtype != "I32":
        tensors.pop(f"{name}_shape", None)
        return *codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == "U8" else 1)
    shape = parts.take(tensors, f"{name}_shape", name, "shape")
    shape.check((len(codes.shape),), ("I32", "I64"))
    return tuple(shape.read().tolist())


def _inverse(divisor: parts.Grid) -> np.ndarray:
    return 1 / divisor.tensor.read().reshape(divisor.shape).astype(np.float32)


def _zeros(stored: StoredTensor, scales: parts.Grid, group: Group) -> parts.Grid:
    """Beside packed codes, they are packed along the outputs."""
    if stored.dtype != "I32":
        return dataclasses.replace(scales, tensor=stored).checked(("I8",))
    (*experts, outputs, groups), bits = scales.shape, BITS[group.kind]
    stored.check((*experts, -(-outputs * bits // 32), groups), ("I32",))
    zeros = parts.signed_zeros(
        stored.name, scales.shape, lambda: parts.unpack(stored.read().mT, bits)[..., :outputs].mT, bits
    )
    return dataclasses.replace(scales, tensor=zeros)
