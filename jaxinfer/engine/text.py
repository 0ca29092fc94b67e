"""A completion's text, decoded as its tokens arrive. The values are immutable, so an interrupt cannot half-feed one."""

import dataclasses

from jaxinfer.checkpoint.tokenizer import Tokenizer

HALF_CHARACTER = "\ufffd"
CONTEXT_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class _Decoded:
    tokenizer: Tokenizer
    skip_special: bool
    stops: tuple[str, ...]  # to look for in it
    context: list[int]  # new tokens are decoded behind these, because some tokenizers drop a leading space
    settled: str = ""
    pending: list[int] = dataclasses.field(default_factory=list)  # tokens that end in the middle of a character
    pending_text: str = ""

    @property
    def text(self) -> str:
        return self.settled + self.pending_text

    def feed(self, tokens: list[int]) -> "_Decoded":
        pending = self.pending + tokens
        before, after = self._decode(self.context), self._decode(self.context + pending)
        piece = after[len(before) :] if after.startswith(before) else self._decode(pending)
        if piece.endswith(HALF_CHARACTER):
            return dataclasses.replace(self, pending=pending, pending_text=piece)
        context = pending if piece else (self.context + pending)[-CONTEXT_TOKENS * 8 :]
        return _Decoded(self.tokenizer, self.skip_special, self.stops, context, self.settled + piece)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=self.skip_special)


@dataclasses.dataclass(frozen=True)
class Transcript:
    views: tuple[_Decoded, ...]  # without special tokens; and with them, if a stop string spells one out
    num_tokens: int = 0

    @staticmethod
    def after(prompt: list[int], tokenizer: Tokenizer, stops: tuple[str, ...]) -> "Transcript":
        plain = _Decoded(tokenizer, True, stops, prompt[-CONTEXT_TOKENS:])
        spelled = tuple(stop for stop in stops if tokenizer._strip_special(stop) != stop)
        return Transcript((plain, _Decoded(tokenizer, False, spelled, plain.context)) if spelled else (plain,))

    def feed(self, tokens: list[int]) -> "Transcript":
        if not tokens:
            return self
        return Transcript(tuple(view.feed(tokens) for view in self.views), self.num_tokens + len(tokens))

    @property
    def stops(self) -> tuple[str, ...]:
        return self.views[0].stops

    @property
    def has_stop(self) -> bool:
        return any(stop in view.text for view in self.views for stop in view.stops)

    @property
    def final_text(self) -> str:
        """Up to the first stop string."""
        for view in self.views:
            if starts := [view.text.index(stop) for stop in view.stops if stop in view.text]:
                return _shown(view, view.text[: min(starts)])
        return self.views[0].text

    @property
    def certain_text(self) -> str:
        """What no later token can take back: it leaves out half a character, and what may begin a stop string."""
        lengths = []
        for view in self.views:
            text = view.text.rstrip(HALF_CHARACTER)
            begun = [size for stop in view.stops for size in range(len(stop)) if text.endswith(stop[:size])]
            lengths.append(len(_shown(view, text[: len(text) - max(begun, default=0)])))
        return self.views[0].text[: min(lengths)]


def _shown(view: _Decoded, text: str) -> str:
    return text if view.skip_special else view.tokenizer._strip_special(text)
