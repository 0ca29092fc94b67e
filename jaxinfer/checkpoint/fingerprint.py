"""A few rows of a model's embedding, which tell it from other models of its shape even after fine-tuning."""

import jax
import numpy as np

from jaxinfer.checkpoint.tensors import StoredTensor
from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.linear import embed
from jaxinfer.models.spmd import on_mesh

FINGERPRINT_ROWS = 32  # a part of the format of MTP heads, as is the choice of rows


def fingerprint_of(model: Model) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.asarray(_embed(model, _rows(model.config.vocab_size)), np.float32)


def stored_fingerprint(embedding: StoredTensor) -> np.ndarray:
    """The same from the checkpoint, which compiles nothing."""
    vocab_size, hidden_size = embedding.shape
    rows = [embedding.read((slice(row, row + 1), slice(0, hidden_size))) for row in _rows(vocab_size).tolist()]
    return np.concatenate(rows).astype(np.float32)


def similarity(first: np.ndarray, second: np.ndarray) -> float:
    """The cosine, once each set of rows has lost its mean, which trained embeddings are full of."""
    first, second = (rows.astype(np.float64) - rows.mean(axis=0) for rows in (first, second))
    return float((first * second).sum() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-30))


def _rows(vocab_size: int) -> np.ndarray:
    return np.arange(FINGERPRINT_ROWS) * vocab_size // FINGERPRINT_ROWS


@jax.jit
@on_mesh
def _embed(model: Model, tokens: jax.Array) -> jax.Array:
    return embed(model.embedding, tokens, model.vocab)
