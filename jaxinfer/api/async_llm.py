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
    """Offers the calls of `LLM` as coroutines, for asyncio programs.

    All tasks share one batch, and cancelling a task aborts its requests. Leaving an `async with` block closes the
    `LLM`.

    Args:
        model: An `LLM`, whose own calls go on working, or whatever `LLM` takes as its model.
        **options: The options of a new `LLM`. They cannot be given beside an existing one.

    Example:
        >>> import asyncio
        >>> async def main():
        ...     engine, params = ji.AsyncLLM(llm), ji.SamplingParams(max_tokens=8)
        ...     return await asyncio.gather(engine.generate("One", params), engine.generate("Two", params))
        >>> first, second = asyncio.run(main())  # in a notebook: await main()
    """

    def __init__(self, model: LLM | Model | str | os.PathLike[str], **options: Any) -> None:
        if isinstance(model, LLM) and options:
            raise ValueError(f"This LLM is already made, so it cannot take {', '.join(options)}. Give them to ji.LLM.")
        self._llm = model if isinstance(model, LLM) else LLM(model, **options)
        self._builder, self._listeners = self._llm._builder, Listeners(self._llm._engine)

    @property
    def llm(self) -> LLM:
        """The `LLM` underneath, for its tokenizer, `stats`, `update_weights` and the rest. Its methods block."""
        return self._llm

    async def generate(
        self, prompts: Any, sampling_params: Params = None, *, adapter: Adapters = None
    ) -> list[Completion]:
        """Continues each prompt, as `LLM.generate` does.

        Args:
            prompts: A string or a list of token ids, or a list of those.
            sampling_params: One `SamplingParams` for all, or a list with one each. The default is
                `LLM.default_sampling_params`.
            adapter: A LoRA adapter for all the requests, or a list with one for each, as in `LLM.generate`.

        Returns:
            A list with `n` instances of `Completion` for each prompt, in order.

        Example:
            >>> import asyncio
            >>> (completion,) = asyncio.run(ji.AsyncLLM(llm).generate("The sky is", ji.SamplingParams(max_tokens=8)))
        """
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
        """Writes the assistant's next turn in each conversation, as `LLM.chat` does.

        Args:
            messages: One conversation, which is a list of `{"role": ..., "content": ...}`, or a list of conversations.
            sampling_params: One `SamplingParams` for all, or a list with one each. The default is
                `LLM.default_sampling_params`.
            chat_template_kwargs, tools, tool_choice: They mean what they do in `LLM.chat`.
            adapter: A LoRA adapter for all the requests, or a list with one for each, as in `LLM.generate`.

        Returns:
            A list with `n` instances of `Completion` for each conversation, in order.

        Example:
            >>> import asyncio
            >>> messages = [{"role": "user", "content": "Name a river."}]
            >>> (reply,) = asyncio.run(ji.AsyncLLM(llm).chat(messages, ji.SamplingParams(max_tokens=8)))
        """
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
        """Yields the completion of one prompt or conversation piece by piece.

        Unlike `LLM.stream`, it goes on generating while its reader is busy, and the next piece then holds all that is
        new.

        Args:
            prompt_or_messages: One prompt, as a string or a list of token ids, or one conversation.
            sampling_params: A `SamplingParams`. The default is `LLM.default_sampling_params`.
            chat_template_kwargs, tools, tool_choice: For a conversation, they mean what they do in `LLM.chat`.
            adapter: A LoRA adapter for this request: an `Adapter`, or its folder or Hub id.

        Returns:
            An asynchronous iterator of `Completion` objects that hold only what is new.

        Example:
            >>> import asyncio
            >>> async def main():
            ...     pieces = ji.AsyncLLM(llm).stream("The sky is", ji.SamplingParams(max_tokens=8))
            ...     return "".join([piece.text async for piece in pieces])
            >>> text = asyncio.run(main())
        """
        chat = Chat(chat_template_kwargs, tools, tool_choice)
        samples = await self._samples(lambda: self._builder.single(prompt_or_messages, chat), sampling_params, adapter)
        async with contextlib.aclosing(self._pieces(samples)) as pieces:
            async for piece in pieces:
                yield piece

    async def loglikelihood(self, contexts: Any, continuations: Any, *, adapter: Adapters = None) -> list[Likelihood]:
        """Scores each continuation after its context, as `LLM.loglikelihood` does.

        Args:
            contexts: A string, a list of token ids or a conversation, or a list of those.
            continuations: A string or a list of token ids, or a list of those.
            adapter: A LoRA adapter for all the requests, or a list with one for each, as in `LLM.generate`.

        Returns:
            A list with a `Likelihood` for each continuation, in order.

        Example:
            >>> import asyncio
            >>> blue, loud = asyncio.run(ji.AsyncLLM(llm).loglikelihood("The sky is", [" blue", " loud"]))
        """
        return await self._results(await asyncio.to_thread(self._llm._scorings, contexts, continuations, adapter))

    async def close(self) -> None:
        """Closes the `LLM`, also one that you passed in. Unfinished calls raise `EngineClosed`.

        Example:
            >>> import asyncio
            >>> engine = ji.AsyncLLM(model)
            >>> asyncio.run(engine.close())
        """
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
