"""The weights that an engine runs on, and how others take their place with no new compilation."""

import dataclasses
import itertools
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_donated, is_traced
from jaxinfer.models.conversion import convert, reshard
from jaxinfer.models.decoder import Model, check_not_donated
from jaxinfer.models.named_weights import with_a_head
from jaxinfer.models.spmd import check_one_host, check_weights, model_devices, model_sharding, placed_specs
from jaxinfer.models.weights import array_specs
from jaxinfer.parallel.mesh import make_mesh
from kernels_pallas.quantized.weight import is_quantized

_NOT_ARCHITECTURE = ("stop_token_ids", "generation_config", "max_model_len", "mtp", "schemes", "origin")


@dataclasses.dataclass(frozen=True)
class Weights:
    model: Model
    placed: Model  # the buffers in use, committed to their devices, as a program's signature always has them
    own_head: bool  # whether the MTP head came from a folder, and so outlasts the model's weights

    @staticmethod
    def of(model: Model, *, uses_head: bool, own_head: bool) -> "Weights":
        used = model if uses_head else _with_head_of(None, model)
        specs = array_specs(placed_specs(used.config, used.mesh), used.dtype)
        shardings = jax.tree.map(lambda spec: model_sharding(model, spec.partition), specs)
        adapter = jax.device_put(used._adapter, model_sharding(model))
        return Weights(model, dataclasses.replace(jax.device_put(used._bare, shardings), _adapter=adapter), own_head)

    def check_alive(self) -> None:
        check_not_donated(
            self.placed,
            "Call llm.update_weights(model) with the model that the donating function returned, "
            "or give the LLM a copy: jax.tree.map(jnp.copy, model).",
        )

    def updated(self, model: Any) -> "Weights":
        """With the values of `model`, in the dtype, in the schemes and on the devices of these."""
        if not isinstance(model, Model) or is_traced(model):
            raise ValueError(f"update_weights takes a Model, outside jit, and not this {type(model).__name__}.")
        check_not_donated(model)
        old, uses_head = self.model, self.placed.mtp is not None
        if model.config.tied_head and not old.config.tied_head:
            model = with_a_head(model)
        # A quantised head is a matrix of its own, tied or not, and is filled from whichever the new model uses.
        tied_head = model.config.tied_head if is_quantized(old.head) else old.config.tied_head
        if difference := _difference(model.config, dataclasses.replace(old.config, tied_head=tied_head)):
            raise ValueError(f"{model!r} has another architecture than this LLM's: {difference}. Make a new LLM.")
        head_fits = model.config.with_schemes(()).mtp == old.config.with_schemes(()).mtp
        if head_fits and (not self.own_head or is_donated(old.mtp)):
            return Weights.of(_placed_like(old, model), uses_head=uses_head, own_head=self.own_head)
        if uses_head and (is_donated(old.mtp) or (model.mtp is not None and not self.own_head)):
            raise ValueError("This LLM drafts with an MTP head, and needs one of the same shape on the new model.")
        body = _placed_like(_with_head_of(None, old), _with_head_of(None, model))
        return Weights.of(_with_head_of(old, body), uses_head=uses_head, own_head=self.own_head)


def _difference(new: Any, old: Any, name: str = "config") -> str | None:
    """The first place where two configs differ."""
    if isinstance(new, tuple) and name.endswith("mixers") and len(new) != len(old):
        return f"it has {len(new)} layers, not {len(old)}"
    if dataclasses.is_dataclass(new) and type(new) is type(old):
        fields = (field.name for field in dataclasses.fields(new) if field.name not in _NOT_ARCHITECTURE)
        parts = [(getattr(new, field), getattr(old, field), f"{name}.{field}") for field in fields]
    elif isinstance(new, tuple) and len(new) == len(old):
        parts = [(*pair, f"{name}[{index}]") for index, pair in enumerate(zip(new, old, strict=True))]
    else:
        return None if new == old else f"its {name} is {quoted(new)}, not {quoted(old)}"
    return next(filter(None, itertools.starmap(_difference, parts)), None)


def _with_head_of(source: Model | None, model: Model) -> Model:
    head, config = (None, None) if source is None else (source.mtp, source.config.mtp)
    return dataclasses.replace(model, mtp=head, config=dataclasses.replace(model.config, mtp=config))


def _placed_like(old: Model, model: Model) -> Model:
    """`old` may have been donated: only its shapes, dtypes and devices are read."""
    check_weights(model)
    # With no mesh a weight would go by way of the host, so one device is named as a mesh.
    mesh = old.mesh or make_mesh(devices=model_devices(old))
    is_alike = all(getattr(model.config, name) == getattr(old.config, name) for name in ("schemes", "mtp", "tied_head"))
    if (old.config.quantization or model.config.quantization) and not (is_alike and model.mesh == old.mesh):
        check_one_host(model.mesh, "update_weights reads a model")
        model = convert(jax.tree.map(_without_explicit_axes, model), old.config, mesh, move=True)
    elif model.mesh != old.mesh:
        model = reshard(jax.tree.map(_without_explicit_axes, model), mesh)
    weights, structure = jax.tree.flatten(old._bare)
    specs, leaves = jax.tree.leaves(array_specs(placed_specs(old.config, old.mesh), old.dtype)), []
    for new, like, spec in zip(jax.tree.leaves(model._bare), weights, specs, strict=True):
        cast = new if new.dtype == like.dtype else new.astype(like.dtype)
        leaves.append(jax.device_put(cast, model_sharding(old, spec.partition)))
    adapter = jax.tree.map(lambda x: jax.device_put(x.astype(old.dtype), model_sharding(old)), model._adapter)
    return dataclasses.replace(jax.tree.unflatten(structure, leaves), _adapter=adapter)


def _without_explicit_axes(array: Any) -> Any:
    """The same buffers. A trainer may have split a fused weight any way, and only so can it be cut into sections."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    return jax.device_put(array, NamedSharding(Mesh(sharding.mesh.devices, sharding.mesh.axis_names), sharding.spec))
