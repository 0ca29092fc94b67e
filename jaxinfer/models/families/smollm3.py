"""SmolLM3: Llama, with no rotary embedding in every fourth layer."""

import dataclasses
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    count_layers,
    read_attention,
    read_decoder,
    read_mlp,
    read_window,
    some_sliding,
)
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.rotary import Rotary


def read(reader: ConfigReader) -> ModelConfig:
    reader.assume(tie_word_embeddings=True)
    reader.passes_over("max_window_layers")
    count, interval = count_layers(reader), reader.count("no_rope_layer_interval", 4)
    # Despite the entry's name, 1 marks a layer that has the rotary embedding.
    rotates = reader.items("no_rope_layers", int) or [(layer + 1) % interval for layer in range(count)]
    if len(rotates) < count:
        raise CheckpointError(
            f"The config's no_rope_layers has {len(rotates)} entries, and its num_hidden_layers is {count}."
        )
    bias, window = reader.flag("attention_bias"), read_window(reader)
    slides = reader.flag("use_sliding_window") and window is not None
    attention, max_model_len = read_attention(reader, theta=2e6, qkv_bias=bias, output_bias=bias, window=window)
    rotating: Any = some_sliding(reader, attention, [slides and not each for each in rotates])
    mixers = tuple(
        mixer if rotates[layer] else dataclasses.replace(mixer, rotary=Rotary(()))
        for layer, mixer in enumerate(rotating)
    )
    mlp = read_mlp(reader, bias=reader.flag("mlp_bias"))
    return read_decoder(reader, "smollm3", mixers, max_model_len, feed_forwards=[mlp] * count)


SMOLLM3 = Family(read)
