"""`load`: from a checkpoint to a Model on the device."""

import dataclasses
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.generation_config import sampling_entries
from jaxinfer.checkpoint.source import Source
from jaxinfer.checkpoint.tensors import StoredTensor, list_tensors
from jaxinfer.checkpoint.tokenizer import stop_tokens_of_tokenizer
from jaxinfer.devices import check_fits, default_device, resolve_dtype, warn_if_gpu_is_unused
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, model_specs
from jaxinfer.models.families import read_config
from jaxinfer.models.families.options import Options
from jaxinfer.models.weights import WeightSpec, count_bytes, count_parameters

# Tensors that plain text generation has no use for: the image encoder, the draft head and a buffer of old exports.
_UNUSED = re.compile(r"(model\.)?(language_model\.)?visual\..*|(model\.)?mtp\..*|.*\.rotary_emb\.inv_freq")
_HEAD = "lm_head.weight"


def load(path: str | os.PathLike[str], *, dtype: Any = "auto") -> Model:
    """Loads a Hugging Face checkpoint, given its Hub id or its folder.

    `dtype="auto"` is float32 on CPUs and on GPUs without bfloat16, memory permitting, and bfloat16 elsewhere.
    """
    return load_source(Source(path), dtype)


def load_source(source: Source, dtype: Any) -> Model:
    config = _read_configs(source)
    dtype = dtype_that_fits(config, dtype)
    tensors = list_tensors(source)
    prefix = "model.language_model" if "model.language_model.embed_tokens.weight" in tensors else "model"
    if config.tied_head and _HEAD in tensors:
        config = _settle_stored_head(config, tensors, prefix)
    specs = model_specs(config, prefix)
    _check_tensors(specs, tensors, source.name)
    return jax.tree.map(lambda spec: _read_weight(spec, tensors, dtype), specs)


def dtype_that_fits(config: ModelConfig, dtype: Any) -> jnp.dtype:
    """Resolves `dtype`, and refuses a model too large for the device."""
    warn_if_gpu_is_unused()
    specs, device = model_specs(config), default_device()
    dtype = resolve_dtype(dtype, device, count_parameters(specs))
    advice = "Use dtype='bfloat16' or a smaller model." if dtype == jnp.float32 else "Use a smaller model."
    check_fits(f"The model in {dtype.name}", count_bytes(specs, dtype), device, advice)
    return dtype


def _read_configs(source: Source) -> ModelConfig:
    config = read_config(source.json("config.json", required=True) or {})
    generation = source.json("generation_config.json")
    stops = {*config.stop_token_ids, *Options(generation or {}).items("eos_token_id", int)}
    return dataclasses.replace(
        config,
        stop_token_ids=tuple(sorted(stops | stop_tokens_of_tokenizer(source))),
        generation_config=None if generation is None else sampling_entries(generation),
    )


def _settle_stored_head(config: ModelConfig, tensors: dict[str, StoredTensor], prefix: str) -> ModelConfig:
    """A tied checkpoint may store its head too. A mere copy is dropped; one that was trained apart is used."""
    embedding = tensors.get(f"{prefix}.embed_tokens.weight")
    tensors[_HEAD].check((config.vocab_size, config.hidden_size))
    if embedding:
        embedding.check(tensors[_HEAD].shape)
        if np.array_equal(embedding.read(), tensors[_HEAD].read()):
            del tensors[_HEAD]
            return config
    return dataclasses.replace(config, tied_head=False)


def _check_tensors(specs: Model, tensors: dict[str, StoredTensor], checkpoint: str) -> None:
    expected = {name: shape for spec in jax.tree.leaves(specs) for name, shape in spec.tensors}
    if missing := [name for name in expected if name not in tensors]:
        raise ValueError(f"{checkpoint} lacks the tensor {_first_of(missing)}, which its config calls for.")
    for name, shape in expected.items():
        tensors[name].check(shape)
    if extra := [name for name in tensors if name not in expected and not _UNUSED.fullmatch(name)]:
        raise ValueError(f"{checkpoint} has the tensor {_first_of(extra)}, for which its config has no place.")


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _read_weight(spec: WeightSpec, tensors: dict[str, StoredTensor], model_dtype: jnp.dtype) -> jax.Array:
    weight, row = _aligned_empty(spec.shape, spec.dtype(model_dtype)), 0
    for name, shape in spec.tensors:
        weight[row : row + shape[0]] = tensors[name].read()
        row += shape[0]
    return jax.device_put(weight).block_until_ready()  # or host copies would queue up behind the transfers


def _aligned_empty(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """XLA's CPU device adopts a buffer that is aligned to 64 bytes, and copies any other."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
