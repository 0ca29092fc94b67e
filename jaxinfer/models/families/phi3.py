"""Phi-3, 3.5 and 4: Llama's layers with fused projections, and often a window or LongRoPE."""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import attention_everywhere, read_attention, read_decoder, read_window
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader

_NAMES = {
    **dict.fromkeys(["attention.query", "attention.key", "attention.value"], "self_attn.qkv_proj.weight"),
    **dict.fromkeys(["mlp.gate", "mlp.up"], "mlp.gate_up_proj.weight"),
}


def read(reader: ConfigReader) -> ModelConfig:
    reader.assume(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    reader.count("original_max_position_embeddings")
    reader.passes_over("embd_pdrop", "resid_pdrop")
    for key in ("full_attn_mod", "interpolate_factor"):
        reader.restates(key, 1)
    for key in ("rope_parameters", "rope_scaling"):
        rope = reader.section(key)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
            reader.put(key, rope | {"rope_type": "longrope", "type": "longrope"})
    attention, max_model_len = read_attention(reader, partial_rotary=1.0, window=read_window(reader))
    return read_decoder(reader, "phi3", attention_everywhere(reader, attention), max_model_len)


PHI3 = Family(read, _NAMES, own_code="modeling_phi3")
