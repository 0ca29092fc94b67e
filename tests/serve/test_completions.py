"""What OpenAI's client gets from a tiny model, against the library's own calls."""

import asyncio
import functools
import json
import types
from typing import Literal

import jax
import numpy as np
import openai
import pydantic
import pytest

import jaxinfer as ji
from jaxinfer.serve.bodies import ChatBody
from tests.serve.clients import client_of, events, metric, send
from tests.structured.test_decoding import Recite
from tests.structured.test_tools import QUESTION, REPLY, TOOLS

TINY = {"model": "org/tiny"}
SAMPLED = {"temperature": 0.8, "seed": 4, "max_tokens": 12}
FUNCTIONS = [{"type": "function", "function": each} for each in TOOLS]


def test_the_models_are_listed(client):
    assert [(each.id, each.root) for each in client.models.list()] == [("org/tiny", "org/tiny"), ("tuned", "org/tiny")]
    assert client.models.retrieve("org/tiny").max_model_len == 1024


@pytest.mark.parametrize("prompt", ["Once upon", ["a", "b c"], [5, 6, 7], [[5, 6], [7]]])
def test_every_form_of_prompt_with_samples_whole_and_streamed(server, client, llm, prompt):
    expected = llm.generate(prompt, ji.SamplingParams(n=2, **SAMPLED))
    whole = client.completions.create(**TINY, prompt=prompt, n=2, **SAMPLED)
    wanted = [(index, each.text, each.finish_reason) for index, each in enumerate(expected)]
    assert [(each.index, each.text, each.finish_reason) for each in whole.choices] == wanted
    given = sum(len(each.prompt_token_ids) for each in expected[::2])
    assert (
        whole.usage.prompt_tokens == given == whole.usage.total_tokens - sum(len(each.token_ids) for each in expected)
    )

    options = {"stream": True, "stream_options": {"include_usage": True}}
    with client_of(server.url, strict=False) as lenient:  # its type has no null finish_reason
        *chunks, last = lenient.completions.create(**TINY, prompt=prompt, n=2, **SAMPLED, **options)
    pieces = [[chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index] for index, *_ in wanted]
    assert [(each[0].index, "".join(one.text for one in each), each[-1].finish_reason) for each in pieces] == wanted
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens


def test_usage_counts_cached_tokens(client):
    prompt = list(range(40, 90))
    usages = [client.completions.create(**TINY, prompt=prompt, n=2, max_tokens=1).usage for _ in range(2)]
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 49]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, llm, model, streams, max_tokens):
    prompt = llm.tokenizer.encode("Nж x")
    body = {
        "prompt": prompt,
        "echo": True,
        "logprobs": 2,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": streams,
    }
    text = send(server.url, "/v1/completions", body)[1]
    choices = [each["choices"][0] for each in (events(text) if streams else [json.loads(text)])]
    got = {name: [item for each in choices for item in each["logprobs"][name]] for name in choices[0]["logprobs"]}
    tokens = prompt + llm.generate(prompt, ji.SamplingParams(temperature=0, max_tokens=3))[0].token_ids[:max_tokens]
    logprobs = np.asarray(jax.nn.log_softmax(ji.forward(model, [tokens]))[0, :-1])
    assert got["token_logprobs"][0] is None is got["top_logprobs"][0]
    np.testing.assert_allclose(got["token_logprobs"][1:], logprobs[np.arange(len(logprobs)), tokens[1:]], atol=1e-4)
    np.testing.assert_allclose([max(top.values()) for top in got["top_logprobs"][1:]], logprobs.max(axis=1), atol=1e-4)
    assert got["tokens"][:5] == ["N", "bytes:\\xd0", "bytes:\\xb6", " ", "x"] and got["text_offset"][:5] == [
        0,
        1,
        2,
        2,
        3,
    ]
    assert choices[0]["text"].startswith("Nж x") and choices[-1]["finish_reason"] == "length"


def test_chat_with_logprobs_by_the_async_client(server, llm):
    expected = llm.chat(QUESTION, ji.SamplingParams(logprobs=3, **SAMPLED))[0]
    asked = TINY | {"messages": QUESTION, "logprobs": True, "top_logprobs": 3} | SAMPLED

    async def main():
        async with client_of(server.url, openai.AsyncOpenAI) as client:
            stream = await client.chat.completions.create(**asked, stream=True)
            return (await client.chat.completions.create(**asked)).choices[0], [
                each.choices[0] async for each in stream
            ]

    whole, pieces = asyncio.run(main())
    assert whole.message.content == expected.content == "".join(each.delta.content or "" for each in pieces)
    assert [each.delta.role for each in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    for entries in (whole.logprobs.content, [entry for each in pieces for entry in each.logprobs.content]):
        assert [bytes(each.bytes) for each in entries] == list(map(llm.tokenizer.token_bytes, expected.token_ids))
        assert [each.logprob for each in entries] == pytest.approx(expected.logprobs, abs=1e-4)
        assert [each.logprob for each in entries[-1].top_logprobs] == pytest.approx(
            [*expected.top_logprobs[-1].values()], abs=1e-4
        )


def test_reasoning_and_a_tool_call_come_whole_and_streamed_and_go_back(llm, model):
    recite = Recite(np.array(llm.tokenizer.encode(REPLY + "<|im_end|>")))
    scripted = ji.LLM(model, tokenizer=llm.tokenizer, max_model_len=1024, max_num_seqs=1, logits_processors=[recite])
    asked = {"model": "default", "messages": QUESTION, "tools": FUNCTIONS}
    with ji.serve.Server(scripted, port=0, warm_up=False) as server, client_of(server.url) as client:
        with client.chat.completions.stream(
            **asked | {"tools": [{"type": "function", "function": each | {"strict": True}} for each in TOOLS]}
        ) as stream:
            gathered = stream.get_final_completion().choices[0]
        for choice in (gathered, client.chat.completions.create(**asked).choices[0]):
            message, (call,) = choice.message, choice.message.tool_calls
            assert (message.content, message.reasoning_content, choice.finish_reason) == ("One é.", "So.", "tool_calls")
            assert (call.function.name, call.function.arguments) == ("set", '{"n": 4}')
        result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
        body = {"messages": [*QUESTION, message.model_dump(), result], "tools": FUNCTIONS}
        tokens = json.loads(send(server.url, "/tokenize", body)[1])["tokens"]
        assert REPLY in llm.tokenizer.decode(tokens)
        assert client.chat.completions.create(**asked | body).usage.prompt_tokens == len(tokens)


def test_parse_and_a_forced_call(client, llm):
    class Verdict(pydantic.BaseModel):
        label: Literal["good", "bad"]
        sure: bool

    bias = {str(llm.tokenizer.eos_token_id): 100, str(llm.tokenizer.encode("<think>")[0]): -100}
    asked = TINY | {"messages": QUESTION, "seed": 0, "max_tokens": 150, "logit_bias": bias}
    assert isinstance(
        client.chat.completions.parse(**asked, response_format=Verdict).choices[0].message.parsed, Verdict
    )
    forced = {"tools": FUNCTIONS, "tool_choice": {"type": "function", "function": {"name": "ask"}}}
    message = client.chat.completions.create(**asked, **forced).choices[0].message
    assert message.content is None and json.loads(message.tool_calls[0].function.arguments)["q"] in ("a", "b")


def test_a_models_name_chooses_an_adapter(client, llm, adapter):
    texts = [
        client.completions.create(model=name, prompt="Hi", **SAMPLED).choices[0].text for name in ("tuned", "org/tiny")
    ]
    expected = llm.generate(["Hi", "Hi"], ji.SamplingParams(**SAMPLED), adapter=[adapter, None])
    assert texts == [each.text for each in expected] and texts[0] != texts[1]


def test_the_requests_of_vllms_benchmark(server, llm):
    common = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "temperature": 0.0}
    messages = [{"role": "developer", "content": "Be"}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for path, own in (
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 5, "repetition_penalty": 1.0, "logprobs": None}),
        ("/v1/chat/completions", {"messages": messages, "max_completion_tokens": 5, "audio": None}),
    ):
        *chunks, last = events(send(server.url, path, TINY | common | own)[1])
        assert all(each["choices"] for each in chunks) and not last["choices"]
        assert last["usage"]["completion_tokens"] == 5
    assert last["usage"]["prompt_tokens"] == len(
        llm.tokenizer.encode_chat([{"role": "system", "content": "Be"}, *QUESTION])
    )


def test_metrics_and_no_prompt_in_the_log(server, client, caplog):
    names = ("jaxinfer_generated_tokens_total", "jaxinfer_request_duration_seconds_count")
    before = [metric(server.url, name) for name in names]
    with caplog.at_level("DEBUG", "jaxinfer"), caplog.at_level("DEBUG", "uvicorn"):
        client.completions.create(**TINY, prompt="a secret", max_tokens=7, extra_body={"ignore_eos": True})
    assert [metric(server.url, name) - old for name, old in zip(names, before, strict=True)] == [7, 1]
    assert metric(server.url, "jaxinfer_cache_blocks", state="in_use") == 0 and "a secret" not in caplog.text


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        ({"temperature": 0.6, "stop": "x"}, {"repetition_penalty": 1.0}, {"temperature": 0.6, "stop": "x"}),
        ({"temperature": 0, "max_tokens": 5}, {"top_p": 0.5}, {"top_p": 0.5, "max_tokens": 5}),
        ({"stop": "x"}, {"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}),
        ({}, {"top_p": 0, "seed": -1, "stop": "", "service_tier": "auto"}, {"top_k": 1, "seed": 2**63 - 1}),
        ({}, {"tools": FUNCTIONS, "tool_choice": {"function": {"name": "ask"}}, "parallel_tool_calls": False}, {}),
    ],
)
def test_the_checkpoint_gives_what_a_request_leaves_out(default, given, expected):
    llm = types.SimpleNamespace(default_sampling_params=ji.SamplingParams(**default))
    assert ChatBody.read(json.dumps(given).encode()).params(llm) == ji.SamplingParams(**expected)


def test_special_tokens_and_stop_strings_are_shown_only_on_request(server, llm):
    def choice(path, **body):
        return json.loads(send(server.url, path, body | {"max_tokens": 3})[1])["choices"][0]

    letter, special = ({"logit_bias": {llm.tokenizer.encode(each)[0]: 100}} for each in ("b", "<|im_start|>"))
    chat = functools.partial(choice, "/v1/chat/completions", messages=QUESTION)
    assert chat(**letter, stop="bb", include_stop_str_in_output=True)["message"]["content"] == "bb"
    assert chat(**special, skip_special_tokens=False)["message"]["content"] == "<|im_start|>" * 3
    hidden = choice("/v1/completions", prompt="ab", echo=True, logprobs=0, **special)
    assert hidden["text"] == "ab" and hidden["logprobs"]["text_offset"][-3:] == [2, 2, 2]
