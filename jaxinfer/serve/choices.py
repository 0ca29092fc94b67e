"""Writes completions, whole or piece by piece, as the choices of OpenAI's two kinds of response."""

import collections
import dataclasses
import itertools
import json
import operator
import uuid
from typing import Any

from jaxinfer.engine.results import Completion
from jaxinfer.serve.bodies import ChatBody, TextBody
from jaxinfer.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]


class TextChoices:
    prefix, whole, piece = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: TextBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer = body, tokenizer
        self._offsets: dict[int, int] = {}  # of the choices that have begun

    def count(self, completion: Completion) -> int:
        return 0 if self._body.is_only_echo else len(completion.token_ids)

    def write(self, completion: Completion) -> Json | None:
        body, index = self._body, completion.prompt_index * self._body.n + completion.sample_index
        text, tokens, logprobs = completion.text or "", completion.token_ids, list[Any](completion.logprobs)
        places = zip(completion.top_logprobs or (), tokens, logprobs, strict=False)
        tops: list[Any] = [top | {token: own} for top, token, own in places]
        if body.is_only_echo:
            text, tokens, logprobs, tops = "", [], [], []
        in_text = [body.skip_special_tokens is False or self._tokenizer._has_text(token) for token in tokens]
        if body.echo and index not in self._offsets:
            scores, prompt = completion.prompt_logprobs or [], completion.prompt_token_ids
            echoed = self._prompt_text(completion)
            text, tokens, tops = echoed + text, prompt + tokens, scores + tops
            is_added = prompt[0] == self._tokenizer.bos_token_id and not echoed.encode().startswith(
                self._tokenizer.token_bytes(prompt[0])
            )
            in_text = [not is_added] + [True] * (len(prompt) - 1) + in_text
            logprobs = [each and each[token] for each, token in zip(scores, prompt, strict=False)] + logprobs
        self._offsets.setdefault(index, 0)
        return {
            "index": index,
            "text": text,
            "logprobs": None if body.logprobs is None else self._logprobs(index, tokens, in_text, logprobs, tops),
            "finish_reason": "length" if body.is_only_echo else completion.finish_reason,
        }

    def _prompt_text(self, completion: Completion) -> str:
        given = self._body.prompts[completion.prompt_index]
        return given if isinstance(given, str) else self._tokenizer.decode(given, skip_special_tokens=False)

    def _logprobs(
        self, index: int, tokens: list[int], in_text: list[bool], logprobs: list[Any], tops: list[Any]
    ) -> Json:
        spellings = [self._tokenizer.token_bytes(token) for token in tokens]
        starts = (sum(byte & 0xC0 != 0x80 for byte in each) for each in spellings)  # of characters
        lengths = map(operator.mul, starts, in_text)
        *offsets, self._offsets[index] = itertools.accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": list(map(_shown, spellings)),
            "token_logprobs": [each and _finite(each) for each in logprobs],
            "top_logprobs": [top and self._by_text(top) for top in tops],
            "text_offset": offsets,
        }

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """The likeliest first. Of two tokens that are spelled alike, that one stands."""
        shown: dict[str, float] = {}
        for token, logprob in sorted(top.items(), key=lambda item: -item[1]):
            shown.setdefault(_shown(self._tokenizer.token_bytes(token)), _finite(logprob))
        return shown


class ChatChoices:
    prefix, whole, piece = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer = body, tokenizer
        self._calls = collections.Counter[int]()  # so far, of the choices that have begun

    def count(self, completion: Completion) -> int:
        return len(completion.token_ids)

    def write(self, completion: Completion) -> Json | None:
        """None for a piece that has nothing to show yet, such as the middle of a tool call."""
        index, streams = completion.sample_index, self._body.stream
        if self._body.wants_all_text:
            completion = dataclasses.replace(completion, content=completion.text, reasoning=None, tool_calls=())
        message: Json = {} if index in self._calls else {"role": "assistant"}
        calls = [
            _call(each) | ({"index": self._calls[index] + nth} if streams else {})
            for nth, each in enumerate(completion.tool_calls)
        ]
        self._calls[index] += len(calls)
        if completion.content or not streams:
            message["content"] = completion.content or (None if calls else "")
        if completion.reasoning:  # clients look under either name
            message |= dict.fromkeys(["reasoning", "reasoning_content"], completion.reasoning)
        if calls:
            message["tool_calls"] = calls
        ended = completion.finish_reason
        if not (message or ended or self._body.logprobs):
            return None
        return {
            "index": index,
            "delta" if streams else "message": message,
            "logprobs": {"content": self._logprobs(completion)} if self._body.logprobs else None,
            "finish_reason": "tool_calls" if ended == "stop" and self._calls[index] else ended,
        }

    def _logprobs(self, completion: Completion) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            spelling = self._tokenizer.token_bytes(token)
            return {"token": _shown(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

        places = zip(completion.token_ids, completion.logprobs, completion.top_logprobs or (), strict=True)
        return [
            entry(token, own) | {"top_logprobs": list(itertools.starmap(entry, top.items()))}
            for token, own, top in places
        ]


def _call(call: Json) -> Json:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function | {"arguments": arguments}}


def _shown(spelling: bytes) -> str:
    """A part of a character is shown as its bytes, in OpenAI's way."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB)
