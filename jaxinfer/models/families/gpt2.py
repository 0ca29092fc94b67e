"""GPT-2: learned positions, LayerNorm, a bias on everything, and an MLP with no gate."""

from jaxinfer.core.limits import MAX_HEADS, MAX_LAYERS, MAX_TOKENS
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import check_divides, read_stop_tokens
from jaxinfer.models.families.family import Family
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers.attention import AttentionConfig
from jaxinfer.models.layers.mlp import MLPConfig
from jaxinfer.models.layers.norm import LayerNormConfig
from jaxinfer.models.layers.rotary import Rotary
from jaxinfer.models.scope import Transposed

_NAMES = {
    "embedding": "wte.weight",
    "position_embedding": "wpe.weight",
    "layers": "h.{}",
    "final_norm": "ln_f.weight",
    "mixer_norm": "ln_1.weight",
    "feed_forward_norm": "ln_2.weight",
    **{f"attention.{part}": Transposed("attn.c_attn.weight") for part in ("query", "key", "value")},
    "attention.output": Transposed("attn.c_proj.weight"),
    "mlp.up": Transposed("mlp.c_fc.weight"),
    "mlp.down": Transposed("mlp.c_proj.weight"),
}
_SPELLINGS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# For training, for the classifier's head, or for an order of operations that gives the same result.
_PASSED_OVER = (
    *("attn_pdrop", "embd_pdrop", "resid_pdrop", "n_ctx", "reorder_and_upcast_attn", "task_specific_params"),
    *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
    *("n_special", "predict_special_tokens", "output_past"),
)


def read(reader: ConfigReader) -> ModelConfig:
    for other, key in _SPELLINGS.items():
        reader.rename(other, key)
    reader.passes_over(*_PASSED_OVER)
    reader.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    reader.require("add_cross_attention", False)
    hidden, heads = reader.count("n_embd", 768), reader.count("n_head", 12, maximum=MAX_HEADS)
    check_divides("n_head", heads, "n_embd", hidden)
    layers = range(1, reader.count("n_layer", 12, maximum=MAX_LAYERS) + 1)
    scale = (hidden // heads) ** -0.5 if reader.flag("scale_attn_weights", True) else 1.0
    scales = [scale / layer if reader.flag("scale_attn_by_inverse_layer_idx") else scale for layer in layers]
    mlp = MLPConfig(reader.count("n_inner", 4 * hidden), bias=True, activation="gelu_tanh", gated=False)
    return ModelConfig(
        family="gpt2",
        vocab_size=reader.count("vocab_size", 50257),
        hidden_size=hidden,
        max_model_len=reader.count("n_positions", 1024, maximum=MAX_TOKENS),
        mixers=tuple(
            AttentionConfig(heads, heads, hidden // heads, Rotary(()), each, qkv_bias=True, output_bias=True)
            for each in scales
        ),
        feed_forwards=(mlp,) * len(layers),
        norm=LayerNormConfig(reader.number("layer_norm_epsilon", 1e-5)),
        tied_head=reader.flag("tie_word_embeddings", True),
        learned_positions=True,
        stop_token_ids=read_stop_tokens(reader),
    )


GPT2 = Family(read, _NAMES, prefixes=("transformer.", ""), classes=["GPT2LMHeadModel"])
