"""The latent cache, and the MTP layer of the families that have one. tests/test_families.py has their logits."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxinfer as ji
from jaxinfer import training
from tests.checkpoint_files import assert_same_model, edit_json
from tests.engine.audit import SIZES, greedy
from tests.quantization import writers
from tests.research.adapters import trained
from tests.research.test_adapters_in_the_engine import GREEDY, PROMPT, assert_is_greedy_under
from tests.speculation.test_mtp import TOKENS, Steered, checked_step, start
from tests.tiny import CONFIGS, Reference, add_mtp_layer, assert_close

NAME = "deepseek_v3"


@pytest.fixture(scope="module")
def with_head(checkpoint, tmp_path_factory):
    return add_mtp_layer(shutil.copytree(checkpoint(NAME), tmp_path_factory.mktemp("head"), dirs_exist_ok=True))


def test_a_page_holds_576_values_for_each_token_and_dcp_splits_them():
    layers, config = 47, "GLM-4.7-Flash"  # its latent has DeepSeek's shape
    for dcp in (1, 4):
        plan = ji.plan_placement(config, dcp=dcp, num_pages=1)
        assert plan.page_bytes * dcp == plan.max_tokens * layers * 576 * 2
    model = ji.random_model(CONFIGS[NAME] | {"kv_lora_rank": 512, "qk_rope_head_dim": 64})
    (group,) = (cache := ji.init_cache(model, num_seqs=1, max_model_len=64)).groups.values()
    assert list(cache.groups) == ["latent_attention"] and group.pools[0]["pages"].size == 64 * 576


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:jaxinfer", "error:.*left out")
@pytest.mark.parametrize("sizes", [{}, {"dcp": 2, "ep": 2}], ids=["alone", "mesh"])
def test_the_checkpoints_mtp_layer_drafts_as_in_transformers(with_head, sizes):
    model = ji.load(with_head, dtype="float32", mesh=ji.make_mesh(**sizes) if sizes else None)
    reference, tokens = Reference(with_head), TOKENS[0, :8]
    uncached = np.asarray(training.head_logits(model, [tokens], draft_steps=3))[:, 0, 3]
    assert_close(uncached, reference.draft_logits(tokens[:5], tokens[5:]))

    generation = start(model, Steered(np.tile(TOKENS, 3)))
    for _ in range(2):
        generation = checked_step(model, generation, reference)


@pytest.mark.slow
def test_the_mtp_layer_drafts_after_a_full_prefix_hit(with_head):
    llm, prompt = ji.LLM(with_head, dtype="float32", num_speculative_tokens=3, **SIZES), TOKENS[0, :16].tolist()
    first, again = (llm.generate(prompt, greedy(20))[0] for _ in range(2))
    assert first.token_ids == again.token_ids == Reference(with_head).greedy(prompt, 20)
    assert again.num_cached_tokens == 15 and again.num_drafted == first.num_drafted > 0
    assert list(llm.stats().pools) == ["latent_attention", "draft_attention"]


def test_the_mtp_layer_is_saved_under_its_own_names(with_head, tmp_path):
    ji.save(model := ji.load(with_head), tmp_path)
    assert model.has_mtp_head
    assert_same_model(ji.load(tmp_path), model)
    ours, theirs = (safetensors.numpy.load_file(each / "model.safetensors") for each in (tmp_path, with_head))
    copies = [f"model.layers.2.{name}.weight" for name in ("embed_tokens", "shared_head.head")]
    np.testing.assert_equal(ours, {name: tensor for name, tensor in theirs.items() if name not in copies})
    with pytest.raises(ji.CheckpointError, match="MTP head, which would be lost"):
        ji.save(ji.load(with_head, mtp=False), tmp_path)


def test_a_layer_too_many_is_no_mtp_head(checkpoint, tmp_path):
    edit_json(shutil.copytree(checkpoint(NAME), tmp_path / "model") / "config.json", num_hidden_layers=1)
    with pytest.raises(ji.CheckpointError, match=r"has the tensor model\.layers\.1\."):
        ji.load(tmp_path / "model")


@pytest.mark.slow
def test_requests_with_different_adapters_share_a_step(checkpoint):
    """Decoding applies the factors of kv_b_proj to the queries, and not to the keys."""
    model = ji.load(checkpoint(NAME), dtype="float32")
    adapters = [trained(model), trained(model, 1, rank=2, targets=["kv_b_proj"]), None]
    llm = ji.LLM(model, mesh=ji.make_mesh(tp=3, dcp=2), max_model_len=32, page_size=4, max_num_seqs=4)
    for adapter, completion in zip(adapters, llm.generate([PROMPT] * 3, GREEDY, adapter=adapters), strict=True):
        assert_is_greedy_under(model, adapter, completion)


@pytest.mark.slow
def test_block_fp8_as_deepseek_publishes_it(checkpoint, tmp_path):
    stored, exact = writers.block_fp8(checkpoint(NAME), tmp_path, block=(16, 8))
    model, tokens = ji.load(stored, dtype="float32", quantization="fp8"), TOKENS[:1]
    assert model.layers[0].mixer.up.weight.kind == "fp8"
    _, cached = ji.prefill(model, ji.init_cache(model, num_seqs=1, max_model_len=32), tokens)
    assert_close(cached.logits, Reference(exact).logits(tokens)[:, -1])
