"""Adapters against PEFT, in both directions."""

import itertools
import json
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import jaxinfer as ji
from tests import tiny
from tests.checkpoint_files import assert_same_model, edit_json, halved
from tests.research.adapters import trained
from tests.test_overlapping_saves import moments, stopping

TOKENS = tiny.random_tokens(2, 12)
IDS = torch.tensor(TOKENS).long()
QUERY = "model.layers.0.self_attn.q_proj"
PLAIN = {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]}
CASES = {
    "plain": ("llama3-rope", PLAIN),
    "rslora": ("qwen3", PLAIN | {"use_rslora": True}),
    "patterns": ("qwen3", PLAIN | {"rank_pattern": {"v_proj": 2, r"1\.mlp.*": 6}, "alpha_pattern": {"o_proj": 3}}),
    "saved": ("qwen2", PLAIN | {"modules_to_save": ["lm_head", "k_proj", "input_layernorm"]}),
    "saved-tied": ("llama", PLAIN | {"modules_to_save": ["embed_tokens"]}),
    "saved-twice": ("qwen2", PLAIN | {"modules_to_save": ["embed_tokens", "lm_head"], "save_embedding_layers": True}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "hybrid": ("qwen3_5", {"target_modules": "all-linear"}),
    "interleaved": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "k_proj"]}),
    "mamba": ("granite_hybrid", {"target_modules": ["in_proj", "input_linear", "output_linear"]}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def made_by_peft(base, folder, save_embedding_layers="auto", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(
        base if isinstance(base, torch.nn.Module) else tiny.Reference(base).model, config
    ).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 1 + torch.rand_like(weight)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model


def logits_of(model):
    return model(IDS).logits.detach().numpy()


def read_by_peft(base, folder):
    return peft.PeftModel.from_pretrained(tiny.Reference(base).model, folder)


@pytest.fixture(scope="module")
def llama(checkpoint):
    return ji.load(checkpoint("llama"), dtype="float32")


@pytest.mark.slow_except("patterns", "saved", "ends", "saved-tied", "saved-twice", "interleaved")
@pytest.mark.parametrize("case", CASES)
def test_pefts_adapter_gives_pefts_logits_and_goes_back(checkpoint, tmp_path, case):
    name, options = CASES[case]
    expected = logits_of(made_by_peft(base := checkpoint(name), tmp_path / "theirs", **options))
    model = ji.load(base, dtype="float32")
    adapter = ji.load_adapter(model, tmp_path / "theirs")
    assert np.abs(ji.forward(model, TOKENS) - expected).max() > 0.1 and bool(adapter.saved) == ("saved" in case)
    tiny.assert_close(ji.forward(ji.with_adapter(model, adapter), TOKENS), expected)
    ji.save(ji.merge_adapter(model, adapter), tmp_path / "merged")
    tiny.assert_close(tiny.Reference(tmp_path / "merged").logits(TOKENS), expected)
    ji.save_adapter(adapter, tmp_path / "ours")
    tiny.assert_close(logits_of(read_by_peft(base, tmp_path / "ours")), expected)
    assert_same_model(ji.load_adapter(model, tmp_path / "ours"), adapter)


@pytest.mark.slow_except("llama-sizes0")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("llama", {}), ("qwen3_moe", {}), ("qwen3_5_moe", {"dp": 2, "ep": 2, "dcp": 2}), ("qwen3_next", {"tp": 2})],
)
def test_a_new_adapters_gradient_is_pefts(checkpoint, tmp_path, name, sizes):
    model = ji.load(checkpoint(name), dtype="float32", mesh=ji.make_mesh(**sizes) if sizes else None)
    ji.save_adapter(adapter := trained(model), tmp_path / "adapter")
    reference = peft.PeftModel.from_pretrained(
        tiny.Reference(checkpoint(name)).model, tmp_path / "adapter", is_trainable=True
    )
    reference(IDS, labels=IDS).loss.backward()
    loss = jax.grad(lambda adapter, model: -ji.token_logprobs(ji.with_adapter(model, adapter), TOKENS)[:, 1:].mean())
    gradients = jax.jit(loss)(adapter, model).factors
    assert 2 * len(gradients) == sum(each.requires_grad for each in reference.parameters())
    for module, factors in gradients.items():
        for letter, got in zip("AB", factors, strict=True):
            expected = reference.get_parameter(f"base_model.model.{module}.lora_{letter}.default.weight").grad
            tiny.assert_close(np.ravel(got), expected.ravel())


def test_a_new_adapter_changes_nothing_and_has_its_targets(llama):
    adapter = ji.init_lora(llama, rank=3, targets=["q_proj", "embed_tokens", r".*1\.mlp\.up.*"])
    modules = [QUERY, QUERY.replace("0", "1"), "model.embed_tokens", "model.layers.1.mlp.up_proj"]
    assert sorted(adapter.factors) == sorted(modules) and len(ji.init_lora(llama).factors) == 14
    assert len(ji.init_lora(llama, targets=["all-linear", "lm_head"]).factors) == 15
    assert [each.shape for each in adapter.factors[QUERY]] == [(3, 48), (96, 3)]
    assert all(np.any(a) != np.any(b) for a, b in adapter.factors.values())
    adapted = ji.with_adapter(llama, adapter)
    np.testing.assert_allclose(ji.forward(adapted, TOKENS), ji.forward(llama, TOKENS), atol=1e-6)
    assert adapted.num_parameters == llama.num_parameters and "with an adapter" in repr(adapted)


@pytest.mark.slow_except("int4")
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_over_quantized_weights_and_through_quantize_and_reshard(llama, kind):
    adapter, small = trained(llama, targets=["k_proj", "down_proj", "lm_head"]), ji.quantize(llama, kind)
    wide = ji.quantize(small, "none")
    expected = ji.forward(ji.merge_adapter(wide, adapter), TOKENS)
    moved = ji.reshard(
        ji.quantize(ji.with_adapter(llama, adapter), kind), ji.make_mesh(tp=2) if kind == "int8" else None
    )
    for model in (ji.with_adapter(small, adapter), moved, ji.merge_adapter(small, adapter)):
        assert model.config.quantization == kind
        tiny.assert_close(ji.forward(model, TOKENS), expected)
    loss = jax.jit(jax.grad(lambda adapter, model: ji.token_logprobs(ji.with_adapter(model, adapter), TOKENS).sum()))
    jax.tree.map(lambda a, b: tiny.assert_close(np.ravel(a), np.ravel(b)), loss(adapter, small), loss(adapter, wide))


def test_an_adapter_of_an_image_model_loads_for_its_text(llama, tmp_path):
    ji.save_adapter(adapter := trained(llama), tmp_path)
    tensors = safetensors.numpy.load_file(file := tmp_path / "adapter_model.safetensors")
    tensors = {name.replace("model.layers", "model.language_model.layers"): each for name, each in tensors.items()}
    safetensors.numpy.save_file(tensors | {"base_model.model.model.visual.qkv.lora_A.weight": np.ones((4, 4))}, file)
    with pytest.warns(UserWarning, match="also adapts an image encoder"):
        assert_same_model(ji.load_adapter(llama, tmp_path).factors, adapter.factors)


@pytest.mark.slow
def test_an_adapter_of_an_image_model_goes_back_to_its_class(checkpoint, tmp_path):
    def base():
        return transformers.Qwen3_5ForConditionalGeneration.from_pretrained(checkpoint("qwen3_5"), dtype=torch.float32)

    options = {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["k_proj"], "alpha_pattern": {"q_proj": 7}}
    expected = logits_of(made_by_peft(base(), tmp_path / "theirs", **options))
    ji.save_adapter(ji.load_adapter(ji.load(checkpoint("qwen3_5")), tmp_path / "theirs"), tmp_path / "ours")
    tiny.assert_close(logits_of(peft.PeftModel.from_pretrained(base(), tmp_path / "ours")), expected)


@pytest.mark.parametrize("name", ["llama", "qwen3"])  # tied and not
def test_pefts_copy_of_an_adapted_head_counts_if_it_is_more_than_rounded(checkpoint, tmp_path, name):
    base, options = checkpoint(name), {"target_modules": ["q_proj", "lm_head"]}
    models = [model := ji.load(base, dtype="float32"), ji.quantize(model, "int8")]
    made_by_peft(tiny.Reference(base).model.bfloat16().float(), tmp_path / "rounded", **options)
    assert not any(ji.load_adapter(each, tmp_path / "rounded").saved for each in models)
    edited = tiny.Reference(base).model
    edited.lm_head.weight.data[TOKENS[0, 0]] *= -1
    expected = logits_of(made_by_peft(edited, tmp_path / "edited", **options))
    adapter, over_int8 = (ji.load_adapter(each, tmp_path / "edited") for each in models)
    assert_same_model(over_int8, adapter)
    tiny.assert_close(ji.forward(ji.with_adapter(model, adapter), TOKENS), expected)
    ji.save_adapter(adapter, tmp_path / "ours")
    tiny.assert_close(logits_of(read_by_peft(base, tmp_path / "ours")), expected)
    assert_same_model(ji.load_adapter(model, tmp_path / "ours"), adapter)


@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_added_tokens_are_named(checkpoint, llama, tmp_path, option):
    (resized := tiny.Reference(checkpoint("llama")).model).resize_token_embeddings(300)
    made_by_peft(resized, tmp_path, **PLAIN | {option: ["embed_tokens", "lm_head"]})
    with pytest.raises(ji.CheckpointError, match="its vocabulary has 300 tokens"):
        ji.load_adapter(llama, tmp_path)


def test_an_adapter_names_only_a_checkpoint_that_has_its_models_weights(checkpoint, llama, tmp_path):
    def named(model, **options):
        ji.save_adapter(ji.init_lora(model), tmp_path, **options)
        return json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"]

    merged, cast = ji.merge_adapter(llama, trained(llama)), jax.jit(lambda m: jax.tree.map(lambda x: x + 0, m))
    assert named(llama) == named(ji.quantize(llama, "int8")) == named(cast(llama)) == str(checkpoint("llama"))
    assert named(merged) is named(cast(merged)) is named(llama.replace(embedding=llama.embedding**3)) is None
    assert named(merged, base_model=tmp_path) == str(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True, which is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters="),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"bias": "all"}, "bias='all'"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year=1"),
        ({"r": 5}, "the config gives it rank 5"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_an_option_that_we_lack_is_named(llama, tmp_path, change, message):
    ji.save_adapter(trained(llama), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(ji.CheckpointError, match=message):
        ji.load_adapter(llama, tmp_path)


def test_bad_input_is_named(llama, hybrid, tmp_path):
    ji.save_adapter(adapter := trained(llama), tmp_path)
    wider = ji.random_model(tiny.CONFIGS["llama"] | {"intermediate_size": 90})
    for call, message in [
        (lambda: ji.load_adapter(hybrid, tmp_path), "another model: this one has no module .*self_attn.*made for /"),
        (lambda: ji.with_adapter(wider, adapter), r"to be \[\d+, \d+\], and here that is \[.*90"),
        (lambda: ji.with_adapter(ji.with_adapter(llama, adapter), adapter), "already has an adapter"),
        (lambda: ji.with_adapter(llama, str(tmp_path)), "Expected an Adapter"),
        (lambda: ji.save(ji.with_adapter(llama, adapter), tmp_path), "ji.save_adapter"),
        (lambda: ji.init_lora(llama, targets=["q_proj", "query"]), "'query' matches no module.* q_proj, k_proj"),
        (lambda: ji.init_lora(llama, targets=[]), "targets="),
        (lambda: ji.init_lora(llama, alpha=0), "alpha=0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    tensors = safetensors.numpy.load_file(file := tmp_path / "adapter_model.safetensors")
    safetensors.numpy.save_file({name: each for name, each in tensors.items() if f"{QUERY}.lora_B" not in name}, file)
    with pytest.raises(ji.CheckpointError, match=f"lacks the lora_B of {QUERY}"):
        ji.load_adapter(llama, tmp_path)


def test_an_interrupted_or_killed_save_leaves_one_whole_adapter(llama, tmp_path, monkeypatch):
    def is_new(folder):
        loaded = ji.load_adapter(llama, folder)
        assert_same_model(loaded, new if (found := len(loaded.factors[QUERY].a) == 2) else old)
        return found

    def interrupt():
        raise KeyboardInterrupt

    old, new = trained(llama), halved(trained(llama, rank=2))
    ji.save_adapter(old, target := tmp_path / "target")
    killed = [is_new(each) for each in moments(lambda f: ji.save_adapter(new, f), target, tmp_path, monkeypatch)]
    interrupted = []
    for at in itertools.count():
        with monkeypatch.context() as patch:
            folder = shutil.copytree(target, tmp_path / f"interrupted{at}")
            stopping(patch, at, interrupt)
            try:
                ji.save_adapter(new, folder)
                break
            except KeyboardInterrupt:
                pass
        interrupted.append(is_new(folder))
    for outcomes in (killed, interrupted):
        assert outcomes == sorted(outcomes) and outcomes.count(False) > 5


def test_an_adapter_for_a_shallower_model_gets_a_warning(tmp_path, recwarn):
    small, deep = (ji.random_model(tiny.CONFIGS["llama"] | {"num_hidden_layers": count}) for count in (2, 4))
    ji.save_adapter(trained(small), tmp_path)
    ji.load_adapter(small, tmp_path)
    assert not recwarn
    with pytest.warns(UserWarning, match="only the first 2 of this model's 4 layers"):
        ji.load_adapter(deep, tmp_path)
