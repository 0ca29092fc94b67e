"""`Server`: listens in a thread of its own, so that a notebook or a program goes on beside it."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Mapping
from typing import Self

import uvicorn

from jaxinfer.api.llm import LLM
from jaxinfer.checkpoint.adapters import load_adapter
from jaxinfer.core.limits import MAX_REQUESTS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.engine.adapters import RequestAdapter
from jaxinfer.models.lora import Adapter
from jaxinfer.serve.app import make_app
from jaxinfer.serve.service import Service

SHUTDOWN_SECONDS = 30
SWITCH_SECONDS = 0.0005  # that the engine waits for Python's lock while the server holds it. The default is a step's
YOUNG_OBJECTS = 50_000  # that start a collection. By default every step's pieces would, and each walks their prompts
BACKLOG = 2048  # of connections


class Server:
    """Serves an `LLM` over HTTP with OpenAI's interface, from a thread of its own. It needs the `serve` extra.

    The constructor returns once the server is ready, and your program can go on using the `LLM` beside it. It serves
    until `close` is called, or until the end of a `with` block.

    Args:
        llm: The `LLM` to serve.
        host: The address to listen on. "0.0.0.0" lets other machines in.
        port: The port to listen on. 0 takes a free one, which `url` then has.
        api_key: If it is given, every route but `/health` needs the header `Authorization: Bearer KEY`.
        served_model_name: What a request calls the model.
        adapters: A dict from names to LoRA adapters, each an `Adapter`, a folder or a Hub id. A request chooses one by
            giving its name as the model.
        max_queue: The most choices (samples) that may be unfinished at once. Past that, requests get the status 429.
        warm_up: Whether to compile the engine's programs before the first request.

    Raises:
        ValueError: It cannot listen on that address and port, or an option is out of range.

    Example:
        >>> import openai
        >>> messages = [{"role": "user", "content": "Name a river."}]
        >>> with ji.serve.Server(llm, port=0, warm_up=False) as server:
        ...     client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        ...     answer = client.chat.completions.create(model="default", messages=messages, max_tokens=1)
        >>> answer.usage.completion_tokens
        1
    """

    def __init__(
        self,
        llm: LLM,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        served_model_name: str = "default",
        adapters: Mapping[str, Adapter | str | os.PathLike[str]] | None = None,
        max_queue: int = 4096,
        warm_up: bool = True,
    ) -> None:
        if not isinstance(llm, LLM):
            raise ValueError(f"Server takes an LLM, such as ji.LLM(model), and not {quoted(llm)}.")
        check_settings(host, port, api_key)
        models = _models(llm, served_model_name, {} if adapters is None else adapters)
        service = Service(llm, models, check_count("max_queue", max_queue, maximum=MAX_REQUESTS))
        listener = listen(host, port)
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            make_app(service, api_key),
            http="h11",  # httptools would take headers of any size, and drop the body of a request that offers HTTP/2
            lifespan="off",
            ws="none",
            log_config=None,  # the logging of the program is its own
            access_log=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=([listener],), name="jaxinfer-server", daemon=True
        )
        self._thread.start()
        try:
            if warm_up:
                llm.warm_up()
        except BaseException:
            self.close()
            raise
        service.is_ready = True

    @property
    def url(self) -> str:
        """Its address, such as `http://127.0.0.1:8000`. OpenAI's client takes this with `/v1` after it."""
        return self._url

    def close(self) -> None:
        """Stops listening, and gives running requests 30 seconds to finish. The `LLM` stays open.

        Example:
            >>> server = ji.serve.Server(llm, port=0, warm_up=False)
            >>> server.close()
        """
        self._uvicorn.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self._url}{'' if self._thread.is_alive() else ', closed'})"


def dedicate_the_process() -> None:
    """For a process that only serves, once it has compiled. These settings are Python's, and hold for all of it."""
    gc.collect()
    gc.freeze()  # or a full collection would walk all that tracing has left behind, while every stream waits
    gc.set_threshold(YOUNG_OBJECTS)
    sys.setswitchinterval(SWITCH_SECONDS)


def check_settings(host: str, port: int, api_key: str | None) -> None:
    check_count("port", port, minimum=0, maximum=2**16 - 1)
    if not isinstance(host, str) or not host:  # an empty one would mean every interface
        raise ValueError(f"host={quoted(host)} must be an address, such as 127.0.0.1, or 0.0.0.0 for all.")
    if api_key is not None and not (isinstance(api_key, str) and api_key and api_key == api_key.strip()):
        raise ValueError("The API key must be a string that is not empty, with no space at either end.")


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ValueError(f"Cannot listen on {quoted(host)}, port {port}: {error}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token is held back
    return listener


def _models(
    llm: LLM, own_name: str, adapters: Mapping[str, Adapter | str | os.PathLike[str]]
) -> dict[str, RequestAdapter | None]:
    if not isinstance(adapters, Mapping):
        raise ValueError(f"adapters={quoted(adapters)} must be a dict from names to adapters.")
    names = [own_name, *adapters]
    if not all(isinstance(name, str) and name for name in names) or len({*names}) < len(names):
        raise ValueError(f"The model and its adapters need names that differ and are not empty, not {quoted(names)}.")
    loaded = (
        load_adapter(llm.model, each) if isinstance(each, str | os.PathLike) else each for each in adapters.values()
    )
    return dict(zip(names, [None, *(RequestAdapter.of(llm.model, each) for each in loaded)], strict=True))
