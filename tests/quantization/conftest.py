import functools

import pytest

from tests import tiny

# Sizes that groups of 32 divide, on meshes too.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
_EXPERTS = {"moe_intermediate_size": 128}
_HYBRID = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_value_heads": 8,
    "num_attention_heads": 8,
}
_SHARED = {"shared_expert_intermediate_size": 256}
_OWN = {
    "qwen3_moe": _EXPERTS,
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _EXPERTS | _SHARED,
    "qwen3_next": _HYBRID | _EXPERTS | _SHARED,
    "granitemoe": {"head_dim": 16},
    "granite_hybrid": {"head_dim": 16, "mamba_n_heads": 4, "shared_intermediate_size": 96},
    "granite_hybrid_moe": {"head_dim": 16, "mamba_n_heads": 4, "shared_intermediate_size": 96},
}
_UNHASHABLE = {"rope_parameters": dict, "mlp_only_layers": list}  # so they are given as tuples


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Like `checkpoint`, in those sizes."""

    @functools.cache
    def build(name, mtp=False, **changes):
        changes |= {key: kind(changes[key]) for key, kind in _UNHASHABLE.items() if key in changes}
        tiny.save_checkpoint(name, folder := tmp_path_factory.mktemp(name), **(SIZES | _OWN.get(name, {}) | changes))
        return tiny.add_mtp_head(folder) if mtp else folder

    return build
