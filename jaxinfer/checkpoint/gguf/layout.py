"""Undoes what llama.cpp's converter does to a checkpoint's tensors. Within a layer they keep GGUF's names."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxinfer.checkpoint.gguf.file import GGUFModel
from jaxinfer.checkpoint.tensors import Box, StoredTensor, Tensors
from jaxinfer.core.errors import CheckpointError
from kernels_pallas.quantized.weight import INPUTS, OUTPUTS, Weight, along, regroup

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_OF_MTP = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}
_IN_A_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")


def model_tensors(model: GGUFModel, config: Mapping[str, Any]) -> Tensors:
    """`config` has been checked."""
    tensors: Tensors = {}
    for name, tensor in model.tensors.items():
        new, short = _OUTSIDE_LAYERS.get(name, name), name
        if match := _IN_A_LAYER.fullmatch(name):
            layer, short = int(match[1]), match[2]
            past = layer - config["num_hidden_layers"]
            new = f"model.layers.{layer}.{short}" if past < 0 else _OF_MTP.get(short, f"mtp.layers.{past}.{short}")
        tensors[new] = _undo(tensor, short, model.architecture, config)
    tensors.pop("rope_freqs.weight", None)  # the config has it
    return tensors


def _undo(tensor: StoredTensor, name: str, architecture: str, config: Mapping[str, Any]) -> StoredTensor:
    module = name.partition(".")[0]
    if module in ("attn_q", "attn_k") and architecture in ("llama", "granitemoe", "granitehybrid"):
        # llama.cpp turns neighbouring dimensions with each other, and transformers the two halves of a head.
        dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return _reordered(tensor, _swapped(tensor.shape[0] // dim, dim // 2, 2, keeps=0))
    if architecture in ("qwen35", "qwen35moe"):
        tensor = _by_key_head(tensor, module, config)
    if name == "ssm_a":
        return _computed(tensor, lambda values: np.log(-values.ravel()))
    if name.endswith("norm.weight") and module != "ssm_norm" and "linear_key_head_dim" in config:
        return _computed(tensor, lambda values: values - 1)
    if name == "ssm_conv1d.weight":
        return _computed(tensor, lambda values: values[:, None])
    if name == "ffn_gate_inp_shexp.weight":
        return _computed(tensor, lambda values: values.reshape(1, -1))
    return _computed(tensor, np.ravel) if module in ("ssm_d", "ssm_norm") else tensor


def _by_key_head(tensor: StoredTensor, module: str, config: Mapping[str, Any]) -> StoredTensor:
    """The file has the first value head of every key head, then the second of each, and so on."""
    key_heads, dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = _swapped(config["linear_num_value_heads"] // key_heads, key_heads, 1, keeps=2)
    keys = np.arange(2 * key_heads * config["linear_key_head_dim"])
    values = (heads[:, None] * dim + np.arange(dim)).ravel()
    sections = {
        **dict.fromkeys(["attn_qkv", "ssm_conv1d"], (keys, values)),
        **dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"], (heads,)),
        "attn_gate": (values,),
        "attn_qkv_gate": (keys, values, values),
        "ssm_beta_alpha": (heads, heads),
    }
    if len(heads) == key_heads:
        return tensor
    if module == "ssm_out":
        return _with_heads_as_inputs(tensor, heads, dim)
    if module not in sections:
        return tensor
    starts = np.cumsum([0, *map(len, sections[module])])
    return _reordered(
        tensor, np.concatenate([start + run for start, run in zip(starts, sections[module], strict=False)])
    )


def _swapped(*sizes: int, keeps: int) -> np.ndarray:
    """The indices of an array of three axes, with two of them swapped."""
    return np.arange(math.prod(sizes)).reshape(sizes).swapaxes(*(axis for axis in range(3) if axis != keeps)).ravel()


def _reordered(tensor: StoredTensor, order: np.ndarray) -> StoredTensor:
    """Row i is the stored row `order[i]`."""
    _check_size(tensor, 0, len(order))

    def rows(box: Box) -> Weight:
        if not box:
            return tensor.rows(box)[order]
        first, last = int(order[box[0]].min()), int(order[box[0]].max())
        stored = tensor.rows((slice(first, last + 1),))
        return along(OUTPUTS, functools.partial(np.take, indices=order[box[0]] - first), stored)

    return dataclasses.replace(tensor, rows=rows)


def _with_heads_as_inputs(tensor: StoredTensor, heads: np.ndarray, dim: int) -> StoredTensor:
    """A block may span two heads. Each then gets a copy of its scale, so that it can move."""
    _check_size(tensor, -1, len(heads) * dim)
    scheme = tensor.scheme and tensor.scheme.within(dim)

    def move(array: np.ndarray, axis: int) -> np.ndarray:
        return np.concatenate([np.split(array, len(heads), axis)[head] for head in heads], axis)

    def rows(box: Box) -> Weight:
        return along(INPUTS, move, regroup(tensor.rows(box), scheme) if scheme else tensor.rows(box))

    return dataclasses.replace(tensor, rows=rows, scheme=scheme)


def _computed(tensor: StoredTensor, function: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    """`function` of the tensor's values. It reads them all now, so it is only for small tensors."""
    values = function(tensor.read().astype(np.float32))
    return StoredTensor(tensor.name, values.shape, "F32", values.__getitem__)


def _check_size(tensor: StoredTensor, axis: int, size: int) -> None:
    if tensor.shape[axis] != size or len(tensor.shape) > 2:
        raise CheckpointError(f"The tensor {tensor.name} has shape {list(tensor.shape)}, which does not fit the heads.")
