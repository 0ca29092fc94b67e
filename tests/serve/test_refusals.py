"""Bad input gets OpenAI's error object with its status, and the server goes on."""

import asyncio
import contextlib
import http.client
import json
import random
import select
import threading

import pytest

import jaxinfer as ji
from jaxinfer.api import request_builder
from jaxinfer.core.limits import MAX_BODY_BYTES
from jaxinfer.serve import app
from jaxinfer.serve.bodies import ChatBody, TextBody, TokenizeBody
from jaxinfer.serve.service import Service
from tests.engine.audit import around_decoding
from tests.serve.clients import KEY, events, send, start, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def refusal(status, text):
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error["message"]


def schema(definition):
    return {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, '{"prompt": ', 400, "Invalid JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "Invalid JSON"),
        (TEXT, '{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        (TEXT, '{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        pytest.param(TEXT, '{"prompt": ' + "[" * 10**5, 400, "recursion limit", id="deep"),
        (TEXT, [], 400, "The body"),
        (TEXT, {}, 400, "prompt: Field required"),
        (TEXT, {"prompt": []}, 400, "is empty"),
        (TEXT, {"prompt": [10**30]}, 400, "outside the vocabulary"),
        (TEXT, {"prompt": {"a": 1}}, 400, "must be a string or a list of token ids"),
        (TEXT, {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens: Input should be a valid integer"),
        (TEXT, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens=0"),
        (TEXT, {"prompt": "a", "top_p": 2}, 400, "top_p=2"),
        (TEXT, {"prompt": "a", "logprobs": 21}, 400, "less than or equal to 20"),
        (TEXT, {"prompt": "a", "n": 129}, 400, "less than or equal to 128"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, 400, "more than 1,024 choices"),
        (TEXT, {"prompt": "a" * 1024}, 400, "max_model_len=1024"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": "a", "beams": 2}, 400, "beams: jaxinfer does not implement"),
        (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of"),
        (TEXT, {"prompt": "a", "model": "/etc"}, 404, "There is no model '/etc'"),
        (TEXT, {"prompt": "a", "adapter": "."}, 400, "does not implement"),
        (CHAT, {"messages": []}, 400, "at least one message"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url content"),
        (CHAT, {"messages": HI, "chat_template": "{{ 1 }}"}, 400, "does not implement"),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "template of its own"),
        (CHAT, {"messages": HI, "top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "needs tools"),
        (CHAT, {"messages": HI, "tools": [{"name": "f"}], "parallel_tool_calls": False}, 400, "one tool call"),
        (CHAT, {"messages": HI, "response_format": {"type": "json_schema"}}, 400, "go together"),
        (CHAT, schema({"type": "nonsense"}), 400, "schema"),
        (CHAT, schema({"$ref": "other.json"}), 400, "schema"),
        (CHAT, schema({"type": "object"}) | {"tools": [{"name": "f"}]}, 400, "not searched for tool calls"),
        ("/v1/embeddings", {"input": "a"}, 404, "Not Found"),
        ("/health", {}, 405, "Method Not Allowed"),
    ],
)
def test_bad_requests(server, path, body, status, cause, streams):
    got, message = refusal(*send(server.url, path, body | {"stream": streams} if isinstance(body, dict) else body))
    assert got == status and cause in message


@pytest.mark.filterwarnings("ignore:This chat template")
def test_no_value_in_any_field_gives_a_500(server):
    rng, message = random.Random(0), HI[0] | {"role": "assistant"}
    values = [
        0,
        -1,
        2,
        10**30,
        0.5,
        1e308,
        True,
        "",
        "é",
        [],
        [1],
        [[]],
        ["a"],
        [None],
        [{}],
        {},
        {"a": {}},
        {"1": "x"},
    ]
    kinds = [(TEXT, TextBody, {"prompt": "a", "max_tokens": 1}), (CHAT, ChatBody, {"messages": HI, "max_tokens": 1})]
    statuses = set()
    for path, kind, good in [*kinds, ("/tokenize", TokenizeBody, {"messages": HI})]:
        for name in kind.model_fields.keys() - {"max_tokens", "max_completion_tokens", "logprobs", "allowed_token_ids"}:
            bodies = [good | {name: value} for value in values]
            if name == "messages":
                fields = ("role", "content", "tool_calls", "reasoning", "name")
                bodies += [good | {name: [*HI, message | {field: value}]} for field in fields for value in values]
            for body in bodies:
                status, text = send(server.url, path, body | ({"model": "org/tiny"} if rng.random() < 0.1 else {}))
                assert status in (200, 400, 404), (body, text)
                statuses.add(status)
    assert statuses == {200, 400, 404}


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_body_past_the_limit(server, in_pieces):
    data = b" " * (MAX_BODY_BYTES + 1)
    assert refusal(*send(server.url, TEXT, iter([data]) if in_pieces else data))[0] == 413


@pytest.mark.parametrize("key", ["", "sesam", "sésame"])
def test_every_route_but_health_needs_the_key(server, key):
    for path, body in [
        ("/v1/models", None),
        ("/metrics", None),
        ("/nowhere", None),
        ("/tokenize", {}),
        (TEXT, {}),
        (CHAT, {}),
    ]:
        assert refusal(*send(server.url, path, body, key=key))[0] == 401
    assert send(server.url, "/health", key=key)[0] == 200


def test_a_full_queue_and_a_client_that_leaves_it(llm, monkeypatch):
    running, gate = threading.Event(), threading.Event()
    around_decoding(monkeypatch, lambda run: (running.set(), gate.wait(60), run())[-1])
    before = llm.stats().num_generated_tokens
    with ji.serve.Server(llm, port=0, max_queue=3, warm_up=False) as server:
        with contextlib.closing(
            start(server.url, TEXT, {"prompt": "a", "n": 3, "max_tokens": 900, "ignore_eos": True})
        ):
            assert running.wait(60)
            assert refusal(*send(server.url, TEXT, {"prompt": "a", "stream": True}))[0] == 429
        wait_until(lambda: send(server.url, "/tokenize", {"prompt": "a"})[0] == 200)
        gate.set()
        assert send(server.url, TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
    assert llm.stats().num_generated_tokens - before <= 4 and llm.stats().num_running == 0


def test_a_step_that_fails_is_a_500_that_tells_nothing_and_the_server_goes_on(server, monkeypatch):
    with monkeypatch.context() as patch:
        around_decoding(patch, lambda run: {}["private"])
        assert refusal(*send(server.url, TEXT, {"prompt": "a"})) == (500, "The server failed. Its log has the cause.")
        (event,) = events(send(server.url, TEXT, {"prompt": "a", "stream": True})[1])
        assert event["error"]["type"] == "server_error"
    assert send(server.url, TEXT, {"prompt": "a"})[0] == 200


def test_it_is_not_healthy_while_it_warms_up_or_once_its_llm_is_closed(model, llm, monkeypatch):
    own, listeners, statuses = ji.LLM(model, tokenizer=llm.tokenizer, max_model_len=64), [], []
    listen = ji.serve.server.listen
    monkeypatch.setattr(ji.serve.server, "listen", lambda *place: listeners.append(listen(*place)) or listeners[0])
    monkeypatch.setattr(
        own, "warm_up", lambda: statuses.append(send("{}:{}".format(*listeners[0].getsockname()), "/health")[0])
    )
    with ji.serve.Server(own, port=0) as server:
        assert server.url.startswith("http://127.0.0.1:")
        statuses.append(send(server.url, "/health")[0])
        own.close()
        assert [*statuses, send(server.url, "/health")[0], send(server.url, TEXT, {"prompt": "a"})[0]] == [
            503,
            200,
            503,
            503,
        ]


def test_bad_settings(server, llm, model, adapter):
    for options, cause in [
        ({"port": int(server.url.rpartition(":")[2])}, "Cannot listen"),
        ({"host": ""}, "must be an address"),
        ({"api_key": ""}, "not empty"),
        ({"adapters": {"default": adapter}}, "names that differ"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ji.serve.Server(llm, **{"port": 0} | options)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        ji.serve.Server(ji.LLM(model, max_model_len=64), port=0)


def test_a_text_too_long_to_tokenize_is_not_encoded(server):
    for body in ({"prompt": "x y " * 10**6}, {"messages": [{"role": "user", "content": "x y " * 10**6}]}):
        assert refusal(*send(server.url, "/tokenize", body)) == (
            400,
            "The text has more than 262,144 tokens, which is the limit. Split it.",
        )


def test_slow_grammars_hold_no_other_request_up(server, monkeypatch):
    compile_settings, gate, begun = request_builder.compile_settings, threading.Event(), threading.Event()

    def slowly(params, *others):
        if params.structured_outputs:
            begun.set()
            gate.wait(100)
            raise ji.RequestError("Slow")
        return compile_settings(params, *others)

    monkeypatch.setattr(request_builder, "compile_settings", slowly)
    slow = [start(server.url, TEXT, {"prompt": "a", "structured_outputs": {"regex": "a"}}) for _ in range(40)]
    assert begun.wait(60) and send(server.url, TEXT, {"prompt": "a"})[0] == 200
    assert not select.select([each.sock for each in slow], [], [], 0)[0]
    gate.set()
    assert {each.getresponse().status for each in slow} == {400}


def test_requests_that_outlast_the_shutdown_get_an_error(llm, monkeypatch):
    gate, running = threading.Event(), threading.Event()
    around_decoding(monkeypatch, lambda run: (running.set(), gate.wait(60), run())[-1])
    monkeypatch.setattr(ji.serve.server, "SHUTDOWN_SECONDS", 1)
    with ji.serve.Server(llm, port=0, warm_up=False) as server:
        whole = start(server.url, TEXT, {"prompt": "a"})
        assert running.wait(60)
        stream = (line := start(server.url, TEXT, {"prompt": "a", "stream": True})).getresponse()
    gate.set()
    assert refusal((response := whole.getresponse()).status, response.read()) == (503, "The server has stopped.")
    assert events(stream.read().decode())[-1]["error"]["message"] == "The server has stopped."
    line.close()


def test_a_client_that_reads_nothing_loses_its_places(llm, monkeypatch):
    async def main():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b'{"prompt": "a", "stream": true}'})
        scope = {"type": "http", "method": "POST", "path": TEXT, "headers": [], "query_string": b""}
        await app.make_app(service, None)(scope, messages.get, lambda _: asyncio.Event().wait())

    monkeypatch.setattr(app, "SEND_SECONDS", 0.1)
    service = Service(llm, {"default": None}, 1)
    service.is_ready = True
    asyncio.run(main())
    assert (
        service._queued == 0
        and service.metrics.registry.get_sample_value("jaxinfer_responses_total", {"status": "499"}) == 1
    )


def test_headers_without_end_are_cut_off(server):
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.send(b"GET /health HTTP/1.1\r\nHost: a\r\nLong: ")
        with pytest.raises(ConnectionError):
            for _ in range(64):
                connection.send(b"a" * 2**20)


def test_an_offer_of_http_2_is_ignored(server):
    """Java's client makes one by default."""
    headers = {"Authorization": f"Bearer {KEY}", "Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/tokenize", json.dumps({"prompt": "Hi"}), headers | {"HTTP2-Settings": ""})
        assert connection.getresponse().read().decode() == send(server.url, "/tokenize", {"prompt": "Hi"})[1]
