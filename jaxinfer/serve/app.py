"""The routes, and the guard that stands before them all."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.core.limits import MAX_BODY_BYTES
from jaxinfer.serve.bodies import ChatBody, TextBody, TokenizeBody
from jaxinfer.serve.errors import ApiError
from jaxinfer.serve.responses import DONE, event, json_response, send_events
from jaxinfer.serve.service import Service

CLIENT_LEFT = 499
SEND_SECONDS = 60  # for which a client may read nothing, and keep its places in the queue


def make_app(service: Service, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, service=service, api_key=api_key)
    app.add_exception_handler(HTTPException, lambda _, error: ApiError.of(error).response)

    @app.get("/health")
    async def health() -> Response:
        service.check_usable()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": service.models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response({each["id"]: each for each in service.models()}[service.name_of(name)])

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await service.tokenize(TokenizeBody.read(await _body_of(request))))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return Answer(service, TextBody.read(await _body_of(request)))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Answer(service, ChatBody.read(await _body_of(request)))

    return app


class Guard:
    """Checks the key, turns every failure into an error object, and counts the responses."""

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app, self._service, self._key = app, service, api_key and api_key.encode()
        self._turnstile = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            try:
                async with asyncio.timeout(SEND_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        try:
            self._check(scope)
            if scope["method"] == "POST":
                await self._take_a_turn()
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except (Exception, asyncio.CancelledError) as error:  # uvicorn cancels what outlasts the shutdown
            refusal = ApiError.of(error) if isinstance(error, Exception) else ApiError(503, "The server has stopped.")
            if status == CLIENT_LEFT:
                await refusal.response(scope, receive, send)
            else:  # once a stream's status has gone out, an error can only be its last event
                await send({"type": "http.response.body", "body": (event(refusal.body) + DONE).encode()})
            status = refusal.status
        self._service.metrics.responses.labels(status).inc()

    async def _take_a_turn(self) -> None:
        """Lets one request in at a time. The loop would otherwise read all of a burst before the first of them ran."""
        async with self._turnstile:
            await asyncio.sleep(0)

    def _check(self, scope: Scope) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = not self._key or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._key)
        )
        if not has_key and scope["path"] != "/health":
            raise ApiError(401, "Give the server's key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
        if not self._service.is_ready:
            raise ApiError(503, "The server is warming up.")


class Answer(Response):
    """It generates as it is sent, so that a client that leaves aborts its request, streamed or not."""

    def __init__(self, service: Service, body: TextBody | ChatBody) -> None:
        super().__init__()
        self._service, self._asked = service, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with self._service.answering(self._asked) as result:
                await (send_events(result, send) if self._asked.stream else json_response(result)(scope, receive, send))

        await _unless_the_client_leaves(answer, receive)


async def _unless_the_client_leaves(work: Callable[[], Awaitable[Any]], receive: Receive) -> None:
    """The body has been read, so the only message left is that of the connection's end."""
    working, leaving = asyncio.ensure_future(work()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if max(len(body), int(request.headers.get("content-length", 0))) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body has more than {MAX_BODY_BYTES:,} bytes, which is the limit.")
    return bytes(body)
