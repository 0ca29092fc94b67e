"""Edits a checkpoint's files, and compares what loads from them."""

import json

import jax
import numpy as np
import safetensors.numpy


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | changes
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def assert_same_model(got, expected):
    """The tree structure holds the config, so that is compared too."""
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True), got, expected)


def halved(model):
    return jax.tree.map(lambda weight: np.asarray(weight) / 2, model)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
