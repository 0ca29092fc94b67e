"""A model's weights under the names that its checkpoints give them, whatever is fused, split or quantised inside."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_ROWS, bounded_list
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_list
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.conversion import check_whole, convert
from jaxinfer.models.decoder import Model
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.origin import Origin
from jaxinfer.models.spmd import WHOLE, beside_model, placed_specs, sharding_on
from jaxinfer.models.weights import Shape, TensorSlice, WeightSpec, weights_of
from kernels_pallas.quantized import rounding
from kernels_pallas.quantized.weight import INPUTS, Weight, is_quantized, map_arrays, regroup, widen

Pieces = tuple[TensorSlice, ...]


def state_dict(model: Model, names: Iterable[str] | None = None) -> dict[str, jax.Array]:
    """Gives a model's weights under the names and in the shapes that its published checkpoint has.

    It is pure and differentiable. Each tensor is whole on every device, and a quantised one is widened, so from a large
    model ask only for those that you need. An adapter is not merged in.

    Args:
        model: A `Model`.
        names: The names of the tensors to return. The default is all that `ji.save` writes for an unquantised model.

    Returns:
        A dict from names to arrays.

    Example:
        >>> weights = ji.state_dict(model, ["model.embed_tokens.weight"])
        >>> len(weights["model.embed_tokens.weight"]) == model.config.vocab_size
        True
    """
    check_whole(model)
    if names is not None and not is_list(names):
        raise RequestError(f"names={quoted(names)} must be a list of strings.")
    asked = list(tensor_shapes(model.config)) if names is None else bounded_list("names", names, MAX_ROWS, "entries")
    own = {name: usual for name, (usual, _) in zip(asked, look_up(model.config, asked), strict=True)}
    wanted = set(own.values())
    model, tensors = with_a_head(model) if head_name(model.config) in wanted else model, dict[str, jax.Array]()
    for spec, weight in _specs_and_weights(model):
        if pieces := _pieces_of(spec, wanted):
            values = _widen(_whole(weight, model.mesh))
            for piece in pieces:
                part = piece.transposed(values[piece.target])
                tensors[piece.tensor] = _put(tensors.get(piece.tensor), part, piece)
    return {name: tensors[known] for name, known in own.items()}


def replace_weights(model: Model, tensors: Mapping[str, Any]) -> Model:
    """Gives a model in which some tensors, named as in `ji.state_dict`, are replaced.

    It is pure and differentiable. In a model whose output matrix is tied to its embedding, a new embedding serves as
    both, and a new output matrix unties the two.

    Args:
        model: A `Model`. It is not changed.
        tensors: A dict from names to JAX or NumPy arrays. They are cast, split and quantised like those that they
            replace.

    Returns:
        A `Model` that shares its other weights with `model`.

    Raises:
        RequestError: The model has no tensor of that name, or has it in another shape.

    Example:
        >>> name = "model.layers.0.mlp.down_proj.weight"
        >>> edited = ji.replace_weights(model, {name: 0 * ji.state_dict(model, [name])[name]})
        >>> bool(ji.state_dict(edited, [name])[name].any())
        False
    """
    check_whole(model)
    if not isinstance(tensors, Mapping):
        raise RequestError(f"Expected a dict from names to arrays, not {quoted(tensors)}.")
    given = zip(look_up(model.config, tensors), tensors.values(), strict=True)
    new = beside_model(model, {name: _checked(name, shape, tensor) for (name, shape), tensor in given})
    head, embedding = head_name(model.config), embedding_name(model.config)
    if head in new:
        model = with_a_head(model)
    elif model.config.tied_head and embedding in new:
        new[head] = new[embedding]  # for an int8 copy
    weights = []
    for spec, weight in _specs_and_weights(model):
        if pieces := _pieces_of(spec, new):
            whole = _whole((weight, [new[piece.tensor] for piece in pieces]), model.mesh)
            nameless = tuple(piece._replace(tensor="", role="") for piece in pieces)  # so that layers share a program
            weight = _write(whole[0], whole[1], dataclasses.replace(spec, pieces=nameless))
            if model.mesh is not None:
                places = jax.tree.map(lambda array: sharding_on(model.mesh, array.partition), spec.arrays(model.dtype))
                weight = jax.device_put(weight, places)
        weights.append(weight)
    structure = jax.tree.structure(model._bare, is_leaf=is_quantized)
    config = dataclasses.replace(model.config, origin=model.config.origin.edited())
    return dataclasses.replace(jax.tree.unflatten(structure, weights), config=config, _adapter=model._adapter)


def overwrite_exactly(model: Model, tensors: Mapping[str, Any]) -> Model:
    """Changes these tensors alone, and rounds none to codes. So it may untie the model, and widen those matrices."""
    if not tensors:
        return model
    config = model.config
    if tensors.keys() & {head_name(config), embedding_name(config)}:
        model = with_a_head(model)
    roles = {piece.role for spec in jax.tree.leaves(named_specs(model.config)) for piece in _pieces_of(spec, tensors)}
    schemes = tuple(each for each in model.config.schemes if each[0] not in roles)
    if schemes != model.config.schemes:
        model = convert(model, dataclasses.replace(model.config, schemes=schemes), model.mesh)
    return replace_weights(model, tensors)


def named_specs(config: ModelConfig, mesh: Mesh | None = None) -> Model:
    return _named(dataclasses.replace(config, origin=Origin()), mesh)[0]  # an origin notes what it is compared with


def head_name(config: ModelConfig) -> str:
    return FAMILIES[config.family].head


def embedding_name(config: ModelConfig) -> str:
    return FAMILIES[config.family].tensor_names("embedding")[0]


def usual_name(config: ModelConfig, name: str) -> str:
    """A checkpoint that has an image encoder too puts the language model's names one level down."""
    family = FAMILIES[config.family]
    is_head = name.partition(".")[0] == family.head.partition(".")[0]  # which an empty prefix would match
    own = [prefix for prefix in family.prefixes if name.startswith(prefix) and not is_head]
    return family.prefixes[0] + name.removeprefix(max(own, key=len)) if own else name


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    return _named(dataclasses.replace(config, origin=Origin()), None)[1]


def look_up(config: ModelConfig, names: Iterable[Any]) -> list[tuple[str, Shape]]:
    """The usual name and the shape of each. A tied model has a head too."""
    shapes, found = tensor_shapes(config) | {head_name(config): (config.vocab_size, config.hidden_size)}, []
    for name in names:
        if not isinstance(name, str) or (usual := usual_name(config, name)) not in shapes:
            raise RequestError(f"This model has no tensor {quoted(name)}. ji.state_dict(model) has their names.")
        found.append((usual, shapes[usual]))
    return found


@functools.lru_cache(maxsize=16)
def _named(config: ModelConfig, mesh: Mesh | None) -> tuple[Model, dict[str, Shape]]:
    specs = placed_specs(config, mesh, published="wide")
    return specs, {piece.tensor: piece.tensor_shape for spec in jax.tree.leaves(specs) for piece in spec.pieces}


def _checked(name: str, shape: Shape, tensor: Any) -> Any:
    if not isinstance(tensor, jax.Array | np.ndarray) or not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise RequestError(f"{name} must be a JAX or NumPy array of floats, not {quoted(tensor)}.")
    if tensor.shape != shape:
        raise RequestError(f"{name} has shape {list(tensor.shape)}, and this model's has {list(shape)}.")
    return tensor


def with_a_head(model: Model) -> Model:
    """Untied, with the same logits."""
    config, schemes = model.config, dict(model.config.schemes)
    if config.tied_head and model.head is None and "embedding" in schemes:
        schemes["head"] = schemes["embedding"]
    untied = dataclasses.replace(config, tied_head=False, schemes=tuple(sorted(schemes.items())))
    return dataclasses.replace(model, head=model._lm_head.weight, config=untied)  # type: ignore[arg-type]


def _specs_and_weights(model: Model) -> Iterable[tuple[WeightSpec, Weight]]:
    return zip(jax.tree.leaves(named_specs(model.config, model.mesh)), weights_of(model._bare), strict=True)


def _pieces_of(spec: WeightSpec, names: Collection[str]) -> Pieces:
    return tuple(piece for piece in spec.pieces if piece.tensor in names)


def _whole(tree: Any, mesh: Mesh | None) -> Any:
    return tree if mesh is None else jax.device_put(tree, sharding_on(mesh, WHOLE))


_widen = jax.jit(widen)


def _put(tensor: jax.Array | None, part: jax.Array, piece: TensorSlice) -> jax.Array:
    part = part.reshape(part.shape[-len(piece.tensor_shape) :])
    if part.shape == piece.tensor_shape:
        return part
    return (jnp.zeros_like(part, shape=piece.tensor_shape) if tensor is None else tensor).at[piece.source].set(part)


@functools.partial(jax.jit, static_argnums=2)
def _write(weight: Weight, tensors: list[jax.Array], spec: WeightSpec) -> Weight:
    for piece, tensor in zip(spec.pieces, tensors, strict=True):
        part: Weight = piece.transposed(tensor[piece.source]).reshape(piece.shape)
        box = list(piece.target)
        if spec.scheme:  # only these rows are rounded. A piece of a matrix has all its inputs
            part = regroup(rounding.quantize(part, spec.scheme, weight.dtype), spec.placed_scheme())
            box[INPUTS] = slice(None)

        def put(axes: tuple[int, ...], old: jax.Array, new: jax.Array, box: list[slice] = box) -> jax.Array:
            return old.at[tuple(box[axis] for axis in axes)].set(new.astype(old.dtype))

        weight = map_arrays(put, weight, part)
    return weight
