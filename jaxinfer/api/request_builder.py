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
from jaxinfer.structured.compiler import Compiled, Cursor, check_stop_tokens, compile_settings
from jaxinfer.text.conversation import plain_data, read_messages
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.pairs import common_length
from jaxinfer.text.replies import ReplyReader, reply_reader
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools import tool_schemas

Params = SamplingParams | Sequence[SamplingParams] | None
_OneAdapter = Adapter | str | os.PathLike[str] | None
Adapters = _OneAdapter | Sequence[_OneAdapter]
TemplateArguments = Mapping[str, Any] | None
_NEXT_TURN = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]


class Prompt(NamedTuple):
    tokens: list[int]
    next_turn_at: int = 0
    reader: ReplyReader | None = None  # of a chat
    forced_calls: str | None = None  # the grammar that tool_choice asks for


class Chat(NamedTuple):
    """What a call says of all its conversations."""

    arguments: TemplateArguments = None
    tools: Any = None
    tool_choice: Any = "auto"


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

    def chats(self, messages: Any, chat: Chat) -> list[Prompt]:
        many = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
        conversations = messages if many else [messages]
        check_limit("The call", len(conversations), MAX_REQUESTS, "conversations", "Split it.")
        tokenizer, (arguments, tools, choice) = require_tokenizer(self._tokenizer, "chat"), chat
        if not isinstance(arguments, Mapping | None) or not all(isinstance(name, str) for name in arguments or ()):
            raise RequestError(f"chat_template_kwargs={quoted(arguments)} must be a dict with strings as keys.")
        if tools is not None and (arguments or {}).get("tools") is not None:
            raise RequestError("Give tools either as tools= or in chat_template_kwargs, and not as both.")
        if tools is not None:
            tools = tool_schemas(tools)
            arguments = {**(arguments or {}), "tools": tools}
        arguments = plain_data("A template argument", arguments or {})  # an iterator among them can be read only once
        is_free = isinstance(choice, str | None) and choice in ("auto", "none", None)
        if not is_free and not tools:
            raise RequestError(f"tool_choice={quoted(choice)} needs tools=.")
        grammar = None

        def with_a_reader(prompt: Prompt) -> Prompt:
            nonlocal grammar
            reader = reply_reader(tokenizer, prompt.tokens, tools, arguments.get("chat_template"))
            if grammar is None and not is_free:  # it does not depend on the prompt
                grammar = reader.forced_grammar(choice)
            return prompt._replace(reader=reader.without_calls() if choice == "none" else reader, forced_calls=grammar)

        prompts = (with_a_reader(self._chat(tokenizer, each, arguments, i)) for i, each in enumerate(conversations))
        return within_a_call(prompts, lambda prompt: len(prompt.tokens))

    def single(self, prompt: Any, chat: Chat) -> list[Prompt]:
        """One string, list of token ids or conversation."""
        if is_conversation(prompt):
            return self.chats(prompt, chat)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            raise RequestError(
                "This call takes one prompt, which must be a string or a list of token ids or of messages. "
                "For several, use `generate` or `chat`, or call `add_request` for each and watch them with `step`."
            )
        given = {
            "chat_template_kwargs": chat.arguments,
            "tools": chat.tools,
            "tool_choice": chat.tool_choice not in ("auto", None),
        }
        for name in filter(given.get, given):
            raise RequestError(f"{name} needs a conversation: a list of {{'role': ..., 'content': ...}}.")
        return self.prompts([prompt])

    def samples(
        self, prompts: list[Prompt], params: Params, call_id: int, output_mode: OutputMode
    ) -> list[GenerateRequest]:
        config = self._config
        each = one_per_prompt(self.default_params() if params is None else params, len(prompts))
        check_limit("The call", sum(one.n for one in each), MAX_REQUESTS, "samples", "Split it, or lower n.")
        copied = sum(len(prompt.tokens) * one.n for prompt, one in zip(prompts, each, strict=True))
        check_limit("The call", copied, MAX_CALL_TOKENS, "prompt tokens in its samples", "Split it, or lower n.")
        forced_calls = prompts[0].forced_calls if prompts else None  # all of a call's prompts have the same
        prepared = {key: self._prepare(one, forced_calls) for key, one in {id(one): one for one in each}.items()}
        for index, prompt in enumerate(prompts):
            check_prompt(prompt.tokens, index, config.vocab_size, self._max_model_len, config.max_model_len)

        samples = []
        for index, ((tokens, next_turn_at, reader, _), one) in enumerate(zip(prompts, each, strict=True)):
            (compiled, stop_tokens, for_device), detokenizer = prepared[id(one)], self._detokenizer(tokens, one)
            seed, request_id = self._seeds.getrandbits(63) if one.seed is None else one.seed, next(self._ids)
            for_device, with_specials = dataclasses.replace(for_device, seed=seed), None
            if detokenizer and reader and reader.knows_a_format:
                with_specials = dataclasses.replace(
                    detokenizer, keeps_specials=True, keeps_stop=False, spelled_stops=()
                )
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
                    reader=reader,
                    with_specials=with_specials,
                    is_structured=one.structured_outputs is not None,
                    cursor=Cursor(compiled, tokens, stop_tokens) if compiled else None,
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

    def _prepare(
        self, params: SamplingParams, forced_calls: str | None
    ) -> tuple[Compiled | None, set[int], SamplingParams]:
        """Checks them. Returns their constraint, all their stop tokens, and the settings that are left."""
        config, stop_ids = self._config, list(params.stop_token_ids or ())
        if params.stop:
            require_tokenizer(self._tokenizer, "A stop string")
        if forced_calls and (params.stop or params.structured_outputs):
            raise RequestError(
                "A tool_choice that forces a call goes with neither stop strings nor structured_outputs."
            )
        listed_ids = [*(params.logit_bias or ()), *(params.allowed_token_ids or ())]
        top = max(params.logprobs or 0, params.prompt_logprobs or 0)
        check_against_vocabulary(stop_ids, top, config.vocab_size, listed_ids)
        eos = self._tokenizer.eos_token_id if self._tokenizer else None  # the tokenizer may come from elsewhere
        if eos is not None and eos < config.vocab_size and eos not in config.stop_token_ids and not params.ignore_eos:
            stop_ids.append(eos)
        own = () if params.ignore_eos else config.stop_token_ids
        stop_tokens = {token for token in (*stop_ids, *own) if 0 <= token < config.vocab_size}
        check_stop_tokens(params, bool(forced_calls or params.structured_outputs), stop_tokens)
        compiled: Any = dict.fromkeys(["logit_bias", "allowed_token_ids", "bad_words", "structured_outputs"])
        rest = dataclasses.replace(params, stop=(), stop_token_ids=stop_ids, n=1, **compiled)
        return compile_settings(params, self._tokenizer, forced_calls), stop_tokens, rest

    def _detokenizer(self, prompt: list[int], params: SamplingParams) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer.after(
            prompt,
            self._tokenizer,
            tuple(params.stop or ()),
            keeps_specials=not params.skip_special_tokens,
            keeps_stop=params.include_stop_str_in_output,
            min_tokens=params.min_tokens,
        )

    def _chat(self, tokenizer: Tokenizer, messages: Any, arguments: Any, index: int) -> Prompt:
        """A template may write a past answer otherwise than it opens a new one, so it is asked where the two part."""
        messages = read_messages(messages)
        with refusing_if_long(f"Prompt {index}", self._max_model_len):
            tokens = tokenizer._encode_chat(messages, arguments, self._max_model_len)
        check_prompt(tokens, index, self._config.vocab_size, self._max_model_len, self._config.max_model_len)
        with contextlib.suppress(ValueError):  # a template may refuse the made-up turn
            later = tokenizer._encode_chat([*messages, *_NEXT_TURN], arguments, quiet=True)
            return Prompt(tokens, common_length(tokens, later))
        return Prompt(tokens)


def give_adapters(requests: Sequence[Request], num_prompts: int, adapters: Adapters, model: Model) -> None:
    """One for all prompts, or one each. Each is read and copied once."""
    each: Any = adapters if isinstance(adapters, list | tuple) else [adapters] * num_prompts
    if len(each) != num_prompts:
        raise RequestError(f"There are {len(each)} adapters for {num_prompts} prompts. Give one, or one each.")
    copies: dict[Any, RequestAdapter | None] = {id(one): one for one in each if isinstance(one, RequestAdapter | None)}
    for request in requests:
        adapter = each[request.prompt_index]
        is_path = isinstance(adapter, str | os.PathLike)
        if (key := adapter if is_path else id(adapter)) not in copies:
            copies[key] = RequestAdapter.of(model, load_adapter(model, adapter) if is_path else adapter)
        request.adapter = copies[key]
