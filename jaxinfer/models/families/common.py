"""The entries of config.json that every family spells alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS
from jaxinfer.core.validation import is_integer
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.reader import ConfigReader, not_implemented
from jaxinfer.models.families.rope import FULL, SLIDING, read_rope
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.norm import NormConfig


def read_attention(
    reader: ConfigReader,
    *,
    head_dim: int | None = None,
    partial_rotary: float | None = None,
    theta: float = 10000.0,
    layer_type: str | None = None,
    scale: float | None = None,
    **features: Any,
) -> tuple[AttentionConfig, int]:
    """Returns the attention and the longest sequence. `head_dim` and `theta` are the family's defaults."""
    heads = reader.count("num_attention_heads", maximum=MAX_HEADS)
    kv_heads = reader.count("num_key_value_heads", heads)
    check_divides("num_key_value_heads", kv_heads, "num_attention_heads", heads)
    head_dim = reader.count("head_dim", head_dim or reader.count("hidden_size") // heads, maximum=MAX_HEADS)
    rotary, max_model_len = read_rope(reader, head_dim, partial=partial_rotary, theta=theta, layer_type=layer_type)
    attention = AttentionConfig(heads, kv_heads, head_dim, rotary, scale or head_dim**-0.5, **features)
    for key in ("use_qk_norm", "qk_norm"):
        reader.restates(key, attention.qk_norm)
    for key in ("attention_bias", "qkv_bias"):
        reader.restates(key, attention.qkv_bias)
    reader.restates("attn_output_gate", attention.gated)
    reader.restates("attention_multiplier", attention.scale)
    _refuse_windows(reader, max_model_len)
    return attention, max_model_len


def read_window(reader: ConfigReader, default: int | None = None) -> int | None:
    """Read it before the attention, which refuses a window that is left over."""
    return reader.count_or_none("sliding_window", default)


def read_switched_window(reader: ConfigReader, default: int | None = None) -> int | None:
    """For a family in which it applies only under `use_sliding_window`."""
    reader.take("sliding_window")
    return read_window(reader, default) if reader.flag("use_sliding_window") else None


def _refuse_windows(reader: ConfigReader, max_model_len: int) -> None:
    """Where `layer_types` is absent, transformers' cache keeps only a window, in any family that is given one."""
    unread = reader.unread()
    for key in sorted(unread.keys() & {"sliding_window", "attention_chunk_size"}):
        size = reader.take(key)
        is_off = (
            not size
            or "layer_types" in unread
            or (key == "sliding_window" and unread.get("use_sliding_window") is False)
        )
        if not is_off and not (is_integer(size) and size >= max_model_len):
            raise not_implemented(key, size)
        reader.explicit[key] = None


def count_layers(reader: ConfigReader) -> int:
    return reader.count("num_hidden_layers", maximum=MAX_LAYERS)


def check_divides(part_name: str, part: int, whole_name: str, whole: int) -> None:
    if whole % part:
        raise CheckpointError(f"The config's {part_name}, {part}, must divide its {whole_name}, {whole}.")


def read_mixers(
    reader: ConfigReader, mixers: dict[str, MixerConfig], pattern: Sequence[str]
) -> tuple[MixerConfig, ...]:
    """Each layer's mixer, from `layer_types` or else by repeating `pattern`."""
    count = count_layers(reader)
    kinds = reader.items("layer_types", str) or [pattern[layer % len(pattern)] for layer in range(count)]
    if len(kinds) != count:
        raise CheckpointError(
            f"The config's layer_types has {len(kinds)} entries, and its num_hidden_layers is {count}."
        )
    for kind in kinds:
        if kind == SLIDING and kind not in mixers:
            raise CheckpointError(f"The config calls for layers of {SLIDING}, and no sliding_window is in effect.")
        if kind not in mixers:
            raise not_implemented("layer_types", kind, " and ".join(mixers))
    return tuple(mixers[kind] for kind in kinds)


def read_mlp(reader: ConfigReader, *, bias: bool = False) -> MLPConfig:
    return MLPConfig(reader.count("intermediate_size"), bias)


def read_moe(
    reader: ConfigReader, count_key: str, size_key: str, top_k_key: str = "num_experts_per_tok", **features: Any
) -> MoEConfig:
    for other in sorted({"num_experts", "num_local_experts"} - {count_key}):
        reader.rename(other, count_key)
    num_experts, top_k = reader.count(count_key, maximum=MAX_EXPERTS), reader.count(top_k_key)
    if top_k > num_experts:
        raise CheckpointError(f"The config's {top_k_key}, {top_k}, is more than its {num_experts} experts.")
    return MoEConfig(num_experts, top_k, reader.count(size_key), **features)


def read_decoder(
    reader: ConfigReader,
    family: str,
    mixers: Sequence[MixerConfig | None],
    max_model_len: int,
    *,
    feed_forwards: Sequence[MLPConfig | MoEConfig | None] | None = None,
    norm_offset: float = 0.0,
) -> ModelConfig:
    return ModelConfig(
        family=family,
        vocab_size=reader.count("vocab_size"),
        hidden_size=reader.count("hidden_size"),
        max_model_len=max_model_len,
        mixers=tuple(mixer and _without_idle_window(mixer, max_model_len) for mixer in mixers),
        feed_forwards=tuple(feed_forwards or [read_mlp(reader)] * len(mixers)),
        norm=NormConfig(reader.number("rms_norm_eps", 1e-6), norm_offset),
        tied_head=reader.flag("tie_word_embeddings"),
        stop_token_ids=read_stop_tokens(reader),
    )


def read_stop_tokens(reader: ConfigReader) -> tuple[int, ...]:
    return tuple(sorted(set(reader.items("eos_token_id", int))))


def _without_idle_window(mixer: MixerConfig, max_model_len: int) -> MixerConfig:
    """A window that holds the longest sequence becomes full attention, whose tokens DCP can split."""
    is_idle = isinstance(mixer, AttentionConfig) and (mixer.window or 0) >= max_model_len
    return dataclasses.replace(mixer, window=None) if is_idle else mixer  # type: ignore[type-var]


def attention_everywhere(reader: ConfigReader, attention: AttentionConfig) -> tuple[MixerConfig, ...]:
    kind = SLIDING if attention.window else FULL
    return read_mixers(reader, {kind: attention}, [kind])


def some_sliding(
    reader: ConfigReader, attention: AttentionConfig, slides: Sequence[bool], *, own_rope: bool = False
) -> tuple[MixerConfig, ...]:
    """The window applies where `layer_types` says so, or else where the repeating pattern `slides` does.

    With `own_rope`, those layers have the rotary settings that `split_rope` gave them.
    """
    kinds: dict[str, MixerConfig] = {FULL: dataclasses.replace(attention, window=None)}
    if attention.window:
        rotary = read_rope(reader, attention.head_dim, layer_type=SLIDING)[0] if own_rope else attention.rotary
        kinds[SLIDING] = dataclasses.replace(attention, rotary=rotary)
    return read_mixers(reader, kinds, [SLIDING if each else FULL for each in slides])
