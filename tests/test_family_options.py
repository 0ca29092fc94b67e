"""What is particular to one family: its published layouts, its defaults, and the options that it refuses."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxinfer as ji
from jaxinfer.models.families import read_config
from tests.checkpoint_files import assert_same_model, edit_json
from tests.research.test_lora import logits_of, made_by_peft
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens

TOKENS = random_tokens(2, 30)


def with_tensors(source, folder, edit):
    file = shutil.copytree(source, folder) / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(file)), file, {"format": "pt"})
    return folder


@pytest.mark.filterwarnings("error")
def test_gpt2_without_its_prefix_and_with_its_masks(checkpoint, tmp_path):
    def as_first_published(tensors):
        masks = {f"h.0.attn.{name}": np.ones((1, 1, 4, 4), np.float32) for name in ("bias", "masked_bias")}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks

    model = ji.load(with_tensors(checkpoint("gpt2"), tmp_path / "model", as_first_published))
    assert_same_model(model, ji.load(checkpoint("gpt2")))
    stored = safetensors.numpy.load_file(checkpoint("gpt2") / "model.safetensors")
    np.testing.assert_equal({name: np.asarray(each) for name, each in ji.state_dict(model).items()}, stored)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "targets"),
    [("gpt2", ["wte", "lm_head", "c_attn"]), ("gemma3", ["embed_tokens"]), ("gemma4", "all-linear")],
)
def test_pefts_adapters_reach_what_is_outside_the_layers(checkpoint, tmp_path, name, targets):
    expected = logits_of(made_by_peft(checkpoint(name), tmp_path, target_modules=targets))
    model = ji.load(checkpoint(name), dtype="float32")
    ji.save_adapter(ji.load_adapter(model, tmp_path), tmp_path / "ours")
    stored = [safetensors.numpy.load_file(each / "adapter_model.safetensors") for each in (tmp_path, tmp_path / "ours")]
    assert {name for name in stored[0] if "lora" in name} == {name for name in stored[1] if "lora" in name}
    adapted = ji.with_adapter(model, ji.load_adapter(model, tmp_path / "ours"))
    assert_close(ji.forward(adapted, random_tokens(2, 12)), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "prefix", "others"),
    [
        ("gemma3", "language_model.model.", ["vision_tower.a", "multi_modal_projector.a"]),
        ("gemma4", "model.language_model.", ["model.audio_tower.a", "model.language_model.layers.3.self_attn.k_proj"]),
    ],
)
def test_gemma_inside_an_image_model(checkpoint, tmp_path, name, prefix, others):
    def nested(tensors):
        extra = {f"{other}.weight": np.ones(2, np.float32) for other in others}
        return {prefix + name.removeprefix("model."): tensor for name, tensor in tensors.items()} | extra

    folder = with_tensors(checkpoint(name), tmp_path / "model", nested)
    outer = {
        "model_type": name,
        "architectures": [f"{name.title()}ForConditionalGeneration"],
        "vision_config": {"a": 1},
    }
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text, "boi_token_index": 7}))
    assert_same_model(model := ji.load(folder), ji.load(checkpoint(name)))
    ji.save(model, tmp_path / "saved")
    assert_close(Reference(tmp_path / "saved").logits(TOKENS), Reference(checkpoint(name)).logits(TOKENS), 1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("left_out", [(), ("rope", "sliding", "swiglu")], ids=["whole", "short"])
@pytest.mark.parametrize("name", [*CONFIGS, "phi3-su"])
def test_older_spellings_and_absent_entries_mean_what_they_do_to_transformers(name, left_out):
    """Published configs, Gemma's above all, leave out what transformers would fill in."""
    import transformers

    su = {"head_dim": 8, "rope_scaling": {"type": "su", "short_factor": [1, 2, 3, 4], "long_factor": [2, 3, 4, 5]}}
    whole = CONFIGS.get(name, CONFIGS["phi3"] | su)
    sizes = {key: value for key, value in whole.items() if not key.startswith(left_out)}
    sizes |= {"max_position_embeddings": 8192} if "max_position_embeddings" in sizes else {}
    spelled_out = json.loads(transformers.AutoConfig.for_model(**copy.deepcopy(sizes)).to_json_string())
    ours, theirs = (vars(read_config(each)) for each in (sizes, spelled_out))
    assert [key for key in ours if key != "origin" and ours[key] != theirs[key]] == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "owner/repo--modeling_phi3.Phi3ForCausalLM"}}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "embd_pdrop": 0.1}),
        ("gemma3", {"cache_implementation": "hybrid", "attn_logit_softcapping": None, "_sliding_window_pattern": 6}),
        ("gpt_oss", {"experts_per_token": 3, "initial_context_length": 4096}),
        ("gpt2", {"n_ctx": 300, "task_specific_params": {"text-generation": {}}, "reorder_and_upcast_attn": True}),
        (
            "deepseek_v3",
            {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}, "ep_size": 1, "seq_aux": True},
        ),
        ("glm4_moe_lite", {"topk_method": "noaux_tc", "first_k_dense_replace": 1, "partial_rotary_factor": 1.0}),
        ("mixtral", {"router_jitter_noise": 0.1, "sliding_window": None}),
    ],
)
def test_a_published_entry_that_changes_nothing_loads_quietly(name, entries):
    assert read_config(CONFIGS[name] | entries).mixers == read_config(CONFIGS[name]).mixers


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_mine.Phi3ForCausalLM"}}, "auto_map"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "short_factor must be"),
        ("phi3", {"layer_types": ["full_attention"] * 2}, "layer_types='full_attention'"),
        ("gpt2", {"activation_function": "relu"}, "activation_function='relu'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head, 5, must divide"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ("olmo3", {"sliding_window": None}, "no sliding_window"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"full_attention": 3}}, "full_attention is 3"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "leaves layer 1 no keys"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input=100"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"n_group": 3}, "n_group, 3, must divide"),
        ("deepseek_v3", {"topk_group": 1}, "leave a token its 3 experts"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("gemma4-moe", {"top_k_experts": 9}, "top_k_experts, 9"),
        ("nemotron_h", {"hybrid_override_pattern": "MG"}, "hybrid_override_pattern='G'"),
        ("nemotron_h", {"hybrid_override_pattern": "-E"}, "with Mamba2 or attention among them"),
        ("nemotron_h", {"layers_block_type": ["mamba", "conv"]}, "layers_block_type='conv'"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act='silu'"),
        ("nemotron_h", {"mamba_n_groups": 5}, "n_groups, 5, must divide"),
    ],
)
def test_bad_options_are_named(name, entries, message):
    with pytest.raises(ji.CheckpointError, match=message):
        ji.plan_placement(CONFIGS[name] | entries)


@pytest.mark.parametrize(
    ("preset", "billions"),
    [("gemma-3-12b", 11.8), ("gpt-oss-20b", 20.9), ("GLM-4.7-Flash", 29.9), ("granite-4.0-h-micro", 3.2)],
)
def test_a_preset_has_its_models_size(preset, billions):
    assert round(ji.plan_placement(preset, quantization="none").weight_bytes / 2e9, 1) == billions


@pytest.mark.filterwarnings("error")
def test_nemotron_h_with_the_keys_of_its_published_configs():
    code = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    entries = {"architectures": ["NemotronHForCausalLM"], "auto_map": code, "num_hidden_layers": 4, "expand": 2}
    entries |= {"attention_head_dim": 16, "mamba_num_groups": 3, "mamba_state_dim": 10, "sliding_window": None}
    entries |= {"rms_norm_eps": 0.01, "norm_eps": 0.01, "rope_theta": 10000, "partial_rotary_factor": 1.0}
    entries |= {"time_step_rank": 256, "time_step_limit": [0.0, float("inf")], "num_nextn_predict_layers": 1}
    published, bare = read_config(CONFIGS["nemotron_h"] | entries), read_config(CONFIGS["nemotron_h"])
    assert [published.layer(index) for index in range(4)] == [bare.layer(index) for index in range(4)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pattern", "entries"),
    [
        ("M*-", {"n_routed_experts": 0, "num_experts_per_tok": 0, "moe_intermediate_size": 0, "hidden_act": "relu2"}),
        ("M*E", {"intermediate_size": 0}),
        ("M-", {"num_attention_heads": 0, "num_key_value_heads": 5, "head_dim": 0, "sliding_window": 4}),
        ("*-", {"mamba_num_heads": 0, "mamba_n_groups": 5, "conv_kernel": 0, "mamba_hidden_act": "relu"}),
    ],
)
def test_nemotron_h_passes_over_the_sizes_of_layers_that_it_lacks(pattern, entries):
    config = CONFIGS["nemotron_h"] | {"hybrid_override_pattern": pattern}
    assert read_config(config | entries) == read_config(config)


def test_nemotrons_own_mtp_head_is_left_out_by_name(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("nemotron_h"), tmp_path / "with a head")
    head = {"mtp.layers.0.eh_proj.weight": np.ones((48, 96), np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(file := folder / "model.safetensors") | head, file)
    with pytest.warns(UserWarning, match="left out. This kind of head is not implemented"):
        assert ji.load(folder).mtp is None


def test_a_convolution_of_one_tap_gets_no_cache():
    with pytest.raises(ValueError, match="conv_kernel=1"):
        ji.plan_placement(CONFIGS["nemotron_h"] | {"conv_kernel": 1})


@pytest.mark.slow
def test_layers_of_one_part_are_numbered_as_in_transformers(checkpoint):
    model, reference = ji.load(checkpoint("nemotron_h"), dtype="float32"), Reference(checkpoint("nemotron_h"))
    with reference.torch.no_grad():
        expected = reference.model(reference.torch.tensor(TOKENS).long(), output_hidden_states=True).hidden_states
    assert_close(ji.hidden_states(model, TOKENS), np.stack(expected))
    assert ji.expert_choices(model, TOKENS, layers=[2]).ids.shape == (1, *TOKENS.shape, 3)
    groups = ji.init_cache(model, num_seqs=1, max_model_len=64).groups
    assert {name: list(group.pools) for name, group in groups.items()} == {"recurrent": [0], "full_attention": [1]}


def test_longrope_stops_at_its_trained_length_unless_both_sets_of_factors_agree(checkpoint, tmp_path):
    model, tokens = ji.load(checkpoint("phi3-longrope"), dtype="float32"), random_tokens(1, 310)
    with pytest.raises(ValueError, match="300"):
        ji.forward(model, tokens)
    folder = shutil.copytree(checkpoint("phi3-longrope"), tmp_path / "model")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=rope | {"short_factor": rope["long_factor"]})
    expected = Reference(checkpoint("phi3-longrope")).logits(tokens)
    assert_close(ji.forward(ji.load(folder, dtype="float32"), tokens), expected)


def test_layers_that_share_keys_take_no_memory_and_need_the_tokens(checkpoint):
    model = ji.load(checkpoint("gemma4"), dtype="float32")
    cache = ji.init_cache(model, num_seqs=1, max_model_len=64)
    pools = [array for group in cache.groups.values() for pool in group.pools.values() for array in pool.values()]
    assert len(pools) == 2
    assert ji.plan_placement(CONFIGS["gemma4"], dtype="float32", num_pages=1).page_bytes == sum(x.nbytes for x in pools)
    with pytest.raises(ValueError, match="give them beside inputs_embeds"):
        ji.forward(model, inputs_embeds=np.zeros((1, 3, 48), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "olmo3", "gpt_oss", "gemma4", "gemma4-moe", "deepseek_v3"])
def test_inspection_on_a_mesh(checkpoint, name):
    model = ji.load(checkpoint(name), dtype="float32", mesh=ji.make_mesh(tp=2, dcp=3))
    reference = Reference(checkpoint(name), attn_implementation="eager")
    options = {"output_router_logits": True} if model.config.mixtures else {}
    with reference.torch.no_grad():
        ids = reference.torch.tensor(TOKENS).long()
        expected = reference.model(ids, output_attentions=True, output_hidden_states=True, **options)
    assert_close(ji.hidden_states(model, TOKENS), np.stack(expected.hidden_states))
    assert_close(ji.attention_probs(model, TOKENS), np.stack(expected.attentions))
    if model.config.mixtures and name != "deepseek_v3":  # whose choice is not that of the largest logits
        best = np.argsort(-np.stack(expected.router_logits))[..., :3]
        np.testing.assert_array_equal(ji.expert_choices(model, TOKENS).ids.reshape(best.shape), best)
