"""Many clients at once, on a tiny model."""

import asyncio
import contextlib
import gc
import json
import socket
import unittest.mock

import numpy as np
import openai
import psutil
import pytest

import jaxinfer as ji
from jaxinfer.bench import serving
from jaxinfer.bench.decoding import Run
from jaxinfer.serve.app import Guard
from tests.serve.clients import KEY, client_of, metric, send, wait_until
from tests.tiny import random_tokens

ENDLESS = {"model": "org/tiny", "extra_body": {"ignore_eos": True}}


@contextlib.contextmanager
def a_client_that_never_reads(url):
    """Its answer is far larger than the sockets' buffers."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 4, "max_tokens": 900, "ignore_eos": True}
    body = json.dumps(body | {"stream": True, "logprobs": True, "top_logprobs": 20})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    )
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        yield


@pytest.mark.slow
def test_200_clients_of_which_a_quarter_hang_up_and_one_never_reads(server, llm):
    prompts = [random_tokens(1 + index % 37, seed=index % 60).tolist() for index in range(199)]

    async def ask(client, index):
        leaves, text = index % 4 == 0, ""
        options = {"prompt": prompts[index], "seed": index, "temperature": 1, "max_tokens": 900 if leaves else 16}
        async with await client.completions.create(**ENDLESS, **options, stream=True) as stream:
            async for chunk in stream:
                text += chunk.choices[0].text
                if leaves:
                    return None
        return text

    async def main():
        async with client_of(server.url, openai.AsyncOpenAI, strict=False) as client:
            return await asyncio.gather(*(ask(client, index) for index in range(199)))

    generated, left = llm.stats().num_generated_tokens, metric(server.url, "jaxinfer_responses_total", status="499")
    with a_client_that_never_reads(server.url):
        texts = asyncio.run(main())
        wait_until(lambda: not llm.stats().num_running)
        assert metric(server.url, "jaxinfer_cache_blocks", state="in_use") == 0
    wait_until(lambda: metric(server.url, "jaxinfer_responses_total", status="499") >= left + 50)
    assert llm.stats().num_generated_tokens - generated < 4 * 900 + 149 * 16 + 50 * 450
    for index, text in enumerate(texts):
        if index % 4:
            assert (
                text
                == llm.generate(prompts[index], ji.SamplingParams(seed=index, max_tokens=16, ignore_eos=True))[0].text
            )


@pytest.mark.slow
def test_memory_stays_flat_over_5000_requests(server):
    def run(indices):
        for index in indices:
            body = {"prompt": f"{index} " * 9, "max_tokens": 2, "stream": index % 2 == 0, "n": index % 50}
            assert send(server.url, "/v1/completions", body | {"n": min(1, body["n"])})[0] == (
                200 if body["n"] else 400
            )
        gc.collect()
        return len(gc.get_objects()), psutil.Process().memory_info().rss

    (objects, size), (more_objects, later_size) = run(range(1000)), run(range(1000, 6000))
    assert more_objects - objects < 2500 and later_size - size < 10e6


def test_the_first_of_a_burst_goes_on_before_the_last_is_read():
    events = []

    async def app(scope, receive, send):
        events.append("read")
        await asyncio.sleep(0)
        events.append("run")

    async def burst():
        guard = Guard(app, unittest.mock.Mock(), None)
        await asyncio.gather(*(guard({"method": "POST", "headers": []}, None, None) for _ in range(20)))

    asyncio.run(burst())
    assert events.index("run") <= 2 and events.count("run") == 20


def test_the_benchmarks_latencies():
    pieces = [[1.5, 1.6, 2.5], [2.1, 2.3], [3.2, 3.6]]
    expected = {
        "first_token_median_ms": 200,
        "first_token_p99_ms": 494,
        "per_token_median_ms": 100,
        "longest_gap_ms": 900,
    }
    assert serving.summary(np.array([1.0, 2.0, 3.0]), pieces, 5) == pytest.approx(expected)


@pytest.mark.slow
def test_the_benchmark_streams_from_a_server(checkpoint, monkeypatch):
    monkeypatch.setattr("jaxinfer.serve.server.dedicate_the_process", lambda: None)
    model, run = ji.load(checkpoint("llama"), dtype="float32"), Run(8, 4, 1, "auto")
    direct, *streamed = serving.measure_serving(model, 1, run, num_requests=3, rates=[100])
    assert direct["total_tokens_per_s"] * direct["time_s"] == pytest.approx(36) and direct["first_batch_share"] > 0
    assert [each["arrivals"] for each in streamed] == ["at once", "100 a second"]
    assert all(each["first_token_median_ms"] > 0 == each["compilations_while_timed"] for each in streamed)
