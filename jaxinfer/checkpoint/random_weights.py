"""`random_model`: a model's shapes with random weights, for benchmarks and tests."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.loader import dtype_that_fits
from jaxinfer.checkpoint.source import Source
from jaxinfer.decoding.params import check_seed
from jaxinfer.models.decoder import Model, model_specs
from jaxinfer.models.families import read_config
from jaxinfer.models.presets import PRESETS

_DEVIATION = 0.02


def random_model(config: str | os.PathLike[str] | Mapping[str, Any], *, dtype: Any = "auto", seed: int = 0) -> Model:
    """`config` is a preset such as "Qwen3.5-4B", the contents of a config.json, its path, a folder or a Hub id."""
    check_seed(seed)
    model_config = read_config(_raw_config(config))
    dtype = dtype_that_fits(model_config, dtype)
    specs, structure = jax.tree.flatten(model_specs(model_config))
    keys = np.random.default_rng(seed).integers(2**32, size=(len(specs), 4), dtype=np.uint32)
    return jax.tree.unflatten(
        structure,
        [_normal(key, spec.random_mean, spec.shape, spec.dtype(dtype)) for key, spec in zip(keys, specs, strict=True)],
    )


def _raw_config(config: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if isinstance(config, str) and config in PRESETS:
        return PRESETS[config]
    if isinstance(config, str | os.PathLike) and (file := Path(os.path.expanduser(config))).is_file():
        return Source(file.parent).json(file.name, required=True) or {}
    try:
        return Source(config).json("config.json", required=True) or {}
    except ValueError as error:
        raise ValueError(f"{error} The presets are: {', '.join(PRESETS)}.") from error


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(key_data: jax.Array, mean: float, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    key = jax.random.wrap_key_data(key_data, impl="rbg")  # far quicker to compile than the default
    return (mean + _DEVIATION * jax.random.normal(key, shape, dtype)).astype(dtype)
