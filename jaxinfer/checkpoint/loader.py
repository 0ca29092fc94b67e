"""`load`: from a checkpoint to a Model on the device."""

import dataclasses
import logging
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.checkpoint.filenames import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from jaxinfer.checkpoint.fingerprint import stored_fingerprint
from jaxinfer.checkpoint.formats.safetensors import list_tensors
from jaxinfer.checkpoint.generation_config import sampling_entries
from jaxinfer.checkpoint.gguf.source import GGUFSource, open_source
from jaxinfer.checkpoint.hub import NotDownloaded
from jaxinfer.checkpoint.quantization import as_declared, as_stored, default_for_a_model, join_tensors
from jaxinfer.checkpoint.shards import read_weight
from jaxinfer.checkpoint.source import Source, lasting_name
from jaxinfer.checkpoint.tensors import StoredTensor, Tensors
from jaxinfer.checkpoint.tokenizer import has_vocabulary, stop_tokens_of_tokenizer, tokenizer_files
from jaxinfer.core.devices import check_fits, format_bytes, resolve_dtype, warn_if_gpu_is_unused
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt
from jaxinfer.core.warning import warn
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, stored_constants
from jaxinfer.models.families import FAMILIES, read_config
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.quantization import check_quantization
from jaxinfer.models.spmd import local_devices, placed_specs
from jaxinfer.models.weights import device_bytes

logger = logging.getLogger(__name__)

IMAGE_ENCODER = re.compile(  # or one of audio
    r"(model\.)?(language_model\.)?(visual|multi_modal_projector|(vision|audio)_tower|embed_(vision|audio))\..*"
)
# Tensors that text generation has no use for: those, and the buffers of old exports.
UNUSED = re.compile(rf"{IMAGE_ENCODER.pattern}|.*\.rotary_emb\.inv_freq|.*\.attn\.(masked_)?bias")


def load(
    path: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    mesh: Mesh | None = None,
    mtp: bool = True,
    revision: str | None = None,
    quantization: str | None = None,
) -> Model:
    """Loads a checkpoint's weights onto the device.

    Args:
        path: A Hub id, a folder or a GGUF file.
        dtype: "float32", "bfloat16" or "float16". "auto" is float32 on CPUs and on GPUs without bfloat16, if the
            weights then take at most three quarters of the free memory, and bfloat16 otherwise. Norm weights, recurrent
            state and logits are always float32.
        mesh: The devices to split the model over, from `ji.make_mesh`. Each host reads only its own shards, and every
            later call follows the model's mesh.
        mtp: Whether to load the checkpoint's multi-token prediction (MTP) head, if it has one. Only speculative
            decoding uses it.
        revision: A branch, a tag or a commit, when the source is a Hub id.
        quantization: "fp8", "int8" or "int4" quantises each matrix as it is read, so the unquantised model never has to
            fit. "none" widens a quantised checkpoint to `dtype`. By default a checkpoint stays as it is stored, except
            one in block FP8, which is widened unless you ask for "fp8".

    Returns:
        A `Model`.

    Raises:
        CheckpointError: The checkpoint cannot be found or read, or its model is not implemented.
        ValueError: The model does not fit in memory, or an option is out of range.

    Example:
        >>> model = ji.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
        >>> model.dtype.name
        'bfloat16'
    """
    check_quantization(quantization, may_be_none=True)
    return load_source(open_source(path, revision), dtype, mesh, mtp, quantization, widens_block_fp8=True)


def load_source(
    source: Source,
    dtype: Any,
    mesh: Mesh | None,
    mtp: bool,
    quantization: str | None,
    *,
    widens_block_fp8: bool = False,
) -> Model:
    with source.unchanged():
        config = dataclasses.replace(_read_configs(source), mtp=None)
        warn_if_gpu_is_unused()
        quantization = quantization or (default_for_a_model(config) if widens_block_fp8 else None)
        if isinstance(source, GGUFSource):
            tensors = source.tensors()
        else:
            dtype_that_fits(as_declared(config, quantization), dtype, mesh)  # before the weights download
            tensors = join_tensors(config, list_tensors(source, config.origin.config.get("transformers_weights")))
        _check_kind(source, tensors)
        family = FAMILIES[config.family]
        for name in family.unused_tensors(config):
            tensors.pop(name, None)
        for name, values in stored_constants(config, tensors).items():
            _check_constant(tensors.pop(name, None), values)
        if (nested := f"language_model.{family.head}") in tensors:  # beside an image encoder
            tensors[family.head] = tensors.pop(nested)
        if config.tied_head and family.head in tensors:
            config = _settle_stored_head(config, family, tensors)
        of_mtp = family.mtp_tensors(config, tensors)
        of_model = {name: tensors[name] for name in tensors if family.is_of_the_decoder(name) and name not in of_mtp}
        specs = placed_specs(config, mesh, tensors)
        check_tensors(specs, of_model, source.name)
        if others := [
            name for name in tensors if name not in of_model and name not in of_mtp and not UNUSED.fullmatch(name)
        ]:
            warn(f"{source.name} has the tensor {_first_of(others)}, which is left out.")
        config = as_stored(config, tensors, quantization)
        dtype = dtype_that_fits(config, dtype, mesh)
        if mtp and of_mtp:
            config = _settle_mtp(config, dtype, mesh, tensors, quantization, source.name)
        embedding: Any = specs.embedding
        origin = dataclasses.replace(config.origin, fingerprint=stored_fingerprint(tensors[embedding.pieces[0].tensor]))
        specs = placed_specs(dataclasses.replace(config, origin=origin), mesh, tensors)
        logger.info(
            "Loading %s in %s: %s on each device.", source.name, dtype, format_bytes(device_bytes(specs, dtype))
        )
        return jax.tree.map(lambda spec: read_weight(spec, tensors, dtype, mesh), specs)


def dtype_that_fits(config: ModelConfig, dtype: Any, mesh: Mesh | None) -> jnp.dtype:
    """Resolves `dtype`, and refuses a model too large for the devices."""
    specs, devices = placed_specs(config, mesh), local_devices(mesh)
    dtype = resolve_dtype(dtype, devices, device_bytes(specs, jnp.dtype(jnp.float32)))
    advice = "Use dtype='bfloat16', a" if dtype == jnp.float32 else "Use a"
    advice += " smaller model, a mesh of more devices or quantization=; `jaxinfer plan` shows what fits."
    check_fits(f"The model in {config.quantization or dtype.name}", device_bytes(specs, dtype), devices, advice)
    return dtype


def _read_configs(source: Source) -> ModelConfig:
    config = with_text_settings(read_config(source.json(CONFIG, required=True) or {}), source)
    origin = dataclasses.replace(config.origin, name=lasting_name(source.name), revision=source.revision)
    return dataclasses.replace(config, origin=origin)


def with_text_settings(config: ModelConfig, source: Source) -> ModelConfig:
    """With the source's tokenizer, templates, stop tokens and sampling settings, in the place of any that it has."""
    generation, origin = source.json(GENERATION_CONFIG), config.origin
    try:
        tokenizer = tokenizer_files(source)
    except NotDownloaded:
        tokenizer = {}
    if not has_vocabulary(tokenizer):
        tokenizer = {**origin.tokenizer, **tokenizer}
    of_tokenizer = {token for token in stop_tokens_of_tokenizer(tokenizer, source.name) if token < config.vocab_size}
    stops = {*config.stop_token_ids, *ConfigReader(generation or {}).items("eos_token_id", int), *of_tokenizer}
    text = source.text(GENERATION_CONFIG) or origin.generation_config
    return dataclasses.replace(
        config,
        stop_token_ids=tuple(sorted(stops)),
        generation_config=config.generation_config if generation is None else sampling_entries(generation),
        origin=dataclasses.replace(origin, generation_config=text, tokenizer=tokenizer),
    )


def _check_kind(source: Source, tensors: Tensors) -> None:
    """What the config does not tell."""
    if any(".lora_A." in name for name in tensors):
        raise CheckpointError(f"{source.name} holds a LoRA adapter that is not merged. Merge it with merge_and_unload.")
    if source.has(ADAPTER_CONFIG):
        warn(f"{source.name} also holds an adapter, which is not applied.")


def _check_constant(tensor: StoredTensor | None, values: np.ndarray) -> None:
    if tensor is not None:
        tensor.check(values.shape, ("I64",))
        if not np.array_equal(tensor.rows(()), values):
            raise CheckpointError(
                f"The tensor {tensor.name} differs from what the config gives, so its n-grams would be looked up in "
                "other rows. Restore the config's seed, vocab_size and ngram_vocab_size_base."
            )


def _settle_stored_head(config: ModelConfig, family: Family, tensors: Tensors) -> ModelConfig:
    """A tied checkpoint may store its head too. A mere copy is dropped; one that was trained apart is used."""
    names, head = family.tensor_names("embedding"), tensors[family.head]
    embedding = next((tensors[name] for name in names if name in tensors), None)
    head.check((config.vocab_size, config.hidden_size))
    if embedding is None:  # of two names for one tensor, some trainers keep this one
        beside = dict(zip(family.tensor_names("final_norm"), names, strict=True))
        tensors[beside[max(beside, key=tensors.__contains__)]] = tensors.pop(family.head)
        return config
    embedding.check(head.shape)
    if np.array_equal(embedding.read(), head.read()):
        del tensors[family.head]
        return config
    return dataclasses.replace(config, tied_head=False)


def _settle_mtp(
    config: ModelConfig, dtype: jnp.dtype, mesh: Mesh | None, stored: Tensors, quantization: str | None, checkpoint: str
) -> ModelConfig:
    """Configs do not tell whether there is a head, so its tensors do. The model is whole without one."""
    family = FAMILIES[config.family]
    tensors = {name: stored[name] for name in sorted(family.mtp_tensors(config, stored))}
    # A head trained here has a dense MLP of its own size, even on a model with experts.
    gate = next((tensors[name] for name in tensors if name.endswith(".mlp.gate_proj.weight")), None)
    try:
        if family.foreign_mtp and any(family.foreign_mtp in name for name in tensors):
            raise ValueError("This kind of head is not implemented. Use drafter='ngram', or train one.")
        with_head = config.with_mtp(gate.shape[0] if gate and gate.shape else None)
        check_tensors(placed_specs(with_head, mesh, tensors).mtp, tensors, checkpoint)
        with_head = as_stored(with_head.with_schemes(()), stored, quantization)
        dtype_that_fits(with_head, dtype, mesh)
    except ValueError as error:
        warn(f"The checkpoint's MTP head is left out. {error}")
        return config
    return with_head


def check_tensors(specs: Any, tensors: Tensors, checkpoint: str) -> None:
    expected = {piece.tensor: piece.tensor_shape for spec in jax.tree.leaves(specs) for piece in spec.pieces}
    if missing := [name for name in expected if name not in tensors]:
        raise CheckpointError(f"{checkpoint} lacks the tensor {_first_of(missing)}, which its config calls for.")
    for name, shape in expected.items():
        tensors[name].check(shape)
    if extra := [name for name in tensors if name not in expected and not _is_needless(name, tensors)]:
        raise CheckpointError(f"{checkpoint} has the tensor {_first_of(extra)}, for which its config has no place.")


def _is_needless(name: str, tensors: Tensors) -> bool:
    """AutoGPTQ gives every quantised matrix a bias, of zeros where the model has none."""
    weight = tensors.get(name.removesuffix(".bias") + ".weight")
    return bool(UNUSED.fullmatch(name) or (weight and weight.scheme and not tensors[name].read().any()))


def _first_of(names: list[str]) -> str:
    return excerpt(names[0]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
