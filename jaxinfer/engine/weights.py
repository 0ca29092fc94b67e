"""The weights that an engine runs on, and how others take their place with no new compilation."""

import dataclasses
from typing import Any

import jax

from jaxinfer.models.decoder import Model
from jaxinfer.models.resharding import reshard
from jaxinfer.models.spmd import model_sharding, placed_specs
from jaxinfer.validation import is_traced


@dataclasses.dataclass(frozen=True)
class Weights:
    model: Model
    placed: Model  # the same buffers, committed to their devices, as a program's signature always has them
    own_head: bool  # whether the MTP head came from a folder, and so outlasts the model's weights

    @staticmethod
    def of(model: Model, *, uses_head: bool, own_head: bool) -> "Weights":
        used = model if uses_head else _without_head(model)
        specs = placed_specs(used.config, used.mesh)
        shardings = jax.tree.map(lambda spec: model_sharding(model, spec.partition), specs)
        return Weights(model, jax.device_put(used, shardings), own_head and uses_head)

    def check_alive(self) -> None:
        check_not_donated(
            self.placed,
            "Call llm.update_weights(model) with the model that the donating function returned, "
            "or give the LLM a copy: jax.tree.map(jnp.copy, model).",
        )

    def updated(self, model: Any) -> "Weights":
        """With the values of `model`, in the dtype and on the devices of these."""
        if not isinstance(model, Model) or is_traced(model):
            raise ValueError(f"update_weights takes a Model, outside jit, and not this {type(model).__name__}.")
        check_not_donated(model)
        old = self.placed
        keeps_head = old.mtp is not None and (self.own_head or model.mtp is None)
        if old.mtp is None or keeps_head:
            model, old = _without_head(model), _without_head(old)
        ignored = {name: getattr(old.config, name) for name in ("stop_token_ids", "generation_config", "max_model_len")}
        if dataclasses.replace(model.config, **ignored) != old.config:
            raise ValueError(f"{model!r} has another architecture or MTP head than this LLM's {old!r}. Make a new LLM.")
        if model.mesh != old.mesh:
            model = reshard(model, old.mesh)

        def place(new: Any, named: tuple[Any, jax.Array]) -> jax.Array:
            path, like = named
            if new.shape != like.shape:
                raise ValueError(
                    f"model{jax.tree_util.keystr(path)} has shape {list(new.shape)}, not {list(like.shape)}."
                )
            return jax.device_put(new if new.dtype == like.dtype else new.astype(like.dtype), like.sharding)

        named, structure = jax.tree.flatten_with_path(old)
        placed = jax.tree.unflatten(
            structure, [place(*pair) for pair in zip(jax.tree.leaves(model), named, strict=True)]
        )
        if keeps_head:
            placed = dataclasses.replace(placed, mtp=self.placed.mtp, config=self.placed.config)
            check_not_donated(placed, "They are those of the MTP head, so pass a model that has one.")
        return Weights(placed, placed, self.own_head)


def _without_head(model: Model) -> Model:
    return dataclasses.replace(model, mtp=None, config=dataclasses.replace(model.config, mtp=None))


def check_not_donated(model: Model, advice: str = "Pass the model that the donating function returned.") -> None:
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(model)):
        raise ValueError(f"The model's weights were donated to a jitted function, or deleted. {advice}")
