"""Typed access to config.json that keeps track of what was read, so that no option is passed over in silence."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_INTEGER
from jaxinfer.core.quoting import listed, quoted
from jaxinfer.core.validation import is_integer
from jaxinfer.core.warning import warn

# Options that transformers reads for every family, with the values at which they change nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    **dict.fromkeys(["compression_config", "is_encoder_decoder", "per_layer_config"], (False, {}, [])),
}

# Options of other families, and of generation. At these values they say nothing, and at others they get a warning.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"], 1),
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p"], 1),
    "max_length": 20,
}

# Older checkpoints have these in config.json, and newer ones in generation_config.json.
SAMPLING_KEYS = (
    *("do_sample", "max_new_tokens", "stop_strings", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("temperature", "top_k", "top_p", "min_p"),
)

OF_OTHER_MEDIA = (
    *("vision_config", "audio_config", "language_model_only", "mm_tokens_per_image", "vision_soft_tokens_per_image"),
    *(
        f"{name}_token_{kind}"
        for name in ("image", "video", "audio", "boi", "eoi", "boa", "eoa")
        for kind in ("id", "index")
    ),
    *("vision_start_token_id", "vision_end_token_id"),
)

# Entries that have no bearing on generating text: training, bookkeeping and images.
_IRRELEVANT = {
    *("attention_dropout", "bos_token_id", "chunk_size_feed_forward", "dtype", "finetuning_task", "id2label"),
    *("gradient_checkpointing", "initializer_range", "is_decoder", "is_llama_config", "label2id"),
    *("model_name", "mtp_use_dedicated_embeddings"),
    *("output_attentions", "output_hidden_states", "pad_token_id", "pretraining_tp", "problem_type", "return_dict"),
    *("output_router_logits", "router_aux_loss_coef"),
    *(
        "torch_dtype",
        "transformers.js_config",
        "transformers_weights",
        "transformers_version",
        "unsloth_fixed",
        "unsloth_version",
    ),
    *("cache_implementation", *OF_OTHER_MEDIA),
    "use_cache",
}


class ConfigReader:
    """A null value counts as an absent one.

    `explicit` is the config as it was understood, with the defaults that were used and one spelling for each entry.
    `save` writes that, so that it means the same to a reader with other defaults.
    """

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.explicit = dict(raw)
        self._values = {key: value for key, value in raw.items() if value is not None}
        self._read: set[str] = set()
        self._contradicted: set[str] = set()

    def take(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def passes_over(self, *keys: str) -> None:
        """For entries that do not bear on the result. transformers may refuse a null in one, so that is not saved."""
        for key in keys:
            if self.take(key) is None:
                self.explicit.pop(key, None)

    def assume(self, **defaults: Any) -> None:
        """A family's own defaults, for entries that shared code reads."""
        self._values = defaults | self._values

    def put(self, key: str, value: Any) -> None:
        """Respells an entry, for what reads it later and for `save`."""
        self._values[key] = self.explicit[key] = value

    def count(self, key: str, default: int | None = None, *, maximum: int = MAX_INTEGER, zero: bool = False) -> int:
        value = self.take(key, default)
        self._expect(key, value, is_integer(value) and value + zero > 0, "0 or " * zero + "a positive integer")
        self._expect(key, value, value <= maximum, f"at most {maximum:,}, which is the limit")
        self.explicit[key] = int(value)
        return int(value)

    def count_or_none(self, key: str, default: int | None) -> int | None:
        """For an entry whose null turns something off, and so does not count as absent."""
        if self.take(key) is None and (default is None or key in self.explicit):
            return None
        return self.count(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.take(key, default)
        is_number = is_integer(value) or isinstance(value, float)
        self._expect(key, value, is_number and 0 < value <= sys.float_info.max, "a positive number")
        self.explicit[key] = float(value)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.take(key, default)
        self._expect(key, value, isinstance(value, bool), "true or false")
        self.explicit[key] = value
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
        self.explicit = dict(self.take(key, {})) | self.explicit | self._values

    def rename(self, other: str, key: str) -> None:
        """For an entry with two spellings. `key` wins."""
        self.explicit.pop(other, None)
        if other in self._values:
            self.explicit[key] = self._values.setdefault(key, self._values.pop(other))

    def require(self, key: str, *implemented: Any) -> None:
        """For an option that the family reads in transformers."""
        value = self.take(key)
        if value is not None and value not in implemented:
            raise not_implemented(key, value, implemented[0])
        if value is None and None not in implemented:
            self.explicit.pop(key, None)

    def restates(self, key: str, *always: Any) -> None:
        """For an entry that the family never reads, and that may say what it always does."""
        if self.take(key) not in (None, *always):
            self._contradicted.add(key)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._read}

    def account_for_the_rest(self) -> None:
        for key in sorted(_REFUSED.keys() - self._read):
            self.require(key, *_REFUSED[key])
        self._read.update(_IRRELEVANT, SAMPLING_KEYS)
        unknown = [key for key, value in self.unread().items() if value not in (_NEUTRAL.get(key, False), {}, [])]
        warn_of_no_effect([*sorted(self._contradicted), *(key for key in unknown if not str(key).startswith("_"))])

    @staticmethod
    def _expect(key: str, value: Any, holds: bool, what: str) -> None:
        if not holds:
            found = "is missing" if value is None else f"is {quoted(value)}"
            raise CheckpointError(f"The config's {key} {found}; it must be {what}.")


def warn_of_no_effect(keys: Sequence[str]) -> None:
    if keys:
        warn(f"The config has entries that have no effect on this kind of model: {listed(keys)}.")


def not_implemented(key: str, value: Any, implemented: Any = None) -> CheckpointError:
    way_out = f"jaxinfer implements {implemented}" if implemented else "use a checkpoint without it"
    return CheckpointError(f"The config option {key}={quoted(value)} is not implemented; {way_out}.")
