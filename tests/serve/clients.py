"""Ways to reach a server that a test has started on loopback."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "sesame"


def client_of(url, kind=openai.OpenAI, *, strict=True):
    return kind(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=300, _strict_response_validation=strict)


def start(url, path, body=None, *, key=KEY, method=None):
    """A connection on which the request has been sent."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, {"Authorization": f"Bearer {key}"})
    return connection


def send(url, path, body=None, **options):
    """The status and the text."""
    with contextlib.closing(start(url, path, body, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def events(text):
    *chunks, last, end = text.split("\n\n")
    assert (last, end) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def metric(url, name, **labels):
    samples = (each for family in text_string_to_metric_families(send(url, "/metrics")[1]) for each in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def wait_until(holds):
    for _ in range(6000):
        if holds():
            return
        time.sleep(0.02)
    raise AssertionError("It never came to hold.")


@contextlib.contextmanager
def serving(*arguments):
    """A process of the command."""
    # A background job starts with SIGINT ignored.
    main = "from signal import *; signal(SIGINT, default_int_handler); import jaxinfer.cli; jaxinfer.cli.main()"
    command = [sys.executable, "-c", main, "serve", *map(str, arguments), "--port", "0", "--api-key", KEY]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def url_of(process):
    lines = []
    for line in process.stderr:
        if found := re.match(r"Serving at (\S+)/v1", line):
            return found[1]
        lines.append(line)
    raise AssertionError("".join(lines))
