"""Reads the rotary settings, in the layouts of transformers 4 and 5."""

import functools
import math
from typing import Any

import numpy as np

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_INTEGER
from jaxinfer.models.families.reader import ConfigReader, not_implemented, warn_of_no_effect
from jaxinfer.models.layers import rotary
from jaxinfer.models.layers.rotary import Rotary

FULL, SLIDING = "full_attention", "sliding_attention"  # in layer_types
_TRAINED_LENGTH = "original_max_position_embeddings"


def read_rope(
    reader: ConfigReader,
    head_dim: int,
    *,
    partial: float | None = None,
    theta: float = 10000.0,
    layer_type: str | None = None,
) -> tuple[Rotary, int]:
    """Returns the rotation and the longest sequence. `partial` is the default share of a head that turns, in a family
    that allows one. With a `layer_type`, the settings are those that `split_rope` has put under it."""
    rope = ConfigReader(reader.section("rope_parameters")[layer_type] if layer_type else _flat_settings(reader))
    kind = rope.explicit["rope_type"] = rope.take("rope_type", rope.take("type", "default"))
    max_model_len = reader.count("max_position_embeddings")

    theta = rope.number("rope_theta", theta)
    if theta <= 1:
        raise CheckpointError(f"The config's rope_theta is {theta}; it must be above 1.")
    # Such a rotation pairs the dimensions of the whole head, and its slower pairs stand still.
    turning = rope.number("partial_rotary_factor", 1) if kind == "proportional" else None
    if turning:
        partial = None
    elif partial is None and (kind != "default" or rope.unread().get("partial_rotary_factor") == 1):
        rope.require("partial_rotary_factor", 1)  # in such a family, only the default type passes it over
    dim = int(head_dim * min(2, rope.number("partial_rotary_factor", partial))) if partial else head_dim
    if dim % 2 or not 0 < dim <= head_dim:
        raise CheckpointError(
            f"The config's partial_rotary_factor turns {dim} of {head_dim} dimensions; it must be even."
        )
    frequencies, gain = rotary.base_frequencies(theta, dim), 1.0
    trained = rope.take(_TRAINED_LENGTH, max_model_len)
    trained_length = ConfigReader({_TRAINED_LENGTH: reader.take(_TRAINED_LENGTH, trained)}).count(_TRAINED_LENGTH)
    if kind in ("llama3", "yarn", "longrope"):
        rope.explicit[_TRAINED_LENGTH] = trained_length

    if kind == "linear":
        frequencies = rotary.stretch(frequencies, rope.number("factor"), 1.0)
    elif turning:
        frequencies = frequencies / rope.number("factor", 1) * (np.arange(dim // 2) < turning * dim // 2)
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise CheckpointError(f"The config's high_freq_factor, {high}, must exceed its low_freq_factor, {low}.")
        share = rotary.llama3_share(frequencies, trained_length, low, high)
        frequencies = rotary.stretch(frequencies, rope.number("factor"), share)
    elif kind == "yarn":
        factor = rope.number("factor", max_model_len / trained_length)
        slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        share = rotary.yarn_share(theta, dim, trained_length, slow, fast, rope.flag("truncate", True))
        frequencies, gain = rotary.stretch(frequencies, factor, share), _yarn_gain(rope, factor)
        max_model_len = max(max_model_len, int(min(trained_length * factor, MAX_INTEGER)))
    elif kind == "longrope":
        short, long = (_read_factors(rope, f"{each}_factor", len(frequencies)) for each in ("short", "long"))
        factor = rope.number("factor", max_model_len / trained_length)
        gain = math.sqrt(1 + math.log(max(factor, 1), max(trained_length, 2)))
        frequencies, gain = frequencies / short, rope.number("attention_factor", gain)
        if short != long:  # a longer sequence takes the long factors for all its tokens, and so another cache
            max_model_len = min(max_model_len, trained_length)
    elif kind != "default":
        raise not_implemented("rope_type", kind, "default, linear, llama3, yarn, longrope and proportional")

    for key in ("mrope_section", "mrope_interleaved", "finetuned"):
        rope.take(key)  # for text, the three multimodal axes are equal
    warn_of_no_effect([f"rope_parameters.{key}" for key, value in rope.unread().items() if value != 1])
    if layer_type:
        reader.explicit["rope_parameters"] = reader.explicit["rope_parameters"] | {layer_type: rope.explicit}
    else:
        keys = ["rope_parameters", *["rope_scaling"] * bool(reader.section("rope_scaling"))]
        reader.explicit |= dict.fromkeys(keys, rope.explicit)
    return Rotary(tuple(frequencies.tolist()), gain), max_model_len


def split_rope(reader: ConfigReader, full: dict[str, Any], sliding: dict[str, Any]) -> None:
    """Gives each type of layer settings of its own, with these defaults. `rope_scaling` is only for full attention."""
    by_type = ConfigReader(reader.section("rope_parameters"))
    own_full, own_sliding = by_type.section(FULL), by_type.section(SLIDING)
    reader.put("rope_parameters", by_type.unread() | own_full)
    reader.put("rope_parameters", {FULL: full | _flat_settings(reader), SLIDING: sliding | own_sliding})
    for key in ("rope_scaling", "rope_theta"):
        reader.explicit.pop(key, None)


def _flat_settings(reader: ConfigReader) -> dict[str, Any]:
    outer = {key: value for key in ("rope_theta", "partial_rotary_factor") if (value := reader.take(key)) is not None}
    current, legacy = reader.section("rope_parameters"), reader.section("rope_scaling")
    if legacy:  # often added by hand, to extend the context
        current = {key: value for key, value in current.items() if key in ("rope_theta", "partial_rotary_factor")}
    return outer | current | legacy


def _read_factors(rope: ConfigReader, key: str, count: int) -> list[float]:
    factors = rope.take(key)
    if not isinstance(factors, list | tuple) or len(factors) != count:
        raise CheckpointError(f"The config's {key} must be a list of {count} numbers, one for each rotary frequency.")
    return [ConfigReader({key: factor}).number(key) for factor in factors]


def _yarn_gain(rope: ConfigReader, factor: float) -> float:
    gain = functools.partial(rotary.yarn_gain, factor)
    over, under = (rope.take(key) and rope.number(key) for key in ("mscale", "mscale_all_dim"))
    usual = gain(over) / gain(under) if over and under else gain(1)
    # `attn_factor` multiplies the gain, as in vLLM. transformers passes it over, so a saved config has the product.
    factors = ConfigReader({"attn_factor": rope.take("attn_factor")})
    rope.explicit.pop("attn_factor", None)
    return rope.number("attention_factor", usual * factors.number("attn_factor", 1))
