"""`AsyncLLM`: an `LLM` for asyncio programs."""

import asyncio
import collections
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, Self

from jaxinfer.api.llm import LLM
from jaxinfer.api.request_builder import Adapters, Chat, Params, Prompt, TemplateArguments
from jaxinfer.engine.calls import new_part
from jaxinfer.engine.listeners import Listeners, Mailbox
from jaxinfer.engine.request import GenerateRequest, OutputMode, Request
from jaxinfer.engine.results import Completion, Likelihood, Results
from jaxinfer.models.decoder import Model
from jaxinfer.sampling.params import SamplingParams


class AsyncLLM:
    """The calls of `LLM` as coroutines. All tasks share one batch, and cancelling a task aborts its requests.

    `model` is an `LLM`, whose own calls go on working, or else it and the `options` are those of a new one.
    """

    def __init__(self, model: LLM | Model | str | os.PathLike[str], **options: Any) -> None:
        if isinstance(model, LLM) and options:
            raise ValueError(f"This LLM is already made, so it cannot take {', '.join(options)}. Give them to ji.LLM.")
        self._llm = model if isinstance(model, LLM) else LLM(model, **options)
        self._builder, self._listeners = self._llm._builder, Listeners(self._llm._engine)

    @property
    def llm(self) -> LLM:
        """For the tokenizer, `stats`, `update_weights` and the rest. Its methods block."""
        return self._llm

    async def generate(
        self, prompts: Any, sampling_params: Params = None, *, adapter: Adapters = None
    ) -> list[Completion]:
        """As `LLM.generate`."""
        return await self._results(
            await self._samples(lambda: self._builder.prompts(prompts), sampling_params, adapter)
        )

    async def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        chat_template_kwargs: TemplateArguments = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        adapter: Adapters = None,
    ) -> list[Completion]:
        """As `LLM.chat`."""
        chat = Chat(chat_template_kwargs, tools, tool_choice)
        samples = await self._samples(lambda: self._builder.chats(messages, chat), sampling_params, adapter)
        return await self._results(samples)

    async def stream(
        self,
        prompt_or_messages: Any,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: TemplateArguments = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        adapter: Adapters = None,
    ) -> AsyncGenerator[Completion, None]:
        """As `LLM.stream`, but it generates on while the reader is away, and the next piece then holds all of that."""
        chat = Chat(chat_template_kwargs, tools, tool_choice)
        samples = await self._samples(lambda: self._builder.single(prompt_or_messages, chat), sampling_params, adapter)
        async with contextlib.aclosing(self._pieces(samples)) as pieces:
            async for piece in pieces:
                yield piece

    async def loglikelihood(self, contexts: Any, continuations: Any, *, adapter: Adapters = None) -> list[Likelihood]:
        """As `LLM.loglikelihood`."""
        return await self._results(await asyncio.to_thread(self._llm._scorings, contexts, continuations, adapter))

    async def close(self) -> None:
        """Closes the LLM. Unfinished calls raise EngineClosed."""
        await asyncio.to_thread(self._llm.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncLLM({self._llm!r})"

    async def _samples(self, read: Callable[[], list[Prompt]], params: Params, adapter: Any) -> list[GenerateRequest]:
        """In a thread, since a long text or a grammar takes time. They all stream, to keep the rounds short."""
        return await asyncio.to_thread(lambda: self._llm._samples(read(), params, adapter, OutputMode.LISTEN))

    async def _results(self, requests: Sequence[Request]) -> list[Any]:
        with self._listening(requests, only_ends=True) as mailbox:
            results = {request: result async for request, result in mailbox}
        return Results(results[request] for request in requests)

    async def _pieces(self, samples: Sequence[GenerateRequest]) -> AsyncGenerator[Completion, None]:
        sent: dict[Request, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        with self._listening(samples, only_ends=False) as mailbox:
            async for sample, whole in mailbox:
                if (piece := new_part(whole, sent[sample])).token_ids or piece.finish_reason:
                    yield piece

    @contextlib.contextmanager
    def _listening(self, requests: Sequence[Request], *, only_ends: bool) -> Iterator[Mailbox]:
        mailbox = Mailbox(requests, only_ends=only_ends)
        with contextlib.ExitStack() as stack:
            if requests:
                stack.callback(self._listeners.close, mailbox)
                self._listeners.open(mailbox)
            yield mailbox
