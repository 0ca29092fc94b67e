"""Puts an adapter's factors, which go by the checkpoint's modules, on the Linears of one device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.models.decoder import Model, model_specs
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.low_rank import LowRank
from jaxinfer.models.weights import WeightSpec, tensor
from jaxinfer.parallel.mesh import mesh_shape


class Factors(NamedTuple):
    """A module's weight gains `b @ a`, times a scale. An embedding's inputs are the vocabulary."""

    a: Float[Array, "*slots rank inputs"]
    b: Float[Array, "*slots outputs rank"]


class Updates(NamedTuple):
    """What a model carries of its adapters. It is the same on every mesh, and whole on every device."""

    factors: dict[str, Factors]  # by module, with a first axis of slots, in the model's dtype, and with `b` scaled
    slots: Any = None  # of each of the cache's sequences, or None where there is one slot for all


def lay_out(model: Model) -> Model:
    """Under `shard_map`, at the start of a program, so that its loop does not do it in every step."""
    if (updates := model._adapter) is None:
        return model
    config = model.config
    specs = model_specs(config, mesh_shape(model.mesh), published="wide")
    head = tensor(FAMILIES[config.family].head, config.vocab_size, config.hidden_size).split(0, model.vocab)
    table: Any = specs.embedding
    embedding = tensor(table.pieces[0].tensor, config.hidden_size, config.vocab_size)

    def adapt(node: Any, spec: Any) -> Any:
        if not isinstance(node, Linear):
            return node
        return dataclasses.replace(node, lora=_low_rank(jax.tree.leaves(spec.weight), updates))

    trees = ((each.layers, each._layer_embeddings, each.final_norm) for each in (model, specs))
    layers, by_layer, last = jax.tree.map(adapt, *trees, is_leaf=lambda node: isinstance(node, Linear))
    model = dataclasses.replace(model, layers=layers, _layer_embeddings=by_layer, final_norm=last)
    ends = _low_rank([embedding], updates), _low_rank([head], updates)
    return dataclasses.replace(model, _adapter=None, _embedding_lora=ends[0], _head_lora=ends[1])


def module_of(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def _low_rank(matrices: list[WeightSpec], updates: Updates) -> LowRank | None:
    modules = dict.fromkeys(module_of(piece.tensor) for spec in matrices for piece in spec.pieces)
    own = {module: updates.factors[module] for module in modules if module in updates.factors}
    if not own:
        return None
    a = jnp.concatenate([factors.a for factors in own.values()], axis=1)
    slots, rank, _ = a.shape

    def rows_of(spec: WeightSpec) -> Float[Array, "outputs slots rank"]:
        """Each row of a matrix comes from one module, and is zero in the ranks of the others."""
        runs = []
        for piece in sorted(spec.pieces, key=lambda piece: piece.start):
            blocks = [
                b[:, piece.tensor_start[0] :][:, : piece.shape[0]]
                if module == module_of(piece.tensor)
                else _zeros(b, piece.shape[0])
                for module, (_, b) in own.items()
            ]
            runs.append(jnp.concatenate(blocks, axis=2))
        return _own(jnp.concatenate(runs, axis=1), spec, axis=0).swapaxes(0, 1)

    b = jnp.concatenate(list(map(rows_of, matrices))).reshape(-1, slots * rank)
    return LowRank(_own(a, matrices[0], axis=1).reshape(slots * rank, -1), b, updates.slots, rank)


def _zeros(b: jax.Array, rows: int) -> jax.Array:
    return jnp.zeros((len(b), rows, b.shape[2]), b.dtype)


def _own(factor: Float[Array, "slots rows columns"], spec: WeightSpec, axis: int) -> jax.Array:
    split = spec.splits[axis]
    return split.own(factor, 1 + axis) if split else factor
