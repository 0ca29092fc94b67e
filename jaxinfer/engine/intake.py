"""Turns a call's arguments into requests. All of a call is checked before any of it runs."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxinfer.checkpoint.generation_config import default_params
from jaxinfer.checkpoint.tokenizer import Tokenizer
from jaxinfer.decoding.packing import check_against_vocabulary
from jaxinfer.decoding.params import SamplingParams, one_per_prompt
from jaxinfer.engine.prompts import (
    check_prompt,
    check_vocabulary,
    common_length,
    encode_pairs,
    encode_prompts,
    require_tokenizer,
)
from jaxinfer.engine.request import Inbox, Pace, Sample, Scoring
from jaxinfer.engine.text import Transcript
from jaxinfer.models.config import ModelConfig
from jaxinfer.quoting import quoted

Params = SamplingParams | Sequence[SamplingParams] | None
TemplateArguments = Mapping[str, Any] | None
_NEXT_TURN = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]


class Prompt(NamedTuple):
    tokens: list[int]
    next_turn_at: int = 0


class Intake:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None, max_model_len: int, seed: int | None) -> None:
        self._config, self._tokenizer, self._max_model_len = config, tokenizer, max_model_len
        self._seeds = random.Random(None if seed is None else int(seed))
        self._ids = itertools.count()

    def prompts(self, prompts: Any) -> list[Prompt]:
        return [Prompt(tokens) for tokens in encode_prompts(prompts, self._tokenizer)]

    def chats(self, messages: Any, arguments: TemplateArguments) -> list[Prompt]:
        many = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
        tokenizer = require_tokenizer(self._tokenizer, "chat")
        if not isinstance(arguments, Mapping | None) or not all(isinstance(name, str) for name in arguments or ()):
            raise ValueError(f"chat_template_kwargs={quoted(arguments)} must be a dict with strings as keys.")
        return [_chat(tokenizer, each, arguments or {}) for each in (messages if many else [messages])]

    def single(self, prompt: Any, arguments: TemplateArguments) -> list[Prompt]:
        """One string, list of token ids or conversation."""
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)
        if arguments and not is_chat:
            raise ValueError("chat_template_kwargs needs a conversation: a list of {'role': ..., 'content': ...}.")
        return self.chats(prompt, arguments) if is_chat else self.prompts([prompt])

    def samples(self, prompts: list[Prompt], params: Params, inbox: Inbox, pace: Pace) -> list[Sample]:
        config = self._config
        each = one_per_prompt(default_params(config.generation_config) if params is None else params, len(prompts))
        for index, (prompt, one) in enumerate(zip(prompts, each, strict=True)):
            self._check(one)
            check_prompt(prompt.tokens, index, config.vocab_size, self._max_model_len, config.max_model_len)

        samples = []
        for index, ((tokens, next_turn_at), one) in enumerate(zip(prompts, each, strict=True)):
            request_id, for_device = next(self._ids), self._for_device(one)
            transcript = Transcript.after(tokens, self._tokenizer, tuple(one.stop or ())) if self._tokenizer else None
            samples += [
                Sample(
                    tokens=list(tokens),
                    prompt_length=len(tokens),
                    max_length=min(self._max_model_len, len(tokens) + (one.max_tokens or self._max_model_len)),
                    prompt_index=index,
                    inbox=inbox,
                    next_turn_at=next_turn_at,
                    params=for_device,
                    request_id=request_id,
                    sample_index=sample_index,
                    has_siblings=one.n > 1,
                    transcript=transcript,
                    pace=Pace.CHECK if one.stop and pace == Pace.END else pace,
                )
                for sample_index in range(one.n)
            ]
        return samples

    def scorings(self, contexts: Any, continuations: Any, inbox: Inbox) -> list[Scoring]:
        requests = []
        for index, (context, continuation) in enumerate(encode_pairs(contexts, continuations, self._tokenizer)):
            tokens = context + continuation
            if not context:
                raise ValueError(f"Context {index} is empty. A model needs at least one token to predict from.")
            if len(tokens) > self._max_model_len:
                raise ValueError(
                    f"Context {index} and its continuation have {len(context)} + {len(continuation)} tokens, "
                    f"more than max_model_len={self._max_model_len}. Shorten them, or raise it."
                )
            check_vocabulary(tokens, f"Context {index} or its continuation", self._config.vocab_size)
            lengths: dict[str, Any] = {"prompt_length": len(context), "max_length": len(tokens)}
            ended: Any = None if continuation else "length"
            requests.append(Scoring(tokens=tokens, prompt_index=index, inbox=inbox, ended=ended, **lengths))
        return requests

    def _check(self, params: SamplingParams) -> None:
        if params.stop:
            require_tokenizer(self._tokenizer, "A stop string")
        check_against_vocabulary(list(params.stop_token_ids or ()), params.logprobs or 0, self._config.vocab_size)

    def _for_device(self, params: SamplingParams) -> SamplingParams:
        stop_ids = list(params.stop_token_ids or ())
        eos = self._tokenizer.eos_token_id if self._tokenizer else None  # the tokenizer may come from elsewhere
        if eos is not None and eos not in self._config.stop_token_ids and not params.ignore_eos:
            stop_ids.append(eos)
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        return dataclasses.replace(params, stop=(), stop_token_ids=stop_ids, n=1, seed=seed)


def _chat(tokenizer: Tokenizer, messages: Any, arguments: Mapping[str, Any]) -> Prompt:
    """A template may write a past answer otherwise than it opens a new one, so it is asked where the two part."""
    tokens = tokenizer.encode_chat(messages, **arguments)
    with contextlib.suppress(ValueError):  # a template may refuse the made-up turn
        return Prompt(tokens, common_length(tokens, tokenizer.encode_chat([*messages, *_NEXT_TURN], **arguments)))
    return Prompt(tokens)
