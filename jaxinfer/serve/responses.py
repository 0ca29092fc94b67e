"""The two forms of a response's body: one JSON value, or a stream of them as server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import Response, StreamingResponse

DONE = "data: [DONE]\n\n"


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encoded(body), status, media_type="application/json")


def event(body: Any) -> str:
    return f"data: {_encoded(body)}\n\n"


async def send_events(events: AsyncIterator[Any], send: Any) -> None:
    async def lines() -> AsyncIterator[str]:
        async for each in events:
            yield event(each)
        yield DONE

    headers = {"Cache-Control": "no-cache"}
    await StreamingResponse(lines(), media_type="text/event-stream", headers=headers).stream_response(send)


def _encoded(value: Any) -> str:
    """In ASCII, since some clients split a stream at any of Unicode's line breaks."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
