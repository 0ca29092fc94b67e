"""Answers requests for completions and tokens from an engine."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from jaxinfer.api.async_llm import AsyncLLM
from jaxinfer.api.llm import LLM
from jaxinfer.api.prompts import require_tokenizer
from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_SERVED_CHOICES, MAX_SERVED_TOKENS, check_limit
from jaxinfer.core.quoting import listed, quoted
from jaxinfer.engine.adapters import RequestAdapter
from jaxinfer.engine.request import GenerateRequest, OutputMode
from jaxinfer.engine.results import Completion
from jaxinfer.serve.bodies import ChatBody, TextBody, TokenizeBody
from jaxinfer.serve.choices import ChatChoices, Json, TextChoices
from jaxinfer.serve.errors import ApiError
from jaxinfer.serve.metrics import Metrics
from jaxinfer.text.tokenizer import TooLong

Result = TypeVar("Result")
GRAMMAR_THREADS = 2


class Service:
    def __init__(self, llm: LLM, models: Mapping[str, RequestAdapter | None], max_queue: int) -> None:
        """The first of the `models` is the one with no adapter."""
        self.llm, self.metrics, self.is_ready = llm, Metrics(llm), False
        self._engine, self._tokenizer = AsyncLLM(llm), require_tokenizer(llm.tokenizer, "The server")
        self._models, self._created = models, int(time.time())
        self._max_queue, self._queued = max_queue, 0
        self._grammars = ThreadPoolExecutor(GRAMMAR_THREADS)  # apart, so that slow ones hold no other request up

    def check_usable(self) -> None:
        try:
            self.llm._engine.core.check_usable()
        except ValueError as error:  # it is closed, or its weights were donated
            raise ApiError(503, str(error)) from None

    def models(self) -> list[Json]:
        facts = {"object": "model", "created": self._created, "owned_by": "jaxinfer", "root": self.name_of(None)}
        return [{"id": name, **facts, "max_model_len": self.llm.max_model_len} for name in self._models]

    def name_of(self, asked: str | None) -> str:
        if asked is not None and asked not in self._models:
            message = f"There is no model {quoted(asked)} here. The models are: {listed(self._models)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return next(iter(self._models)) if asked is None else asked

    async def tokenize(self, body: TokenizeBody) -> Json:
        most = max(MAX_SERVED_TOKENS, self.llm.max_model_len)

        def encode() -> list[int]:
            try:
                if body.prompt is not None:
                    self._tokenizer._check_text(body.prompt, most)
                    return self._tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
                arguments, tools, _ = body.chat
                return self._tokenizer._encode_chat(
                    body.turns, {**(arguments or {}), **({"tools": tools} if tools else {})}, most
                )
            except TooLong:
                raise RequestError(f"The text has more than {most:,} tokens, which is the limit. Split it.") from None

        self.name_of(body.model)
        if (body.prompt is None) == (not body.messages):
            raise RequestError("Give either prompt or messages.")
        with self._places(1):
            tokens = await _checking(encode)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.llm.max_model_len}

    @contextlib.asynccontextmanager
    async def answering(self, body: TextBody | ChatBody) -> AsyncIterator[Any]:
        """Gives the response, or the events of a stream. Its places in the queue are held until the block ends."""
        start, model = time.perf_counter(), self.name_of(body.model)
        choices = (
            ChatChoices(body, self._tokenizer) if isinstance(body, ChatBody) else TextChoices(body, self._tokenizer)
        )
        head = {"id": f"{choices.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        count = body.n * (len(body.prompts) if isinstance(body, TextBody) else 1)
        check_limit("The request", count, min(MAX_SERVED_CHOICES, self._max_queue), "choices", "Split it, or lower n.")
        with self._places(count):
            self.check_usable()
            samples = await _checking(
                lambda: self._samples(body, self._models[model]), self._grammars if body.has_grammar else None
            )
            if body.stream:
                events = self._events(samples, choices, head, body.stream_options.include_usage, start)
                async with contextlib.aclosing(events):
                    yield events
            else:
                usage, completions = _Usage(), await self._engine._results(samples)
                for completion in map(_checked, completions):
                    usage.add(completion, choices.count(completion))
                written = await asyncio.to_thread(lambda: list(map(choices.write, completions)))
                yield head | {"object": choices.whole, "choices": written, "usage": usage.json}
        self.metrics.duration.observe(time.perf_counter() - start)

    def _samples(self, body: TextBody | ChatBody, adapter: Any) -> list[GenerateRequest]:
        params, builder = body.params(self.llm), self.llm._builder
        prompts = builder.chats(body.turns, body.chat) if isinstance(body, ChatBody) else builder.prompts(body.prompts)
        return self.llm._samples(prompts, params, adapter, OutputMode.LISTEN)

    async def _events(
        self,
        samples: list[GenerateRequest],
        choices: TextChoices | ChatChoices,
        head: Json,
        with_usage: bool,
        start: float,
    ) -> Any:
        usage, head = _Usage(), head | {"object": choices.piece}
        async with contextlib.aclosing(self._engine._pieces(samples)) as pieces:
            async for piece in pieces:
                if not usage.prompts:
                    self.metrics.first_token.observe(time.perf_counter() - start)
                usage.add(_checked(piece), choices.count(piece))
                if choice := choices.write(piece):
                    yield head | {"choices": [choice]}
        if with_usage:
            yield head | {"choices": [], "usage": usage.json}

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._queued + count > self._max_queue:
            raise ApiError(
                429, f"The server is full, at {self._max_queue:,} choices. Try again later.", code="queue_full"
            )
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count


class _Usage:
    """A prompt counts once, whatever its `n`."""

    def __init__(self) -> None:
        self.prompts: dict[int, tuple[int, int]] = {}  # its tokens, and those of them that were cached
        self._generated = 0

    def add(self, completion: Completion, generated: int) -> None:
        length = len(completion.prompt_token_ids)
        _, cached = self.prompts.get(completion.prompt_index, (length, length))
        self.prompts[completion.prompt_index] = length, min(cached, completion.num_cached_tokens)
        self._generated += generated

    @property
    def json(self) -> Json:
        given, cached = map(sum, zip(*self.prompts.values(), strict=True))
        counts = {"prompt_tokens": given, "completion_tokens": self._generated, "total_tokens": given + self._generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


async def _checking(prepare: Callable[[], Result], threads: Executor | None = None) -> Result:
    """In a thread, since a long text or a grammar takes time. Whatever it refuses is the request's fault."""
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, prepare)
    except ValueError as error:
        raise ApiError(400, str(error)) from None


def _checked(completion: Completion) -> Completion:
    if completion.finish_reason == "error" and completion.stop_reason:
        raise ApiError(400, "The request's constraints left no token to choose. Loosen them.")
    scores = (score for each in completion.prompt_logprobs or () if each for score in each.values())
    if completion.finish_reason == "error" or any(map(math.isnan, scores)):
        raise ApiError(500, "The model's logits were not finite. Serving it in float32 may help.")
    return completion
