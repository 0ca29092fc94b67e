"""The names that GGUF gives the tensors of a layer. They are the same in every family."""

from jaxinfer.models.scope import Interleaved, Names

_DELTA_HEADS = ("delta.query", "delta.key", "delta.value", "delta.gate")
_DELTA_RATES = ("delta.strength", "delta.step")

_NAMES: Names = {
    "mixer_norm": "attn_norm.weight",
    "feed_forward_norm": "ffn_norm.weight",
    **{f"attention.{part}": f"attn_{part[0]}.weight" for part in ("query", "key", "value")},
    **{f"attention.{part}_norm": f"attn_{part[0]}_norm.weight" for part in ("query", "key")},
    "attention.output": "attn_output.weight",
    **{
        f"{role}.{part}": f"ffn_{part}{suffix}.weight"
        for role, suffix in {"mlp": "", "experts": "_exps", "shared": "_shexp"}.items()
        for part in ("gate", "up", "down")
    },
    "router": "ffn_gate_inp.weight",
    "shared_gate": "ffn_gate_inp_shexp.weight",
    **dict.fromkeys(_DELTA_HEADS[:3], "attn_qkv.weight"),
    "delta.gate": "attn_gate.weight",
    "delta.strength": "ssm_beta.weight",
    "delta.step": "ssm_alpha.weight",
    "mamba.input": "ssm_in.weight",
    "mamba.skip": "ssm_d",
    **{
        f"{mixer}.{part}": f"ssm_{name}"
        for mixer in ("delta", "mamba")
        for part, name in {"conv": "conv1d.weight", "norm": "norm.weight", "output": "out.weight"}.items()
    },
    **{f"{mixer}.log_rate": "ssm_a" for mixer in ("delta", "mamba")},
    **{f"{mixer}.step_bias": "ssm_dt.bias" for mixer in ("delta", "mamba")},
}
# Converters of different ages and families fuse different tensors.
_VARIANTS: tuple[Names, ...] = (
    {},
    {
        "feed_forward_norm": "post_attention_norm.weight",
        **dict.fromkeys(["experts.gate", "experts.up"], "ffn_gate_up_exps.weight"),
        **dict.fromkeys(_DELTA_HEADS, "attn_qkv_gate.weight"),
        **dict.fromkeys(_DELTA_RATES, "ssm_beta_alpha.weight"),
    },
    dict.fromkeys(_DELTA_RATES, Interleaved("ssm_ba.weight")),
    dict.fromkeys(_DELTA_RATES, Interleaved("ssm_ba.weight"))
    | dict.fromkeys(_DELTA_HEADS, Interleaved("ssm_in.weight")),
)
LAYOUTS = [{**_NAMES, **variant} for variant in _VARIANTS]
