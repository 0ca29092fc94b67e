"""Writes quantised matrices as compressed-tensors. The activations are declared as they run here: not quantised."""

import collections
import json
import re
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from kernels_pallas.quantized.weight import (
    BITS,
    INPUTS,
    Factor,
    Quantized,
    Scheme,
    Weight,
    is_quantized,
    pack_nibbles,
    widen,
)

Arrays = dict[str, np.ndarray]
_NVFP4 = Factor("float8_e4m3fn", 16)
_OF_AN_EXPERT = re.compile(r"(?!mtp\.).*\.experts\.\d+\.")


def has_a_form(name: str, shape: tuple[int, ...], scheme: Scheme) -> bool:
    """The format has no minima, no two levels of scales but NVFP4's, no order and no stacks of experts."""
    one_level = len(scheme.scales) == 1 or scheme.scales[0] == _NVFP4
    return name.endswith(".weight") and len(shape) == 2 and one_level and not scheme.minima and not scheme.reordered


class Writer:
    """Takes a checkpoint's tensors one by one, and then knows its quantization_config."""

    def __init__(self) -> None:
        self.widened: list[str] = []  # FP4 whose scales turned out to fit neither NVFP4 nor MXFP4
        self._wide: list[str] = []  # modules
        self._groups: dict[str, list[str]] = collections.defaultdict(list)  # modules, by their group as JSON

    def arrays(self, name: str, weight: Weight) -> Arrays:
        if is_quantized(weight) and (encoded := _ENCODERS[weight.kind](weight)):
            layout, settings, arrays = encoded
            kind = {"type": "int" if "int" in weight.kind else "float", "num_bits": BITS[weight.kind]}
            group = {
                "format": layout,
                "weights": kind | {"symmetric": weight.zeros is None, "dynamic": False} | settings,
            }
            if weight.dtype == np.float32 and weight.kind != "fp4":  # transformers dequantises in the scales' dtype
                arrays["_scale"] = arrays["_scale"].astype(np.float32)
            self._groups[json.dumps(group)].append(name.removesuffix(".weight"))
            return {name + suffix: np.ascontiguousarray(array) for suffix, array in arrays.items()}
        self.widened += [name] * is_quantized(weight)
        self._wide += [name.removesuffix(".weight")] * (weight.ndim == 2)
        return {name: widen(weight)}

    def suits_transformers(self) -> bool:
        """It takes one form for all experts, and reads of each no zeros, no global scale and no FP8 blocks.

        Beside experts in integers, it also fails to join the shards of a table of n-grams.
        """
        groups = [
            json.loads(group) for group, modules in self._groups.items() if any(map(_OF_AN_EXPERT.match, modules))
        ]
        if len(groups) != 1 or any(map(_OF_AN_EXPERT.match, self._wide)):
            return not groups
        weights = groups[0]["weights"]
        strategies = ("channel",) if groups[0]["format"] == "float-quantized" else ("channel", "group")
        loses_a_table = weights["type"] == "int" and any(".shard_" in module for module in self._wide)
        return weights["symmetric"] and weights["strategy"] in strategies and not loses_a_table

    def config(self) -> dict[str, Any] | None:
        groups = [{"targets": _targets(modules), **json.loads(group)} for group, modules in self._groups.items()]
        if len(groups) == 1:  # the usual spelling, which readers that rename or fuse modules know best
            groups[0]["targets"] = ["Linear"]
        layouts = {group["format"] for group in groups}
        config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": _targets(
                [*self._wide, *["lm_head"] * all("lm_head" not in each for each in self._groups.values())]
            ),
        }
        return config if groups else None


Encoded = tuple[str, dict[str, Any], Arrays] | None  # the format, the settings of its weights, and arrays by suffix


def _strategy(weight: Quantized) -> dict[str, Any]:
    group = weight.scheme.group
    return {"strategy": "channel"} if group == weight.shape[INPUTS] else {"strategy": "group", "group_size": group}


def _fp8(weight: Quantized) -> Encoded:
    scales, settings, size = weight.scales[0].T, _strategy(weight), weight.scheme.group
    if "group_size" in settings and np.array_equal(scales[::size].repeat(size, axis=0)[: len(scales)], scales):
        scales, settings = scales[::size], {"strategy": "block", "block_structure": [size, size]}
    return "float-quantized", settings, {"": weight.codes.view(jnp.float8_e4m3fn), "_scale": scales}


def _integers(weight: Quantized) -> Encoded:
    """Packed even in 8 bits, since vLLM takes unpacked ones to mean that the activations are int8 too."""
    bits = BITS[weight.kind]
    arrays = {"_packed": _words(weight.codes.view(np.uint8), bits), "_scale": weight.scales[0].T}
    arrays["_shape"] = np.array(weight.shape, np.int64)
    if weight.zeros is not None:
        zeros = np.pad(weight.zeros, ((0, 0), (0, len(weight) % 2))) if bits == 4 else weight.zeros
        arrays["_zero_point"] = _words(pack_nibbles(zeros) if bits == 4 else zeros.view(np.uint8), bits).T
    return "pack-quantized", _strategy(weight), arrays


def _fp4(weight: Quantized) -> Encoded:
    scales, arrays = weight.scales[0].T, {"_packed": weight.codes}
    if weight.scheme.scales[0] == _NVFP4 and len(np.unique(weight.scales[-1])) == len(weight.scales) - 1 == 1:
        settings = _strategy(weight) | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return (
            "nvfp4-pack-quantized",
            settings,
            arrays | {"_scale": scales, "_global_scale": 1 / weight.scales[1][0, :1]},
        )
    exponents = scales.astype(jnp.float8_e8m0fnu)
    if [factor.group for factor in weight.scheme.scales] == [32] and (exponents.astype(scales.dtype) == scales).all():
        settings = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        return "mxfp4-pack-quantized", settings, arrays | {"_scale": exponents.view(np.uint8)}
    return None


_ENCODERS = {"fp8": _fp8, "int8": _integers, "int4": _integers, "fp4": _fp4}


def _words(signed: np.ndarray, bits: int) -> np.ndarray:
    """The format counts its codes from 0."""
    return np.pad(signed ^ (0x88 if bits == 4 else 0x80), ((0, 0), (0, -signed.shape[1] % 4))).view(np.int32)


def _targets(modules: Iterable[str]) -> list[str]:
    """One pattern stands for a layer's experts."""
    parts = (re.split(r"(?<=\.experts\.)\d+", module) for module in modules)
    names = (each[0] if len(each) == 1 else "re:" + r"\d+".join(map(re.escape, each)) + "$" for each in parts)
    return list(dict.fromkeys(names))
