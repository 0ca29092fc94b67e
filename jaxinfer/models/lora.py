"""LoRA adapters, as pytrees apart from the model. They have PEFT's names and shapes."""

import dataclasses
import functools
import itertools
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxinfer.core import display
from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_RANK, MAX_ROWS, bounded_list
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.validation import check_count, is_donated, is_list
from jaxinfer.models.adapter_layout import Factors, Updates, module_of
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.conversion import check_whole
from jaxinfer.models.decoder import Model
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.named_weights import (
    embedding_name,
    head_name,
    look_up,
    named_specs,
    overwrite_exactly,
    state_dict,
)
from jaxinfer.models.spmd import beside_model
from jaxinfer.models.weights import TensorSlice

ALL_LINEAR = "all-linear"
NOT_ADAPTED = "Routers, routed experts, convolutions and MTP heads cannot be adapted."


@struct.dataclass
class Adapter:
    """A LoRA adapter, as a pytree whose leaves are what is trained. Get one from `ji.init_lora` or `ji.load_adapter`.

    Attributes:
        factors: A dict from the name of each adapted module, such as "model.layers.0.self_attn.q_proj", to its two
            factors: `.a` is `[rank, inputs]` and `.b` is `[outputs, rank]`.
        saved: A dict of whole tensors that take the place of the model's own, by name. They are PEFT's
            `modules_to_save`.
    """

    factors: dict[str, Factors]
    saved: dict[str, jax.Array]
    _alphas: tuple[tuple[str, float], ...] = struct.field(pytree_node=False)  # by module
    _rslora: bool = struct.field(pytree_node=False)
    _base: tuple[str | None, str | None] = struct.field(pytree_node=False)  # the model's name and revision
    # What its file has in the place of "model." or "backbone.", as when it was made on a class with an image encoder.
    _prefix: str | None = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        size = f", {sum(leaf.size for leaf in leaves):,} parameters" if all(map(display.has_shape, leaves)) else ""
        return f"Adapter({len(self.factors)} modules{size})"


def new_adapter(model: Model, rank: Any, alpha: Any, targets: Any, seed: int | None, base: Any) -> Adapter:
    rank, rng = check_count("rank", rank, maximum=MAX_RANK), np.random.default_rng(seed)
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real) or not 0 < alpha < math.inf:  # type: ignore[operator]
        raise RequestError(f"alpha={quoted(alpha)} must be a positive number.")
    shapes, factors = adaptable(model.config), {}
    for module in _targeted(model.config, targets):
        outputs, inputs = shapes[module]
        a, b = np.zeros((rank, inputs)), np.zeros((outputs, rank))
        if module == module_of(embedding_name(model.config)):  # as in PEFT, so that each token starts at zero
            b = rng.standard_normal((outputs, rank))
        else:
            a = rng.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
        factors[module] = Factors(*jax.device_put((a.astype(np.float32), b.astype(np.float32))))
    alphas = tuple((module, float(alpha)) for module in sorted(factors))
    return Adapter(factors, {}, alphas, False, base, FAMILIES[model.config.family].module_prefix)


def with_adapter(model: Model, adapter: Adapter) -> Model:
    """Gives a model that applies a LoRA adapter beside its weights.

    It is pure and differentiable, so call it inside a loss to train the adapter alone.

    Args:
        model: A `Model` that has no adapter yet.
        adapter: An `Adapter` for that model.

    Returns:
        A `Model` that shares its weights with `model`. It works wherever a model does, except in `ji.save`.

    Example:
        >>> def loss(adapter, model, tokens):
        ...     return -ji.token_logprobs(ji.with_adapter(model, adapter), tokens).mean()
        >>> adapter = ji.init_lora(model, rank=4, targets=["q_proj", "v_proj"])
        >>> gradients = jax.jit(jax.grad(loss))(adapter, model, jnp.array([[5, 6, 7, 8]]))
        >>> adapter = jax.tree.map(lambda factor, gradient: factor - 0.01 * gradient, adapter, gradients)
    """
    check_adapter(model, adapter)
    model = overwrite_exactly(model, adapter.saved)
    return dataclasses.replace(model, _adapter=updates_of(beside_model(model, adapter), model.dtype))


def merge_adapter(model: Model, adapter: Adapter) -> Model:
    """Adds a LoRA adapter into a model's weights, so that it costs nothing to run.

    The sum is rounded to the model's dtype, which in bfloat16 loses small updates. Quantised matrices that the adapter
    changes are widened, so quantise the result again if you want them small.

    Args:
        model: A `Model` that has no adapter yet. It is not changed.
        adapter: An `Adapter` for that model.

    Returns:
        A plain `Model`, with no adapter.

    Example:
        >>> merged = ji.merge_adapter(model, ji.init_lora(model, rank=4, targets=["q_proj", "v_proj"]))
        >>> merged.num_parameters == model.num_parameters
        True
    """
    check_adapter(model, adapter)
    model = overwrite_exactly(model, adapter.saved)
    factors = updates_of(beside_model(model, adapter), jnp.float32).factors
    transposed = {embedding_name(model.config), *(each.tensor for each in _adaptable_pieces(model.config) if each.axes)}
    for _, modules in itertools.groupby(factors, key=lambda module: re.findall(r"\d+", module)):  # a layer at a time
        merged = {
            name: _merged(weight, factors[module_of(name)], name in transposed)
            for name, weight in state_dict(model, [f"{module}.weight" for module in modules]).items()
        }
        model = overwrite_exactly(model, merged)
    return model


@functools.partial(jax.jit, static_argnums=1)
def updates_of(adapter: Adapter, dtype: Any) -> Updates:
    def scaled(alpha: float, a: jax.Array, b: jax.Array) -> Factors:
        scale = alpha / (math.sqrt(len(a)) if adapter._rslora else len(a))
        return Factors(a[None].astype(dtype), (b[None].astype(jnp.float32) * scale).astype(dtype))

    return Updates({module: scaled(alpha, *adapter.factors[module]) for module, alpha in adapter._alphas})


def check_adapter(model: Model, adapter: Any) -> None:
    check_whole(model)
    check_is_adapter(adapter)
    if model._adapter is not None:
        raise RequestError(
            "This model already has an adapter. Start from the model without it, or from ji.merge_adapter's result."
        )
    shapes, another = adaptable(model.config), "This adapter is for another model:"
    embedding, head = embedding_name(model.config), head_name(model.config)
    sizes = {len(tensor) for name, tensor in adapter.saved.items() if name in (embedding, head)}
    sizes |= {a.shape[1] for module, (a, _) in adapter.factors.items() if module == module_of(embedding)}
    sizes |= {len(b) for module, (_, b) in adapter.factors.items() if module == module_of(head)}
    for size in sizes - {model.config.vocab_size}:
        raise RequestError(
            f"{another} its vocabulary has {size} tokens, and this one's has {model.config.vocab_size}. If tokens were "
            "added for it, merge it into the resized model with PEFT."
        )
    for module, (a, b) in adapter.factors.items():
        if module not in shapes:
            raise RequestError(f"{another} this one has no module {excerpt(module)} to adapt. {NOT_ADAPTED}")
        if (len(b), a.shape[1]) != shapes[module]:
            raise RequestError(
                f"{another} it takes {module} to be {[len(b), a.shape[1]]}, and here that is {list(shapes[module])}."
            )
    for (name, shape), tensor in zip(look_up(model.config, adapter.saved), adapter.saved.values(), strict=True):
        if tensor.shape != shape:
            raise RequestError(f"{another} its {name} is {list(tensor.shape)}, and this one's is {list(shape)}.")


def check_is_adapter(adapter: Any) -> None:
    if not isinstance(adapter, Adapter):
        raise RequestError(f"Expected an Adapter, from ji.init_lora or ji.load_adapter, not {quoted(adapter)}.")
    if is_donated(adapter):
        raise RequestError("The adapter was donated or deleted. Pass the one that the donating function returned.")
    if adapter.factors.keys() != dict(adapter._alphas).keys():
        raise RequestError("Modules were added to this adapter's factors, or taken out. Choose them with targets=.")
    for module, (a, b) in adapter.factors.items():
        if a.ndim != 2 or b.shape[1:] != (len(a),) or not len(a):
            raise RequestError(
                f"The factors of {excerpt(module)} are {list(a.shape)} and {list(b.shape)}. "
                "They must be [rank, inputs] and [outputs, rank]."
            )


def adaptable(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The outputs and the inputs of each module that can take an adapter."""
    layers = {piece.tensor: piece.tensor_shape[:: -1 if piece.axes else 1] for piece in _adaptable_pieces(config)}
    table = config.vocab_size, config.hidden_size
    ends = {embedding_name(config): table[::-1], head_name(config): table}
    return {module_of(name): shape for name, shape in (layers | ends).items()}


def _adaptable_pieces(config: ModelConfig) -> list[TensorSlice]:
    specs = named_specs(config)
    inner = specs.layers, specs._layer_embeddings, specs.final_norm
    matrices = (spec for spec in jax.tree.leaves(inner) if len(spec.shape) == 2)
    pieces = (piece for spec in matrices for piece in spec.pieces)
    return [piece for piece in pieces if piece.role and not piece.role.endswith(("router", "embedding"))]


def _targeted(config: ModelConfig, targets: str | Sequence[str]) -> list[str]:
    """In the model's order, so that a seed gives the same factors however they are asked for."""
    modules, chosen = list(adaptable(config)), set[str]()
    listing: list[Any] = bounded_list("targets", targets, MAX_ROWS, "entries") if is_list(targets) else [targets]
    if not listing or not all(isinstance(target, str) for target in listing):
        raise RequestError(f"targets={quoted(targets)} must be {ALL_LINEAR!r}, or a list such as ['q_proj', 'v_proj'].")
    for target in listing:
        found = [module for module in modules if f".{module}".endswith(f".{target}") or _matches(target, module)]
        if target == ALL_LINEAR:  # the last two are the embedding and the head
            found += [each for each in modules[:-2] if not each.endswith(FAMILIES[config.family].refused_by_peft)]
        if not found:
            endings = dict.fromkeys(module.rpartition(".")[2] for module in modules)
            raise RequestError(
                f"The target {quoted(target)} matches no module. Their names end in {', '.join(endings)}. {NOT_ADAPTED}"
            )
        chosen.update(found)
    return [module for module in modules if module in chosen]


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise RequestError(
            f"The target {quoted(pattern)} is no module's name, and no regular expression: {error}."
        ) from None


@functools.partial(jax.jit, static_argnums=2)
def _merged(weight: jax.Array, factors: Factors, transposed: bool) -> jax.Array:
    update = jnp.matmul(factors.b[0], factors.a[0], precision="highest")
    return weight + (update.T if transposed else update)
