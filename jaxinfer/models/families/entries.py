"""Typed access to config.json that keeps track of what was read, so that no option is passed over in silence."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from jaxinfer.quoting import quoted
from jaxinfer.validation import is_integer

# Options that change what a model computes, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "mlp_only_layers": ([],),
    **dict.fromkeys(
        ["embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"], (1,)
    ),
    **dict.fromkeys(
        [
            *("add_cross_attention", "alibi", "attention_bias", "attention_chunk_size", "attention_multiplier"),
            *("attn_logit_softcapping", "attn_output_gate", "clip_qkv", "compression_config"),
            *("dual_chunk_attention_config", "final_logit_softcapping", "is_encoder_decoder", "mlp_bias"),
            *("no_rope_layers", "num_experts", "num_local_experts", "per_layer_config", "pruned_heads"),
            *("rope_interleaved", "scale_depth", "sliding_window"),
            *("use_bidirectional_attention", "use_mrope", "use_qk_norm", "use_sliding_window"),
        ],
        (False, {}, []),
    ),
}

# Entries that have no bearing on generating text: training, bookkeeping and images.
_IRRELEVANT = {
    *("attention_dropout", "bos_token_id", "chunk_size_feed_forward", "dtype", "finetuning_task", "id2label"),
    *("gradient_checkpointing", "image_token_id", "initializer_range", "is_decoder", "is_llama_config", "label2id"),
    *("language_model_only", "model_name", "mtp_use_dedicated_embeddings"),
    *("output_attentions", "output_hidden_states", "pad_token_id", "pretraining_tp", "problem_type", "return_dict"),
    *("output_router_logits", "router_aux_loss_coef"),
    *("torch_dtype", "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version"),
    *("use_cache", "video_token_id", "vision_config", "vision_end_token_id", "vision_start_token_id"),
}


class Entries:
    """A null value counts as an absent one."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in raw.items() if value is not None}
        self._read: set[str] = set()

    def take(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        self._expect(key, value, is_integer(value) and value > 0, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.take(key, default)
        is_number = is_integer(value) or isinstance(value, float)
        self._expect(key, value, is_number and 0 < value < math.inf, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.take(key, default)
        self._expect(key, value, isinstance(value, bool), "true or false")
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        """A list, of which a lone value is the short form."""
        value = self.take(key, [])
        values = list(value) if isinstance(value, list | tuple) else [value]
        self._expect(key, value, all(type(item) is kind for item in values), f"a list of {kind.__name__}")
        return values

    def section(self, key: str) -> dict[str, Any]:
        value = self.take(key, {})
        self._expect(key, value, isinstance(value, Mapping), "an object")
        return {name: item for name, item in value.items() if item is not None}

    def lift(self, key: str) -> None:
        """Moves a section's entries to the top level, where they give way to those already there."""
        self._values = self.section(key) | self._values

    def require(self, key: str, *implemented: Any) -> None:
        value = self.take(key)
        if value is not None and value not in implemented:
            raise not_implemented(key, value, implemented[0])

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._read}

    def account_for_the_rest(self) -> None:
        for key in sorted(self.unread().keys() & _NEUTRAL.keys()):
            self.require(key, *_NEUTRAL[key])
        unknown = [key for key in self.unread() if key not in _IRRELEVANT and not key.startswith("_")]
        if unknown:
            warnings.warn(
                f"The config has entries that jaxinfer does not know, and they have no effect: {', '.join(unknown)}.",
                stacklevel=4,
            )

    @staticmethod
    def _expect(key: str, value: Any, holds: bool, what: str) -> None:
        if not holds:
            found = "is missing" if value is None else f"is {quoted(value)}"
            raise ValueError(f"The config's {key} {found}; it must be {what}.")


def not_implemented(key: str, value: Any, implemented: Any = None) -> ValueError:
    shown = repr(value) if len(repr(value)) < 80 else repr(value)[:77] + "..."
    way_out = f"jaxinfer implements {implemented}" if implemented else "use a checkpoint without it"
    return ValueError(f"The config option {key}={shown} is not implemented; {way_out}.")
