"""One sample of one prompt, from its arrival to its result."""

import bisect
import dataclasses
import functools
from typing import Literal

from jaxinfer.checkpoint.tokenizer import Tokenizer
from jaxinfer.decoding.params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]
_CONTEXT_TOKENS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    text: str | None  # without the stop token or stop string; None when there is no tokenizer
    token_ids: list[int]  # a stop token is the last
    logprobs: list[float]  # one per token, before penalties, temperature and truncation
    top_logprobs: list[dict[int, float]] | None  # per token, the likeliest first, if `logprobs` was set
    finish_reason: FinishReason
    prompt_index: int
    sample_index: int
    prompt_token_ids: list[int]

    def __repr__(self) -> str:
        content = self.token_ids if self.text is None else self.text
        return f"Completion({content!r}, {len(self.token_ids)} tokens, finish_reason={self.finish_reason!r})"


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams  # with a seed, so that a recomputation draws the same tokens
    prompt_index: int
    sample_index: int
    tokenizer: Tokenizer | None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    completion: Completion | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    def extend(
        self, token_ids: list[int], logprobs: list[float], top: list[dict[int, float]], ended: FinishReason | None
    ) -> None:
        """Takes one round's tokens. `ended` is the device's verdict, which a stop string comes before."""
        checked = len(self.token_ids)
        self.token_ids += token_ids
        self.logprobs += logprobs
        self.top_logprobs += top
        shown = len(self.token_ids) - (ended == "stop")
        if self.params.stop and self._text_before_stop(shown) is not None:
            count = bisect.bisect_left(range(shown), True, checked, key=lambda n: self._text_before_stop(n) is not None)
            self._finish("stop", count, self._text_before_stop(count) or "")
        elif ended:
            self._finish(ended, len(self.token_ids), self._text(shown))

    def _text_before_stop(self, count: int) -> str | None:
        """None if the first `count` tokens have no stop string. One may spell out special tokens, which text omits."""
        plain = self._text(count)
        for text in (plain, self._text(count, skip_special_tokens=False)):
            if starts := [text.index(stop) for stop in self.params.stop or () if stop in text]:
                before = text[: min(starts)]
                return before if text is plain or self.tokenizer is None else self.tokenizer._strip_special(before)
        return None

    def _text(self, count: int, skip_special_tokens: bool = True) -> str:
        if self.tokenizer is None:
            return ""
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=skip_special_tokens)
        # Some tokenizers drop a leading space, so the tokens are decoded behind the end of the prompt.
        context = self.prompt[-_CONTEXT_TOKENS:]
        before, text = decode(context), decode(context + self.token_ids[:count])
        return text[len(before) :] if text.startswith(before) else decode(self.token_ids[:count])

    def _finish(self, reason: FinishReason, count: int, text: str) -> None:
        self.completion = Completion(
            text=None if self.tokenizer is None else text,
            token_ids=self.token_ids[:count],
            logprobs=self.logprobs[:count],
            top_logprobs=None if self.params.logprobs is None else self.top_logprobs[:count],
            finish_reason=reason,
            prompt_index=self.prompt_index,
            sample_index=self.sample_index,
            prompt_token_ids=list(self.prompt),
        )
