"""Requests with different adapters in one batch, against each merged model by itself."""

import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests import tiny
from tests.checkpoint_files import edit_json, halved
from tests.research.adapters import trained
from tests.test_hub import REPO, hub  # noqa: F401
from tests.tiny_tokenizer import save_tokenizer

PROMPT = tiny.random_tokens(13).tolist()
GREEDY = ji.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def llama(checkpoint):
    return ji.load(checkpoint("llama"), dtype="float32")


def three(model):
    ends = ["embed_tokens", "lm_head", "o_proj"]
    return [trained(model), trained(model, 1, rank=2, targets=["v_proj"]), trained(model, 2, rank=6, targets=ends)]


def assert_is_greedy_under(model, adapter, completion, count=8):
    merged = model if adapter is None else ji.merge_adapter(model, adapter)
    logprobs = jax.nn.log_softmax(ji.forward(merged, [PROMPT + completion.token_ids]))[0, len(PROMPT) - 1 : -1]
    assert completion.token_ids == np.argmax(logprobs, axis=1).tolist() and len(completion.token_ids) == count
    np.testing.assert_allclose(completion.logprobs, np.max(logprobs, axis=1), atol=1e-4)


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("name", ["llama", "hybrid MoE on a mesh"])
def test_three_adapters_and_the_base_share_a_batch_and_no_prefix(llama, drafting, name):
    model, mesh = (llama, None) if name == "llama" else (drafting, ji.make_mesh(ep=2, dcp=2))
    adapters = [*three(model), None]
    llm = ji.LLM(model, mesh=mesh, num_speculative_tokens=2, max_model_len=32, page_size=4, max_num_seqs=4)
    with llm.record() as history:
        first = llm.generate([PROMPT] * 4, GREEDY, adapter=adapters)
    assert max(stats.num_running for stats in history) == 4
    assert [each.num_cached_tokens for each in first] == [0] * 4
    copies = jax.tree.map(np.copy, adapters)[::-1]
    again = llm.generate([PROMPT] * 4, GREEDY, adapter=copies)[::-1]
    assert [each.num_cached_tokens for each in again] == [12] * 4
    scores = llm.loglikelihood(PROMPT, [each.token_ids for each in first], adapter=adapters)
    for adapter, completion, repeated, score in zip(adapters, first, again, scores, strict=True):
        assert_is_greedy_under(model, adapter, completion)
        assert repeated.token_ids == completion.token_ids
        np.testing.assert_allclose(score.logprobs, completion.logprobs, atol=1e-4)


def test_preempted_and_queued_requests_keep_their_adapters(llama):
    adapters = [*three(llama), None] * 2
    llm = ji.LLM(llama, max_model_len=56, page_size=4, num_pages=24, max_num_seqs=3)
    params = ji.SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    for adapter, completion in zip(adapters, llm.generate([PROMPT] * 8, params, adapter=adapters), strict=True):
        assert_is_greedy_under(llama, adapter, completion, count=40)
    assert llm.stats().num_preemptions > 0


def test_each_round_of_training_brings_new_values_and_compiles_nothing(llama, no_compilation):
    llm, adapter = ji.LLM(llama, max_model_len=32, page_size=4), trained(llama)
    llm.generate(PROMPT, GREEDY, adapter=adapter)
    compiled = llm.stats().num_compilations
    with no_compilation():
        request = llm.add_request(PROMPT, GREEDY, adapter=(later := halved(adapter)))
        jax.tree.map(lambda factor: factor.fill(np.nan), later)  # the request has a copy
        (completion,) = llm.step()
    assert completion.request_id == request and completion.num_cached_tokens == 0
    assert_is_greedy_under(llama, halved(adapter), completion)
    assert llm.stats().num_compilations == compiled
    assert_is_greedy_under(llama, None, llm.generate(PROMPT, GREEDY)[0])
    assert llm.stats().num_compilations > compiled  # the programs that know no adapter


def test_a_model_with_its_adapter_in_both_drivers(llama, no_compilation):
    adapter = three(llama)[2]
    llm = ji.LLM(ji.with_adapter(llama, halved(adapter)), max_model_len=32)
    llm.generate(PROMPT, GREEDY)
    adapted = ji.with_adapter(llama, adapter)
    with no_compilation():
        llm.update_weights(adapted)
        (completion,) = llm.generate(PROMPT, GREEDY)
    assert_is_greedy_under(llama, adapter, completion)
    output = ji.generate(adapted, [PROMPT], None, jax.random.key(0), max_new_tokens=8)
    assert output.tokens.tolist() == [completion.token_ids]
    with pytest.raises(ji.RequestError, match="already has an adapter"):
        llm.generate(PROMPT, adapter=adapter)


@pytest.mark.slow
def test_a_folder_or_a_hub_id_as_the_model_or_the_adapter(checkpoint, hub, tmp_path):  # noqa: F811
    base = save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / "base"))
    ji.save_adapter(adapter := trained(model := ji.load(base)), folder := tmp_path / "adapter")
    shutil.copy(base / "config.json", folder)  # as some trainers do
    hub.folder = folder
    for name in (folder, REPO):
        llm = ji.LLM(name, max_model_len=32)
        assert_is_greedy_under(model, adapter, llm.generate(PROMPT, GREEDY)[0])
    (expected,), plain = llm.generate("abc", GREEDY), ji.LLM(base, max_model_len=32)
    streamed = plain.stream("abc", GREEDY, adapter=REPO)
    assert "".join(each.text for each in streamed) == expected.text != plain.generate("abc", GREEDY)[0].text
    arguments = ["generate", "abc", "--raw", "--model", str(folder), "--temperature", "0", "--max-tokens", "8"]
    assert expected.text in subprocess.check_output([sys.executable, "-m", "jaxinfer", *arguments], encoding="utf-8")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(ji.CheckpointError, match="names no base model"):
        ji.LLM(folder)


def test_an_adapters_folder_may_bring_a_template_and_settings_and_be_swapped(checkpoint, tmp_path):
    model = ji.load(base := save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / "base")))
    adapter = trained(model, targets=["v_proj"])
    ji.save_adapter(adapter.replace(saved={"lm_head.weight": -model.embedding}), folder := tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("its {{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "do_sample": true, "temperature": 0.3}')
    llm = ji.LLM(folder, max_model_len=32)
    assert llm.tokenizer.decode(llm.tokenizer.encode_chat([{"role": "user", "content": "own"}])) == "its own"
    assert llm.model.config.stop_token_ids == (1, 7) and llm.default_sampling_params.temperature == 0.3
    assert ji.plan_placement(folder) == ji.plan_placement(base)
    llm.update_weights(ji.with_adapter(model, adapter))  # which leaves the model tied
    assert_is_greedy_under(model, adapter, llm.generate(PROMPT, GREEDY)[0])


def test_adapters_that_cannot_share_a_batch_are_refused(llama):
    llm, adapter = ji.LLM(llama, max_model_len=32), trained(llama)
    for given, message in [
        ([adapter], "1 adapters for 2 prompts"),
        (jax.tree.map(lambda factor: factor * np.inf, adapter), "hold NaN or infinity"),
        (adapter.replace(saved={"model.norm.weight": np.ones(48)}), r"replaces whole tensors \(model.norm.weight"),
        (3, "Expected an Adapter"),
    ]:
        with pytest.raises(ji.RequestError, match=message):
            llm.generate([PROMPT] * 2, adapter=given)
