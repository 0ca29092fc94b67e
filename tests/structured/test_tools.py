"""Tool calls and reasoning through `LLM`."""

import jax
import jsonschema
import numpy as np
import pytest

import jaxinfer as ji
from tests import tiny
from tests.structured.test_decoding import Recite
from tests.text.tool_families import call, reader_of, tokenizer_of, tool

QUESTION = [{"role": "user", "content": "Hi"}]
TOOLS = [
    tool("set", ["n"], n={"type": "integer", "minimum": 3, "maximum": 9}),
    tool("ask", ["q"], q={"enum": ["a", "b"]}),
]
REPLY = '<think>\nSo.\n</think>\n\nOne é.\n<tool_call>\n{"name": "set", "arguments": {"n": 4}}\n</tool_call>'


@pytest.fixture(scope="module")
def model():
    config = {"vocab_size": tokenizer_of("hermes").vocab_size + 9, "max_position_embeddings": 1024}
    return ji.random_model(tiny.CONFIGS["llama"] | config, dtype="float32")


def engine(model, family, **options):
    return ji.LLM(model, tokenizer=tokenizer_of(family), max_model_len=1024, max_num_seqs=4, **options)


@pytest.mark.slow_except("hermes_special")
@pytest.mark.parametrize("family", ["hermes", "hermes_special"])
def test_a_reply_comes_in_parts_also_in_a_stream_and_goes_back(model, family):
    tokenizer = tokenizer_of(family)
    tokens = tokenizer.encode(REPLY + "<|im_end|>")
    llm = engine(model, family, logits_processors=[Recite(np.array(tokens))])
    (reply,) = llm.chat(QUESTION, tools=TOOLS)
    assert (reply.content, reply.reasoning, reply.tool_calls) == ("One é.", "So.", [call("set", n=4)])
    assert reply.text == tokenizer.decode(tokens)
    pieces = list(llm.stream(QUESTION, tools=TOOLS))
    for name in ("text", "content", "reasoning", "tool_calls"):
        assert [item for each in pieces for item in getattr(each, name) or ()] == list(getattr(reply, name))
    assert sum(bool(each.content) for each in pieces) > 1
    again = tokenizer.encode_chat([*QUESTION, reply.message], tools=TOOLS, add_generation_prompt=False)
    assert tokenizer.decode(again, skip_special_tokens=False).endswith(f"assistant\n{REPLY}<|im_end|>\n")
    (cut,) = llm.chat(QUESTION, ji.SamplingParams(max_tokens=len(tokens) - 4), tools=TOOLS)
    (unread,) = llm.chat(QUESTION, tools=TOOLS, tool_choice="none")
    assert all('{"name": "set"' in each.content and not each.tool_calls for each in (cut, unread))
    assert cut.finish_reason == "length" and llm.generate("Hi")[0].content is None


@pytest.mark.slow_except("xml")
@pytest.mark.parametrize("family", ["hermes", "hermes_special", "xml", "llama", "granite"])
def test_a_forced_call_fits_its_schema(model, family):
    tokenizer, schemas = tokenizer_of(family), {each["name"]: each["parameters"] for each in TOOLS}
    bias = {tokenizer.eos_token_id: 100, tokenizer.encode("<think>")[0]: -100}
    llm, params = engine(model, family), ji.SamplingParams(n=8, seed=0, max_tokens=150, logit_bias=bias)
    for choice, expected in (("required", {"set", "ask"}), ("ask", {"ask"}), ("set", {"set"})):
        replies = llm.chat(QUESTION, params, tools=TOOLS, tool_choice=choice)
        calls = [each.tool_calls[0]["function"] for each in replies]
        assert {each["name"] for each in calls} <= expected and {each.content for each in replies} == {""}
        for each in calls:
            jsonschema.validate(each["arguments"], schemas[each["name"]])


def test_a_schema_applies_after_the_reasoning_in_both_drivers(model):

    tokenizer = tokenizer_of("hermes")
    tokens = tokenizer.encode("So.</think>\n\nno<|im_end|>")
    options = {"logits_processors": [Recite(np.array(tokens))]}
    params = ji.SamplingParams(
        structured_outputs={"choice": [" <tool_call>"]}, stop_token_ids=[tokenizer.eos_token_id], seed=0
    )
    opening = {"chat_template": "<|im_start|>assistant\n<think>{{ '\n' }}"}
    (reply,) = engine(model, "hermes", **options).chat(QUESTION, params, chat_template_kwargs=opening)
    assert (reply.reasoning, reply.content) == ("So.", " <tool_call>")
    sampling = ji.pack_sampling(params, tokenizer=tokenizer)
    output = ji.generate(model, [reply.prompt_token_ids], None, jax.random.key(0), sampling=sampling, **options)
    assert output.tokens[0, : output.lengths[0]].tolist() == reply.token_ids


def test_an_optional_hint_allows_null_and_two_bounds_are_not_merged():
    def call_with(a: int | None):
        """Does it.

        Args:
            a: A number.
        """

    assert '{"type": "null"}' in reader_of(tokenizer_of("hermes"), [call_with]).forced_grammar("required")
    both = tool("f", a={"maxLength": 2, "anyOf": [{"type": "string", "maxLength": 9}]})
    with pytest.raises(ji.RequestError, match="cannot be enforced"):
        reader_of(tokenizer_of("xml"), [both]).forced_grammar("f")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "needs tools="),
        ({"tools": TOOLS, "tool_choice": "get"}, "get"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}, "not as both"),
        ({"tools": TOOLS, "tool_choice": "set", "sampling_params": ji.SamplingParams(stop="a")}, "neither stop"),
        ({"tools": [tool("f", ["a"], a={"not": {"type": "null"}})], "tool_choice": "f"}, "cannot be enforced"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(ji.RequestError, match=message):
        engine(model, "hermes").chat(QUESTION, **options)
    with pytest.raises(ji.RequestError, match="tools needs a conversation"):
        engine(model, "hermes").stream("Hi", tools=TOOLS)
