"""The quantised formats of safetensors: each loads as it is stored, and means what its dequantised weights mean."""

import functools
import json
import warnings

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxinfer as ji
from jaxinfer.checkpoint import loader, shards
from tests import tiny
from tests.checkpoint_files import assert_same_model, edit_json
from tests.quantization import writers

TOKENS = tiny.random_tokens(2, 12)
UP = "model.layers.0.mlp.up_proj"


def preset(name, **weights):
    return functools.partial(writers.compressed_tensors, preset=name, **weights)


FORMATS = {
    "block-fp8": (writers.block_fp8, "fp8"),
    "tensor-fp8": (functools.partial(writers.block_fp8, block=None), "fp8"),
    "ct-fp8": (preset("FP8"), "fp8"),
    "ct-fp8-dynamic": (preset("FP8_DYNAMIC"), "fp8"),
    "ct-fp8-block": (preset("FP8_BLOCK", block_structure=[32, 32]), "fp8"),
    "ct-w8a8": (preset("W8A8"), "int8"),
    "ct-w8a16": (preset("W8A16", group_size=32), "int8"),
    "ct-w4a16": (preset("W4A16", group_size=32), "int4"),
    "ct-w4a16-asym": (preset("W4A16_ASYM", group_size=32), "int4"),
    "ct-nvfp4": (preset("NVFP4"), "fp4"),
    "ct-mxfp4": (preset("MXFP4"), "fp4"),
    "awq": (writers.awq, "int4"),
    "gptq": (functools.partial(writers.gptq, sym=True), "int4"),
    "gptq-act-order": (functools.partial(writers.gptq, desc_act=True), "int4"),
    "gptq-partial-group": (functools.partial(writers.gptq, desc_act=True, group_size=48), "int4"),
    "gptq-v2-8-bits": (functools.partial(writers.gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2"), "int8"),
    "mxfp4": (writers.mxfp4, "fp4"),
}
# The first layer of that MoE is dense.
CASES = [*((name, "qwen3_moe") for name in FORMATS), *((name, "llama") for name in FORMATS if name != "mxfp4")]
CASES += [(name, "qwen3_5_moe") for name in ("block-fp8", "ct-fp8-dynamic", "ct-w4a16", "gptq-act-order")]


def assert_near(got, expected):
    """NVFP4's division becomes a multiplication, which may differ in the last bit."""
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=3e-7), got, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:compressed-tensors has no form")
def test_gpt_oss_keeps_its_mxfp4_experts(wide, tmp_path):
    """Its wide experts are stored transposed, and these are not. The down projection is square, so only values tell."""
    stored = writers.gpt_oss_mxfp4(wide("gpt_oss", hidden_size=64, intermediate_size=64), tmp_path)
    tokens, options = tiny.random_tokens(1, 20), {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    reference = tiny.Reference(stored, **options)
    reference.model.float()
    expected, model = reference.logits(tokens), ji.load(stored, dtype="float32")
    assert model.config.quantization == "fp4" == ji.plan_placement(stored).dtype.partition(" ")[0]
    ji.save(model, tmp_path / "saved")
    on_a_mesh = ji.load(stored, dtype="float32", mesh=ji.make_mesh(ep=2, tp=2))
    for each in (model, on_a_mesh, ji.load(stored, dtype="float32", quantization="none")):
        tiny.assert_close(ji.forward(each, tokens), expected)
    tiny.assert_close(tiny.Reference(tmp_path / "saved").logits(tokens), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_it_widens_to_the_very_values(wide, tmp_path, monkeypatch, name):
    monkeypatch.setattr(shards, "CHUNK_ENTRIES", 64 * 21)  # so that a run of rows starts inside a word and a block
    stored, exact = FORMATS[name][0](wide("qwen3_moe"), tmp_path)
    compare = assert_near if name == "ct-nvfp4" else assert_same_model
    compare(ji.load(stored, dtype="float32", quantization="none"), ji.load(exact, dtype="float32"))


@pytest.mark.slow_except("gptq-act-order-qwen3_moe", "ct-nvfp4-llama", "ct-w4a16-qwen3_5_moe", "block-fp8-llama")
@pytest.mark.parametrize(("name", "family"), CASES)
def test_it_stays_quantized_and_gives_transformers_logits(wide, tmp_path, name, family):
    write, kind = FORMATS[name]
    stored, exact = write(wide(family), tmp_path)
    with warnings.catch_warnings(action="error"):
        model = ji.load(stored, dtype="float32", quantization="fp8" if name == "block-fp8" else None)
    assert model.config.quantization == kind and model.num_parameters == ji.load(exact).num_parameters
    tiny.assert_close(ji.forward(model, TOKENS), tiny.Reference(exact).logits(TOKENS))


@pytest.mark.filterwarnings("ignore:compressed-tensors has no form", "ignore:The checkpoint is whole")
@pytest.mark.parametrize("name", FORMATS)
def test_it_is_saved_and_comes_back_with_the_same_values(wide, tmp_path, name):
    write, kind = FORMATS[name]
    stored, _ = write(wide("qwen3_moe"), tmp_path)
    ji.save(ji.load(stored, dtype="float32", quantization=kind if kind == "fp8" else None), tmp_path / "saved")
    assert_near(*(ji.load(each, dtype="float32", quantization="none") for each in (tmp_path / "saved", stored)))
    assert ji.load(tmp_path / "saved").config.quantization == ("" if "order" in name or "partial" in name else kind)


@pytest.mark.slow_except("awq-qwen3_moe", "ct-w4a16-qwen3_moe")
@pytest.mark.parametrize(("name", "family"), [case for case in CASES if case[1] != "qwen3_5_moe"])
def test_transformers_reads_the_saved_model_unless_a_warning_says_otherwise(wide, tmp_path, name, family):
    write, kind = FORMATS[name]
    stored, exact = write(wide(family), tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ji.save(ji.load(stored, dtype="float32", quantization=kind if kind == "fp8" else None), tmp_path / "saved")
    warned = any("transformers fails on experts" in str(warning.message) for warning in caught)
    # The library widens FP4 to bfloat16, so it needs that dtype, and gives that precision.
    dtype, bound = (torch.bfloat16, 0.05) if kind == "fp4" else (torch.float32, 1e-4)
    expected = tiny.Reference(exact).logits(TOKENS)
    try:
        reader = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=dtype)
        error = np.abs(reader(torch.as_tensor(TOKENS)).logits.detach().float().numpy() - expected).mean()
    except RuntimeError:
        error = np.inf
    assert (error < bound * np.abs(expected).mean()) != warned


def test_block_fp8_is_widened_by_load_and_kept_by_the_rest(wide, tmp_path):
    stored, exact = writers.block_fp8(wide("llama"), tmp_path, block=(10, 48))
    assert ji.load(stored).config.quantization == ji.random_model(stored).config.quantization == ""
    assert ji.plan_placement(stored).weight_bytes < ji.plan_placement(exact).weight_bytes
    with ji.LLM(stored, mesh=ji.make_mesh(tp=2)) as llm:  # which cuts through blocks
        assert llm.model.config.quantization == "fp8"
        assert_same_model(ji.quantize(ji.reshard(llm.model, None), "none"), ji.load(exact))


def edit_stored(folder, changes):
    tensors = safetensors.torch.load_file(folder / "model.safetensors") | changes
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        *(("awq", "scales"), ("gptq", "qzeros"), ("ct-w4a16", "weight_scale"), ("ct-w4a16", "weight_shape")),
        *(("ct-w4a16-asym", "weight_zero_point"), ("ct-nvfp4", "weight_global_scale"), ("ct-w8a8", "weight_scale")),
    ],
)
def test_a_missing_or_misshapen_part_is_named(wide, tmp_path, name, tensor):
    stored, _ = FORMATS[name][0](wide("llama"), tmp_path)
    original = safetensors.torch.load_file(stored / "model.safetensors")[f"{UP}.{tensor}"]
    for value in (None, torch.cat([original, original])):
        edit_stored(stored, {f"{UP}.{tensor}": value})
        with pytest.raises(ji.CheckpointError, match=f"{UP}.{tensor}"):
            ji.load(stored)


def test_values_that_cannot_be_right_are_named(wide, tmp_path):
    stored, _ = writers.gptq(wide("llama"), tmp_path / "gptq")
    edit_stored(stored, {f"{UP}.bias": torch.ones(128)})
    with pytest.raises(ji.CheckpointError, match=f"{UP}.bias, for which its config has no place"):
        ji.load(stored)
    edit_stored(stored, {f"{UP}.g_idx": torch.zeros(64, dtype=torch.int32)})
    with pytest.raises(ji.CheckpointError, match="g_idx does not put the inputs into groups of 32"):
        ji.load(stored)
    stored, _ = writers.block_fp8(wide("llama"), tmp_path / "fp8")
    edit_stored(stored, {f"{UP}.weight": torch.full((128, 64), torch.nan).to(torch.float8_e4m3fn)})
    with pytest.raises(ji.CheckpointError, match=f"{UP}.weight holds NaN"):
        ji.load(stored)


def test_experts_that_differ_in_their_form_are_widened_with_a_warning(wide, tmp_path):
    stored, exact = writers.awq(wide("qwen3_moe"), tmp_path)
    module = "model.layers.1.mlp.experts.5.up_proj"
    values = safetensors.torch.load_file(exact / "model.safetensors")[f"{module}.weight"]
    edit_stored(
        stored, {f"{module}.{part}": None for part in ("qweight", "qzeros", "scales")} | {f"{module}.weight": values}
    )
    with pytest.warns(UserWarning, match="not quantised like those of the other experts"):
        assert_same_model(ji.quantize(ji.load(stored), "none"), ji.load(exact))


def test_asking_for_its_own_kind_quantizes_what_a_checkpoint_left_wide(wide, tmp_path):
    stored, _ = writers.awq(wide("llama"), tmp_path)
    parts = {f"{UP}.{part}": None for part in ("qweight", "qzeros", "scales")}
    edit_stored(stored, parts | {f"{UP}.weight": torch.ones(128, 64)})
    as_stored, asked = (dict(ji.load(stored, quantization=each).config.schemes) for each in (None, "int4"))
    (added,) = asked.keys() - as_stored.keys()
    assert asked.pop(added).kind == "int4" and asked == as_stored


def compressed(weights, **entries):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 64} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}} | entries


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"quant_method": "awq", "group_size": 32, "version": "gemv"}, "AWQ in the layout 'gemv'"),
        ({"quant_method": "awq"}, "group_size is missing.*quantization_config"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, "GPTQ of 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "marlin"}, "layout 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"-:(": {}}}, "no regular expression"),
        (compressed({"num_bits": 3}), "type int in 3 bits"),
        (compressed({}, format="marlin-24"), "format 'marlin-24'"),
        (compressed({}, transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed({}), "o_proj.weight is int4 in groups of 64 inputs, which do not divide a device's 32"),
        ({"quant_method": "awq", "group_size": 64}, "Split its 4 attention heads over fewer devices"),
    ],
)
def test_what_the_config_shows_is_refused_before_the_weights_download(wide, tmp_path, monkeypatch, config, message):
    monkeypatch.setattr(loader, "list_tensors", lambda *arguments: pytest.fail("The weights were asked for."))
    raw = json.loads((wide("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"quantization_config": config}))
    for call in (lambda: ji.load(tmp_path, mesh=ji.make_mesh(tp=4)), lambda: ji.plan_placement(tmp_path, tp=4)):
        with pytest.raises(ji.CheckpointError, match=message):
            call()


def test_modules_that_the_config_leaves_wide_refuse_no_mesh(wide, tmp_path):
    (tmp_path / "config.json").write_bytes((wide("llama") / "config.json").read_bytes())
    for config in (
        compressed({}, ignore=["re:.*o_proj", "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]),
        {"quant_method": "awq", "group_size": 64, "modules_to_not_convert": ["self_attn", "down_proj"]},
        {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 64,
            "dynamic": {"-:.*attn.*": False, "+:.*down": {"group_size": 32}},
        },
    ):
        edit_json(tmp_path / "config.json", quantization_config=config)
        assert ji.plan_placement(tmp_path, tp=4).dtype == "int4 with bfloat16"
