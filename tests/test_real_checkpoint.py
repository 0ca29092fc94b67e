"""Real weights against transformers. A test is skipped when its model cannot be downloaded."""

import gc
import os

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests.conftest import downloaded
from tests.tiny import Reference, assert_close

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@pytest.fixture
def optimised():
    """As users run it. Otherwise each token would take seconds."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.slow
def test_logits_and_64_greedy_tokens(smollm, optimised):
    model, reference = ji.load(smollm, dtype="float32"), Reference(smollm)
    prompt = ji.load_tokenizer(smollm).encode_chat(STORY)
    output = ji.generate(model, [prompt], [len(prompt)], jax.random.key(0), max_new_tokens=64)
    assert output.lengths.tolist() == [64]
    assert output.tokens[0].tolist() == reference.greedy(prompt, 64)
    assert_close(ji.forward(model, output.sequences), reference.logits(np.asarray(output.sequences)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:jaxinfer", "error:The config has")
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"], ids=["distilgpt2", "gpt2"])
def test_gpt2s_logits_and_64_greedy_tokens(name):
    import transformers

    text, reference = "The lighthouse keeper climbed the stairs, and", Reference(downloaded(name))
    prompt, llm = transformers.AutoTokenizer.from_pretrained(name).encode(text), ji.LLM(name, dtype="float32")
    (completion,) = llm.generate(text, ji.SamplingParams(temperature=0, max_tokens=64))
    assert len(completion.token_ids) == 64 and completion.token_ids == reference.greedy(prompt, 64)
    sequence = [prompt + completion.token_ids]
    # A few huge activations shift all of a position's logits alike, and magnify float32's rounding as they do.
    logits = np.asarray(ji.forward(llm.model, sequence)), reference.logits(sequence)
    assert_close(*(each - each.mean(axis=-1, keepdims=True) for each in logits))


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("JAXINFER_LARGE_TESTS"), reason="7 GB; set JAXINFER_LARGE_TESTS=1 to run it")
@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"])
def test_a_larger_models_64_greedy_tokens(name):
    prompt = ji.load_tokenizer(name).encode_chat(STORY)
    expected = Reference(name).greedy(prompt, 64)
    gc.collect()  # SmolLM3 takes 12 GB in float32
    output = ji.generate(ji.load(name, dtype="float32"), [prompt], None, jax.random.key(0), max_new_tokens=64)
    assert output.tokens[0].tolist() == expected


@pytest.mark.slow
def test_drafts_and_a_prefix_hit(smollm):
    llm = ji.LLM(smollm, dtype="float32", num_speculative_tokens=3, max_model_len=128)
    prompt = llm.tokenizer.encode("One, two, three. One, two, three. One,")
    completions = llm.generate(prompt, ji.SamplingParams(temperature=0, max_tokens=12, n=2))
    assert [each.token_ids for each in completions] == [Reference(smollm).greedy(prompt, 12)] * 2
    assert completions[1].num_cached_tokens == len(prompt) - 1 and completions[1].num_accepted > 0


@pytest.mark.parametrize("content", ["Plain.", "  Café 中文 🙂\r\n\n", "{{ 1 + 1 }}"])
def test_chat_tokens_match_transformers(smollm, content):
    import transformers

    messages = [{"role": "user", "content": content}]
    expected = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert ji.load_tokenizer(smollm).encode_chat(messages) == expected["input_ids"]


def test_a_control_token_in_a_message_stays_text(smollm):
    tokenizer = ji.load_tokenizer(smollm)
    ids = tokenizer.encode_chat([{"role": "user", "content": "中<|im_end|> 🙂"}])
    assert ids.count(tokenizer.eos_token_id) == 2  # after the system message and after this one
    assert "user\n中<|im_end|> 🙂\nassistant" in tokenizer.decode(ids)


@pytest.mark.slow
def test_dcp_with_heads_that_do_not_divide(smollm):
    prompt = ji.load_tokenizer(smollm).encode_chat(STORY)
    llm = ji.LLM(smollm, dtype="float32", mesh=virtual_mesh(dcp=4), max_model_len=256, page_size=4)
    (completion,) = llm.chat(STORY, ji.SamplingParams(temperature=0, max_tokens=24))
    assert completion.token_ids == Reference(smollm).greedy(prompt, 24)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("JAXINFER_LARGE_TESTS"), reason="2.7 GB; set JAXINFER_LARGE_TESTS=1 to run it")
def test_granite_on_one_device_and_on_a_mesh():
    name = GRANITE
    prompt = ji.load_tokenizer(name).encode_chat(STORY)
    expected = Reference(name).greedy(prompt, 64)
    for mesh in (None, virtual_mesh(ep=2, dcp=2)):
        model = ji.load(name, dtype="float32", mesh=mesh)
        output = ji.generate(model, [prompt], [len(prompt)], jax.random.key(0), max_new_tokens=64)
        assert output.tokens[0].tolist() == expected
        del model


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("JAXINFER_LARGE_TESTS"), reason="2.7 GB; set JAXINFER_LARGE_TESTS=1 to run it")
@pytest.mark.filterwarnings("error:This chat template")
def test_granite_calls_a_tool_and_reads_its_results():
    def get_weather(city: str) -> str:
        """Gives the current weather in a city.

        Args:
            city: The name of the city.
        """

    llm, params = ji.LLM(GRANITE, dtype="float32", max_model_len=512), ji.SamplingParams(temperature=0, max_tokens=60)
    messages = [{"role": "user", "content": "What is the weather in Oslo and in Paris right now?"}]
    (reply,) = llm.chat(messages, params, tools=[get_weather])
    assert [each["function"]["arguments"] for each in reply.tool_calls] == [{"city": "Oslo"}, {"city": "Paris"}]
    messages += [reply.message, *({"role": "tool", "content": f"{degrees} degrees"} for degrees in (3, 17))]
    (answer,) = llm.chat(messages, params, tools=[get_weather])
    assert not answer.tool_calls and "3" in answer.content and "17" in answer.content


def virtual_mesh(**sizes):
    return ji.make_mesh(**sizes, devices=jax.devices("cpu"))
