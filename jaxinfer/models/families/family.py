"""What a family is: a reader of config.json, and the names of its tensors. Most names are Llama's and Qwen's."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families import gguf_names
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.scope import Names, WeightScope

Published = Literal["wide", "quantized"] | None  # the kind of checkpoint whose usual names are wanted


def fused_experts(module: str) -> Names:
    gate_up = f"{module}.experts.gate_up_proj"
    return {"experts.gate": gate_up, "experts.up": gate_up, "experts.down": f"{module}.experts.down_proj"}


def single_experts(module: str) -> Names:
    return projections("experts", module + ".experts.{}")


def projections(role: str, module: str) -> Names:
    return {f"{role}.{part}": f"{module}.{part}_proj.weight" for part in ("gate", "up", "down")}


NAMES: Names = {
    "embedding": "embed_tokens.weight",
    "layers": "layers.{}",
    "final_norm": "norm.weight",
    "mixer_norm": "input_layernorm.weight",
    "feed_forward_norm": "post_attention_layernorm.weight",
    **{f"attention.{part}": f"self_attn.{part[0]}_proj.weight" for part in ("query", "key", "value", "output")},
    **{f"attention.{part}_norm": f"self_attn.{part[0]}_norm.weight" for part in ("query", "key")},
    **projections("mlp", "mlp"),
    "router": "mlp.gate.weight",
    **fused_experts("mlp"),
    **projections("shared", "mlp.shared_expert"),
    "shared_gate": "mlp.shared_expert_gate.weight",
}

POST_NORMS: Names = {
    "mixer_post_norm": "post_attention_layernorm.weight",
    "feed_forward_norm": "pre_feedforward_layernorm.weight",
    "feed_forward_post_norm": "post_feedforward_layernorm.weight",
}
_OUTSIDE_THE_LAYERS = {"embedding", "position_embedding", "final_norm", "final_norm.down", "final_norm.up"}
_OUTSIDE_THE_LAYERS |= {"per_layer.embedding", "per_layer.projection", "per_layer.norm"}
QWEN_VARIANTS = (single_experts("mlp"), {"router": "mlp.router.weight"})

# An MTP head is written under Qwen3.5's names in most families, and is also read under the family's own.
MTP_PREFIXES = ("mtp.", "model.mtp.")
MTP_NAMES: Names = {
    **NAMES,
    "mtp.embedding_norm": "pre_fc_norm_embedding.weight",
    "mtp.hidden_norm": "pre_fc_norm_hidden.weight",
    "mtp.join": "fc.weight",
}
# DeepSeek's names, which follow that of the layer itself.
_MTP_AS_A_LAYER: Names = {
    "layers": "",
    "mtp.embedding_norm": ".enorm.weight",
    "mtp.hidden_norm": ".hnorm.weight",
    "mtp.join": ".eh_proj.weight",
    "final_norm": ".shared_head.norm.weight",
}


@dataclasses.dataclass(frozen=True)
class Family:
    read: Callable[[ConfigReader], ModelConfig]
    names: Names = dataclasses.field(default_factory=dict)  # where they differ from NAMES
    variants: Sequence[Names] = ()  # other names that some checkpoints have for a few of the roles
    published: Names = dataclasses.field(default_factory=dict)  # those of the variants that `save` writes
    quantized: Names = dataclasses.field(default_factory=lambda: single_experts("mlp"))  # and for a quantised model
    prefixes: Sequence[str] = ("model.", "model.language_model.")  # of all names but the head's
    module_prefix: str | None = None  # of transformers' modules, and so of a new adapter, if it is not the first
    refused_by_peft: tuple[str, ...] = ()  # ends of modules' names, which "all-linear" therefore leaves out
    head: str = "lm_head.weight"
    classes: Sequence[str] = ()  # for `architectures`, beside those that are named after the model_type
    own_code: str | None = None  # a module that published configs name in `auto_map`, and that does nothing else
    mtp_is_a_layer: bool = False  # whether the MTP head is stored as one more of the model's layers
    foreign_mtp: str | None = None  # a part of a tensor's name that marks a kind of MTP head that is not implemented

    def scopes(self, scope: WeightScope, published: Published, num_layers: int) -> tuple[WeightScope, WeightScope]:
        """Those of the model and of its MTP head."""
        written = {**self.published, **(self.quantized if published == "quantized" else {})}

        def with_layouts(names: Names, variants: Sequence[Names]) -> WeightScope:
            changes = [written] if published else [{}, *variants, *gguf_names.LAYOUTS]
            return dataclasses.replace(scope, layouts=[{**names, **each} for each in changes])

        names = {**NAMES, **self.names}
        if self.mtp_is_a_layer:
            of_mtp = with_layouts({**names, **_MTP_AS_A_LAYER}, self.variants)
        else:
            others = {role: name for role, name in self.names.items() if role not in MTP_NAMES}
            of_mtp = with_layouts({**MTP_NAMES, **others}, [single_experts("mlp"), self.names, *self.variants])
        of_model = with_layouts(names, self.variants)
        return of_model.under(self.prefixes, "embedding"), of_mtp.under(self._mtp_prefixes(num_layers), "mtp.join")

    def mtp_tensors(self, config: ModelConfig, stored: Collection[str]) -> set[str]:
        prefixes = self._mtp_prefixes(len(config.mixers))
        if self.mtp_is_a_layer:  # without the head's own projection, it is a layer too many
            prefixes = tuple(f"{each}." for each in prefixes if each + _MTP_AS_A_LAYER["mtp.join"] in stored)
        return {name for name in stored if name.startswith(prefixes)}

    def _mtp_prefixes(self, num_layers: int) -> tuple[str, ...]:
        as_a_layer = tuple(name.format(num_layers) for name in self.tensor_names("layers"))
        return as_a_layer if self.mtp_is_a_layer else MTP_PREFIXES

    def tensor_names(self, role: str) -> list[str]:
        return [prefix + {**NAMES, **self.names}[role] for prefix in self.prefixes]

    def unused_tensors(self, config: ModelConfig) -> set[str]:
        """Key and value projections of layers that read another's, and an MTP layer's copies of the model's ends."""
        layers = [name.format(layer) for name in self.tensor_names("layers") for layer in config.borrowing_layers]
        names = [{**NAMES, **self.names}[f"attention.{part}"] for part in ("key", "value", "key_norm")]
        heads = self._mtp_prefixes(len(config.mixers)) * self.mtp_is_a_layer
        copies = {f"{head}.{name}.weight" for head in heads for name in ("embed_tokens", "shared_head.head")}
        return {f"{layer}.{name}" for layer in layers for name in names} | copies

    def is_of_the_decoder(self, tensor: str) -> bool:
        """Such a tensor changes the logits if it has no place. Any other, such as PPO's value head, only reads them."""
        roles = _OUTSIDE_THE_LAYERS & {*NAMES, *self.names} | {"layers"}
        names = [name for role in roles for name in self.tensor_names(role)]
        return tensor.startswith(tuple(name.rpartition(".")[0] + "." for name in [*names, self.head]))
