"""Turns what a user gives `LLM` into the model, the tokenizer and the hooks that its engine runs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxinfer.checkpoint.adapters import load_model_or_adapter
from jaxinfer.checkpoint.gguf.source import open_source
from jaxinfer.checkpoint.origins import own_tokenizer
from jaxinfer.checkpoint.tokenizer import (
    has_vocabulary,
    load_tokenizer,
    make_tokenizer,
    tokenizer_files,
)
from jaxinfer.core.devices import explicit_dtype
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_traced
from jaxinfer.core.warning import warn
from jaxinfer.engine import hosts
from jaxinfer.models.conversion import quantize, reshard
from jaxinfer.models.decoder import Model, check_not_donated
from jaxinfer.models.hooks import Hooks, checked_hooks, try_hooks
from jaxinfer.models.spmd import spans_hosts
from jaxinfer.parallel.data import split_rows
from jaxinfer.parallel.mesh import mesh_shape
from jaxinfer.text.tokenizer import Tokenizer


def own_hooks(hooks: Any, model: Model) -> Hooks | None:
    """The checked hooks with copies of their arrays, since the caller may change or donate those."""
    if (hooks := checked_hooks(hooks)) is None:
        return None
    if is_traced(hooks):
        raise ValueError("An LLM takes its hooks outside jit and grad.")
    try_hooks(hooks, model.config, model.dtype)
    return jax.tree.map(jnp.array, hooks)


def open_model(
    model: Any, tokenizer: Any, revision: str | None, dtype: Any, mesh: Mesh | None, mtp: bool, quantization: str | None
) -> tuple[Model, Tokenizer | None]:
    if revision is not None and isinstance(model, Model):
        raise ValueError(
            f"revision={quoted(revision)} applies to a Hub id, and this Model is loaded. Give it to ji.load."
        )
    if mesh is None and isinstance(model, Model):
        mesh = model.mesh
    mesh_shape(mesh)  # which refuses a bad one before anything downloads
    if mesh is not None and spans_hosts(mesh):
        hosts.check_takes_all(mesh)
    if split_rows(mesh, 1).axes:
        warn(
            "LLM runs one batch, so every dp rank of this mesh would repeat the same work. "
            "Pass a mesh= with no dp, or use ji.generate, which splits its rows."
        )
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(tokenizer, revision=revision if tokenizer == model else None)
    if not isinstance(model, Model):
        source = open_source(model, revision)
        if tokenizer is None and has_vocabulary(files := tokenizer_files(source)):
            tokenizer = make_tokenizer(files, source.name)
        loaded = load_model_or_adapter(source, dtype, mesh, mtp, quantization)
        return loaded, tokenizer or own_tokenizer(loaded)  # an adapter with none has that of its model
    check_not_donated(model)
    if dtype != "auto" and explicit_dtype(dtype) != model.dtype:
        raise ValueError(f"dtype={quoted(dtype)}, but this Model is {model.dtype.name}. Give the dtype to ji.load.")
    model = model if quantization is None else quantize(model, quantization)
    return (model if mesh == model.mesh else reshard(model, mesh)), tokenizer or own_tokenizer(model)
