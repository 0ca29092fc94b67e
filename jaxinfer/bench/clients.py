"""The benchmark's clients: a script that reads a job as JSON, and prints when each piece of each stream came.

It speaks HTTP on bare sockets, since hundreds of streams would keep a client library busier than the server.
"""

import asyncio
import json
import sys
import time
import urllib.parse


def request(address: urllib.parse.SplitResult, prompt: list[int], new_tokens: int) -> bytes:
    body = json.dumps(
        {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    )
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def stream(address: urllib.parse.SplitResult, message: bytes, due: float, start: float) -> list[float]:
    await asyncio.sleep(start + due - time.perf_counter())
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(message)
    lines = [(line, time.perf_counter() - start) async for line in reader]
    writer.close()
    pieces = [(line, when) for line, when in lines if line.startswith(b"data: {")]
    if not pieces or b'"finish_reason":"length"' not in pieces[-1][0]:
        raise SystemExit(f"A stream did not reach its length: {b''.join(line for line, _ in lines)[-400:]!r}")
    return [when for _, when in pieces]


async def main() -> None:
    job = json.load(sys.stdin)
    address = urllib.parse.urlsplit(job["url"])
    messages = [request(address, prompt, job["new_tokens"]) for prompt in job["prompts"]]
    start = time.perf_counter()
    streams = (stream(address, message, due, start) for message, due in zip(messages, job["arrivals"], strict=True))
    print(json.dumps(await asyncio.gather(*streams)))


if __name__ == "__main__":
    asyncio.run(main())
