import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer import SamplingParams
from tests.tiny import random_tokens
from tests.tiny_tokenizer import save_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
SIZES = {"max_model_len": 96, "max_num_seqs": 4, "page_size": 8, "num_pages": 16, "max_num_batched_tokens": 64}
PROMPTS = [random_tokens(n, seed=n).tolist() for n in (30, 1, 17, 50, 8, 24, 3)]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("qwen3_5"), tmp_path_factory.mktemp("llm"), dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 5}))
    return save_tokenizer(folder)


@pytest.fixture(scope="module")
def llm(folder):
    return ji.LLM(folder, dtype="float32", **SIZES)


def ids(completions):
    return [completion.token_ids for completion in completions]


def test_a_pool_that_is_too_small_gives_each_prompt_its_solo_result(llm, hybrid_reference):
    completions = llm.generate(PROMPTS, GREEDY)
    assert ids(completions) == [hybrid_reference.greedy(prompt, 40) for prompt in PROMPTS]
    assert [(each.prompt_index, each.finish_reason) for each in completions] == [(i, "length") for i in range(7)]
    assert llm.stats().num_preemptions > 0


@pytest.mark.slow
def test_seeded_samples_equal_those_of_generate(llm):
    params = SamplingParams(seed=5, n=4, top_p=0.9, frequency_penalty=0.5, max_tokens=40, ignore_eos=True, logprobs=2)
    expected = ji.generate(llm.model, [PROMPTS[0]], [30], jax.random.key(0), sampling=params)
    other, *completions = llm.generate([PROMPTS[1], PROMPTS[0]], [GREEDY, params])
    assert ids(completions) == expected.tokens.tolist() and other.top_logprobs is None
    assert [each.sample_index for each in completions] == [0, 1, 2, 3]
    np.testing.assert_allclose([each.logprobs for each in completions], expected.logprobs, atol=1e-4)
    assert [list(top) for top in completions[3].top_logprobs] == expected.top_tokens[3].tolist()


@pytest.mark.slow
def test_unseeded_requests_differ_unless_the_llm_is_seeded(llm):
    def two_calls(seed):
        fresh = ji.LLM(llm.model, seed=seed, **SIZES)
        return [tuple(fresh.generate([5], SamplingParams(max_tokens=9))[0].token_ids) for _ in range(2)]

    assert two_calls(1) == two_calls(1)
    assert len({*two_calls(1), *two_calls(None), *two_calls(None)}) == 6


def test_stop_strings_and_stop_tokens(llm):
    params = dataclasses.replace(GREEDY, temperature=2, seed=0)
    (whole,) = llm.generate("abc", params)
    assert whole.text == llm.tokenizer.decode(whole.token_ids) and whole.prompt_token_ids == [0, 13, 14, 15]

    start = len(llm.tokenizer.decode(whole.token_ids[:15]))  # so that it spans two rounds
    stop = whole.text[start : start + 3]
    (cut,) = llm.generate("abc", dataclasses.replace(params, stop=["never", stop]))
    assert (cut.text, cut.finish_reason) == (whole.text[:start], "stop")
    assert llm.tokenizer.decode(cut.token_ids) == cut.text + stop and len(cut.logprobs) == len(cut.token_ids)

    (cut,) = llm.generate("abc", dataclasses.replace(params, stop_token_ids=[whole.token_ids[2]]))
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:3], "stop")
    assert cut.text == llm.tokenizer.decode(whole.token_ids[:2])


@pytest.mark.slow
def test_the_eos_of_a_separate_tokenizer_stops_too(llm, hybrid):
    joined = ji.LLM(hybrid, tokenizer=llm.tokenizer, **SIZES)
    completions = joined.generate([5], SamplingParams(temperature=50, seed=0, n=8))
    assert joined.model is hybrid and {each.token_ids[-1] for each in completions if each.finish_reason == "stop"} == {
        1
    }


def test_chat_applies_the_template_and_the_generation_config(llm, hybrid_reference):
    messages = [{"role": "user", "content": "Hi"}]
    (answer,) = llm.chat(messages, chat_template_kwargs={"enable_thinking": True})
    assert llm.tokenizer.decode(answer.prompt_token_ids) == "user: Hiassistant: hmm"
    assert answer.token_ids == hybrid_reference.greedy(answer.prompt_token_ids, 5)
    assert [each.prompt_index for each in llm.chat([messages] * 3)] == [0, 1, 2]


def test_a_loaded_model_brings_its_tokenizer(llm, folder):
    messages = [{"role": "user", "content": "Hi"}]
    assert ji.LLM(ji.load(folder, dtype="float32"), **SIZES).chat(messages)[0].text == llm.chat(messages)[0].text


def test_a_request_ends_at_the_maximum_length(llm):
    (completion,) = llm.generate(random_tokens(90), SamplingParams(ignore_eos=True))
    assert (len(completion.token_ids), completion.finish_reason) == (6, "length")


def test_no_tokenizer_and_non_finite_logits(llm, hybrid):
    broken = ji.LLM(hybrid.replace(embedding=hybrid.embedding.at[7].set(jnp.nan)), **SIZES)
    (failed,) = broken.generate([7, 3], GREEDY)
    assert (failed.text, failed.token_ids, failed.finish_reason) == (None, [], "error")
    short = dataclasses.replace(GREEDY, max_tokens=3)
    assert ids(broken.generate([3], short)) == ids(llm.generate([3], short))  # on the pages that hold the NaN
    with pytest.raises(ValueError, match="needs a tokenizer"):
        broken.generate("text")


def test_new_lengths_and_settings_do_not_recompile(llm, no_compilation):
    llm.generate([[1] * 20], GREEDY)
    with no_compilation():
        params = SamplingParams(top_k=5, min_p=0.1, max_tokens=61, ignore_eos=True, stop="never", n=1, seed=3)
        assert len(llm.generate([[2] * 31], params)[0].token_ids) == 61


def test_bad_input_is_refused_before_compiling(llm, no_compilation):
    with no_compilation():
        assert llm.generate([]) == llm.chat([]) == []
        for message, call in {
            "Prompt 1 is empty": lambda: llm.generate(["a", ""]),
            "Prompt 0 is empty": lambda: llm.generate([[]]),
            "token id 211": lambda: llm.generate([1, 211]),
            "token id -1": lambda: llm.generate([[1], [-1]]),
            "96 tokens.*max_model_len=96": lambda: llm.generate([1] * 96),
            "use `chat`": lambda: llm.generate([{"role": "user", "content": "a"}]),
            "2 SamplingParams for 1": lambda: llm.generate("a", [GREEDY] * 2),
            "image content": lambda: llm.chat([{"role": "user", "content": [{"type": "image"}]}]),
            "truncation": lambda: llm.chat(
                [{"role": "user", "content": "a"}], chat_template_kwargs={"truncation": True}
            ),
            "needs 12 pages": lambda: ji.LLM(llm.model, **SIZES | {"num_pages": 11}),
            "snapshot_interval=0": lambda: ji.LLM(llm.model, snapshot_interval=0),
            "num_snapshots=0": lambda: ji.LLM(llm.model, num_snapshots=0),
            "True or False": lambda: ji.LLM(llm.model, enable_prefix_caching="no"),
            "from 0 to 8": lambda: ji.LLM(llm.model, num_speculative_tokens=9),
            "train_head": lambda: ji.LLM(llm.model, num_speculative_tokens=1, drafter="mtp"),
            "Prompt 0 has 96": lambda: llm.stream([1] * 96),
            "needs a conversation": lambda: llm.add_request("a", chat_template_kwargs={"enable_thinking": True}),
            "must be a string or a list": lambda: llm.stream(["one", "two"]),
            "request_id=99": lambda: llm.abort(99),
            "batch size=0": lambda: llm.warm_up([0]),
            "max_num_seqs=0": lambda: ji.LLM(llm.model, max_num_seqs=0),
            "max_model_len='long'": lambda: ji.LLM(llm.model, max_model_len="long"),
            "this Model is float32": lambda: ji.LLM(llm.model, dtype="bfloat16"),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
