"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    attention_everywhere,
    read_attention,
    read_decoder,
    read_moe,
    read_window,
    some_sliding,
)
from jaxinfer.models.families.family import Family, fused_experts
from jaxinfer.models.families.reader import ConfigReader

_EXPERTS = "block_sparse_moe"
_NAMES = {
    "router": f"{_EXPERTS}.gate.weight",
    **{f"experts.{part}": f"{_EXPERTS}.experts.{{}}.w{n}.weight" for n, part in enumerate(("gate", "down", "up"), 1)},
}
_VARIANTS = [fused_experts(_EXPERTS), {"router": "mlp.gate.weight", **fused_experts("mlp")}]


def read_mistral(reader: ConfigReader) -> ModelConfig:
    """The window covers every layer, unless `layer_types` says otherwise, as Ministral's does."""
    attention, max_model_len = read_attention(reader, window=read_window(reader, 4096))
    if not reader.items("layer_types", str):  # even a null one makes transformers choose Ministral
        reader.explicit.pop("layer_types", None)
    return read_decoder(reader, "mistral", some_sliding(reader, attention, [bool(attention.window)]), max_model_len)


def read_mixtral(reader: ConfigReader) -> ModelConfig:
    reader.assume(rms_norm_eps=1e-5)
    reader.passes_over("router_jitter_noise")  # only in training
    attention, max_model_len = read_attention(reader, theta=1e6, window=read_window(reader))
    mixers, moe = attention_everywhere(reader, attention), read_moe(reader, "num_local_experts", "intermediate_size")
    return read_decoder(reader, "mixtral", mixers, max_model_len, feed_forwards=[moe] * len(mixers))


MISTRAL = Family(read_mistral, classes=["MistralForCausalLM", "MinistralForCausalLM"])
MIXTRAL = Family(read_mixtral, _NAMES, _VARIANTS, quantized={})
