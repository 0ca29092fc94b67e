"""`random_model`: a model's shapes with random weights, for benchmarks and tests."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxinfer.checkpoint.adapters import base_of, is_an_adapter
from jaxinfer.checkpoint.filenames import CONFIG
from jaxinfer.checkpoint.gguf.source import names_a_gguf_file
from jaxinfer.checkpoint.loader import dtype_that_fits
from jaxinfer.checkpoint.quantization import as_declared, default_for_a_model
from jaxinfer.checkpoint.source import Source
from jaxinfer.core.devices import warn_if_gpu_is_unused
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import quoted
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.conversion import convert, convert_weight, is_fused
from jaxinfer.models.decoder import Model
from jaxinfer.models.families import read_config
from jaxinfer.models.presets import PRESETS
from jaxinfer.models.quantization import check_quantization
from jaxinfer.models.spmd import WHOLE, placed_specs, sharding_on
from jaxinfer.models.weights import WeightSpec
from jaxinfer.sampling.params import check_seed

_DEVIATION = 0.02


ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def random_model(
    config: ConfigSource,
    *,
    dtype: Any = "auto",
    mesh: Mesh | None = None,
    seed: int = 0,
    quantization: str | None = None,
) -> Model:
    """Makes a model with random weights, for tests and benchmarks. No weights are downloaded.

    Args:
        config: The name of a preset such as "Qwen3.5-4B", a dict with the contents of a `config.json`, the path of such
            a file, a folder or a Hub id.
        dtype: "float32", "bfloat16", "float16" or "auto", as in `ji.load`.
        mesh: The devices to split the model over, from `ji.make_mesh`. The weights differ from mesh to mesh.
        seed: Chooses the weights.
        quantization: "fp8", "int8", "int4" or "none", as in `ji.load`. The weights are those of the unquantised model
            with the same seed, quantised one at a time.

    Returns:
        A `Model`, which has no tokenizer.

    Example:
        >>> sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 128}
        >>> config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2, **sizes}
        >>> ji.random_model(config, dtype="float32")
        Model(llama, 2 layers, 27,040 parameters, float32)
    """
    check_seed(seed)
    warn_if_gpu_is_unused()
    model_config = find_config(config, quantization, widens_block_fp8=True)
    dtype = dtype_that_fits(model_config, dtype, mesh)
    rng = np.random.default_rng(seed)

    def draw(spec: WeightSpec) -> jax.Array:
        key = rng.integers(2**32, size=4, dtype=np.uint32)
        return _normal(key, spec.random_mean, spec.shape, spec.dtype(dtype), sharding_on(mesh, spec.partition))

    def draw_weight(wide: Any, spec: Any) -> Any:
        return convert_weight(jax.tree.map(draw, wide), wide, spec, dtype=dtype, mesh=mesh)

    # A tied model's copy of its embedding is not drawn, but made at the end.
    drawn = model_config
    if drawn.tied_head:
        drawn = dataclasses.replace(drawn, schemes=tuple(each for each in drawn.schemes if each[0] != "head"))
    wide = jax.tree.leaves(placed_specs(drawn.with_schemes(()), mesh), is_leaf=is_fused)
    specs, structure = jax.tree.flatten(placed_specs(drawn, mesh), is_leaf=is_fused)
    model = jax.tree.unflatten(structure, list(map(draw_weight, wide, specs)))
    return model if drawn == model_config else convert(model, model_config, mesh)


def find_config(
    config: ConfigSource, quantization: str | None = None, *, widens_block_fp8: bool = False
) -> ModelConfig:
    """With the schemes that the config declares, or those of `quantization`."""
    check_quantization(quantization, may_be_none=True)
    found = read_config(_raw_config(config))
    return as_declared(found, quantization or (default_for_a_model(found) if widens_block_fp8 else None))


def _raw_config(config: ConfigSource) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if isinstance(config, str) and config in PRESETS:
        return PRESETS[config]
    if isinstance(config, str | os.PathLike) and names_a_gguf_file(os.fspath(config)):
        raise CheckpointError(
            f"{quoted(os.fspath(config))} is GGUF, and this takes a config. "
            "Give the id of the model that it was made from, and quantization=."
        )
    if isinstance(config, str | os.PathLike) and (file := Path(os.path.expanduser(config))).is_file():
        return Source(file.parent).json(file.name, required=True) or {}
    try:
        source = Source(config)
        return (Source(*base_of(source)) if is_an_adapter(source) else source).json(CONFIG, required=True) or {}
    except ValueError as error:
        raise CheckpointError(f"{error} The presets are: {', '.join(PRESETS)}.") from error


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "sharding"))
def _normal(key_data: jax.Array, mean: float, shape: tuple[int, ...], dtype: jnp.dtype, sharding: Any) -> jax.Array:
    def shard(key_data: jax.Array, mean: float) -> jax.Array:
        key = jax.random.wrap_key_data(key_data, impl="rbg")  # far quicker to compile than the default
        for axes in filter(None, sharding.spec if sharding else ()):
            key = jax.random.fold_in(key, lax.axis_index(axes))
        noise = jax.random.normal(key, sharding.shard_shape(shape) if sharding else shape, dtype)
        return (mean + _DEVIATION * noise).astype(dtype)

    if sharding is None:
        return shard(key_data, mean)
    return jax.shard_map(shard, mesh=sharding.mesh, in_specs=WHOLE, out_specs=sharding.spec)(key_data, mean)
