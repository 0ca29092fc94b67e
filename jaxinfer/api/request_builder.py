"""Turns a call's arguments into requests. All of a call is checked before any of it runs."""

import contextlib
import dataclasses
import itertools
import os
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxinfer.api.prompts import (
    check_prompt,
    check_vocabulary,
    encode_pairs,
    encode_prompts,
    is_conversation,
    refusing_if_long,
    require_tokenizer,
    within_a_call,
)
from jaxinfer.checkpoint.adapters import load_adapter
from jaxinfer.checkpoint.generation_config import checkpoint_params
from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_CALL_TOKENS, MAX_REQUESTS, check_limit
from jaxinfer.core.quoting import quoted
from jaxinfer.engine.adapters import RequestAdapter
from jaxinfer.engine.request import GenerateRequest, OutputMode, Request, ScoreRequest
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model
from jaxinfer.models.lora import Adapter
from jaxinfer.sampling.packing import check_against_vocabulary
from jaxinfer.sampling.params import SamplingParams, one_per_prompt
from jaxinfer.text.conversation import plain_data, read_messages
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.pairs import common_length
from jaxinfer.text.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
_OneAdapter = Adapter | str | os.PathLike[str] | None
Adapters = _OneAdapter | Sequence[_OneAdapter]
TemplateArguments = Mapping[str, Any] | None
_NEXT_TURN = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]


class Prompt(NamedTuple):
    tokens: list[int]
    next_turn_at: int = 0


class RequestBuilder:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None, max_model_len: int, seed: int | None) -> None:
        self._config, self._tokenizer, self._max_model_len = config, tokenizer, max_model_len
        self._seeds = random.Random(None if seed is None else int(seed))
        self._ids = itertools.count()
        self._defaults: SamplingParams | None = None

    def default_params(self) -> SamplingParams:
        if self._defaults is None:  # not before, since they are an error only where they would apply
            self._defaults = checkpoint_params(self._config.origin, self._max_model_len)
        return self._defaults

    def prompts(self, prompts: Any) -> list[Prompt]:
        return [Prompt(tokens) for tokens in encode_prompts(prompts, self._tokenizer, self._max_model_len)]

    def chats(self, messages: Any, arguments: TemplateArguments) -> list[Prompt]:
        many = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
        conversations = messages if many else [messages]
        check_limit("The call", len(conversations), MAX_REQUESTS, "conversations", "Split it.")
        tokenizer = require_tokenizer(self._tokenizer, "chat")
        if not isinstance(arguments, Mapping | None) or not all(isinstance(name, str) for name in arguments or ()):
            raise RequestError(f"chat_template_kwargs={quoted(arguments)} must be a dict with strings as keys.")
        arguments = plain_data("A template argument", arguments or {})  # an iterator among them can be read only once
        prompts = (self._chat(tokenizer, each, arguments, index) for index, each in enumerate(conversations))
        return within_a_call(prompts, lambda prompt: len(prompt.tokens))

    def single(self, prompt: Any, arguments: TemplateArguments) -> list[Prompt]:
        """One string, list of token ids or conversation."""
        if is_conversation(prompt):
            return self.chats(prompt, arguments)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            raise RequestError(
                "This call takes one prompt, which must be a string or a list of token ids or of messages. "
                "For several, use `generate` or `chat`, or call `add_request` for each and watch them with `step`."
            )
        if arguments:
            raise RequestError("chat_template_kwargs needs a conversation: a list of {'role': ..., 'content': ...}.")
        return self.prompts([prompt])

    def samples(
        self, prompts: list[Prompt], params: Params, call_id: int, output_mode: OutputMode
    ) -> list[GenerateRequest]:
        config = self._config
        each = one_per_prompt(self.default_params() if params is None else params, len(prompts))
        check_limit("The call", sum(one.n for one in each), MAX_REQUESTS, "samples", "Split it, or lower n.")
        copied = sum(len(prompt.tokens) * one.n for prompt, one in zip(prompts, each, strict=True))
        check_limit("The call", copied, MAX_CALL_TOKENS, "prompt tokens in its samples", "Split it, or lower n.")
        for index, (prompt, one) in enumerate(zip(prompts, each, strict=True)):
            self._check(one)
            check_prompt(prompt.tokens, index, config.vocab_size, self._max_model_len, config.max_model_len)

        samples = []
        for index, ((tokens, next_turn_at), one) in enumerate(zip(prompts, each, strict=True)):
            request_id, for_device = next(self._ids), self._for_device(one)
            detokenizer = Detokenizer.after(tokens, self._tokenizer, tuple(one.stop or ())) if self._tokenizer else None
            samples += [
                GenerateRequest(
                    tokens=list(tokens),
                    prompt_length=len(tokens),
                    max_length=min(self._max_model_len, len(tokens) + (one.max_tokens or self._max_model_len)),
                    prompt_index=index,
                    call_id=call_id,
                    next_turn_at=next_turn_at,
                    params=for_device,
                    request_id=request_id,
                    sample_index=sample_index,
                    has_siblings=one.n > 1,
                    detokenizer=detokenizer,
                    output_mode=OutputMode.CHECK if one.stop and output_mode == OutputMode.END else output_mode,
                )
                for sample_index in range(one.n)
            ]
        return samples

    def scorings(self, contexts: Any, continuations: Any, call_id: int) -> list[ScoreRequest]:
        requests = []
        pairs = encode_pairs(contexts, continuations, self._tokenizer, self._max_model_len)
        for index, (context, continuation) in enumerate(within_a_call(pairs, lambda pair: sum(map(len, pair)))):
            tokens = context + continuation
            if not context:
                raise RequestError(f"Context {index} is empty. A model needs at least one token to predict from.")
            if len(tokens) > self._max_model_len:
                raise RequestError(
                    f"Context {index} and its continuation have {len(context)} + {len(continuation)} tokens, "
                    f"more than max_model_len={self._max_model_len}. Shorten them, or raise it."
                )
            check_vocabulary(tokens, f"Context {index} or its continuation", self._config.vocab_size)
            lengths: dict[str, Any] = {"prompt_length": len(context), "max_length": len(tokens)}
            ended: Any = None if continuation else "length"
            requests.append(ScoreRequest(tokens=tokens, prompt_index=index, call_id=call_id, ended=ended, **lengths))
        return requests

    def _check(self, params: SamplingParams) -> None:
        if params.stop:
            require_tokenizer(self._tokenizer, "A stop string")
        check_against_vocabulary(list(params.stop_token_ids or ()), params.logprobs or 0, self._config.vocab_size)

    def _for_device(self, params: SamplingParams) -> SamplingParams:
        stop_ids = list(params.stop_token_ids or ())
        eos = self._tokenizer.eos_token_id if self._tokenizer else None  # the tokenizer may come from elsewhere
        if (
            eos is not None
            and eos < self._config.vocab_size
            and eos not in self._config.stop_token_ids
            and not params.ignore_eos
        ):
            stop_ids.append(eos)
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        return dataclasses.replace(params, stop=(), stop_token_ids=stop_ids, n=1, seed=seed)

    def _chat(self, tokenizer: Tokenizer, messages: Any, arguments: Any, index: int) -> Prompt:
        """A template may write a past answer otherwise than it opens a new one, so it is asked where the two part."""
        messages = read_messages(messages)
        with refusing_if_long(f"Prompt {index}", self._max_model_len):
            tokens = tokenizer._encode_chat(messages, arguments, self._max_model_len)
        check_prompt(tokens, index, self._config.vocab_size, self._max_model_len, self._config.max_model_len)
        with contextlib.suppress(ValueError):  # a template may refuse the made-up turn
            later = tokenizer._encode_chat([*messages, *_NEXT_TURN], arguments, warn=False)
            return Prompt(tokens, common_length(tokens, later))
        return Prompt(tokens)


def give_adapters(requests: Sequence[Request], num_prompts: int, adapters: Adapters, model: Model) -> None:
    """One for all prompts, or one each. Each is read and copied once."""
    each: Any = adapters if isinstance(adapters, list | tuple) else [adapters] * num_prompts
    if len(each) != num_prompts:
        raise RequestError(f"There are {len(each)} adapters for {num_prompts} prompts. Give one, or one each.")
    copies: dict[Any, RequestAdapter | None] = {id(None): None}
    for request in requests:
        adapter = each[request.prompt_index]
        is_path = isinstance(adapter, str | os.PathLike)
        if (key := adapter if is_path else id(adapter)) not in copies:
            copies[key] = RequestAdapter.of(model, load_adapter(model, adapter) if is_path else adapter)
        request.adapter = copies[key]
