"""gpt-oss: a window in every other layer, attention sinks, and experts with biases and a clamped SwiGLU."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import read_attention, read_decoder, read_moe, read_window, some_sliding
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.moe import ClampedSwiGLU
from jaxinfer.models.scope import Transposed

_NAMES = {
    "attention.sinks": "self_attn.sinks",
    "router": "mlp.router.weight",
    "experts.gate_up": Transposed("mlp.experts.gate_up_proj"),
    "experts.down": Transposed("mlp.experts.down_proj"),
}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(reader: ConfigReader) -> ModelConfig:
    reader.assume(rms_norm_eps=1e-5, rope_parameters=_ROPE)
    reader.passes_over("initial_context_length")  # the rotary settings have it too
    bias, window = reader.flag("attention_bias", True), read_window(reader, 128)
    attention, max_model_len = read_attention(
        reader, head_dim=64, theta=1.5e5, qkv_bias=bias, output_bias=bias, sinks=True, window=window
    )
    mixers = some_sliding(reader, attention, [True, False])
    activation = ClampedSwiGLU(reader.number("swiglu_alpha", 1.702), reader.number("swiglu_limit", 7.0))
    moe = read_moe(reader, "num_local_experts", "intermediate_size", activation=activation, bias=True)
    reader.restates("experts_per_token", moe.top_k)
    return read_decoder(reader, "gpt_oss", mixers, max_model_len, feed_forwards=[moe] * len(mixers))


GPT_OSS = Family(read, _NAMES, quantized={})
