"""A completion's text, decoded as its tokens arrive. It is immutable, so a caller can try a few tokens and go back.

It is the UTF-8 of the tokens' bytes, however they are cut into rounds. The tokenizer's own `decode` will not do: with
byte fallback, half a character at either end turns every character of the same run of bytes into U+FFFD.
"""

import codecs
import dataclasses
import itertools
from typing import Any

from jaxinfer.text.tokenizer import Tokenizer

HALF_CHARACTER = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes


@dataclasses.dataclass(frozen=True)
class Detokenizer:
    tokenizer: Tokenizer
    stops: tuple[str, ...]
    spelled_stops: tuple[str, ...]  # those that spell out a special token, and are looked for with these in place
    previous: int | None  # the last token that had text
    pending: bytes = b""  # the start of a character
    inherited: int = 0  # how much of that belongs to the prompt
    text: str = ""  # with no special tokens, unless it keeps those
    specials: tuple[tuple[int, str], ...] = ()  # and where in the text they stood
    num_tokens: int = 0
    keeps_specials: bool = False
    keeps_stop: bool = False
    min_tokens: int = 0
    early: int = 0  # the length of the text of those, in which no stop string may end

    @staticmethod
    def after(prompt: list[int], tokenizer: Tokenizer, stops: tuple[str, ...], **options: Any) -> "Detokenizer":
        """A prompt of token ids may end inside a character, which then goes to the completion that finishes it."""
        last = list(itertools.islice(filter(tokenizer._has_text, reversed(prompt)), _LONGEST_CHARACTER - 1))
        _, pending = _decode(b"".join(tokenizer._bytes_after(token, token) for token in reversed(last)))
        spelled = tuple(stop for stop in stops if any(token in stop for token in tokenizer._special.values()))
        spelled = () if options.get("keeps_specials") else spelled
        return Detokenizer(tokenizer, stops, spelled, last[0] if last else None, pending, len(pending), **options)

    def feed(self, tokens: list[int]) -> "Detokenizer":
        if 0 < (count := self.min_tokens - self.num_tokens) < len(tokens):
            return self.feed(tokens[:count]).feed(tokens[count:])
        tokenizer, previous, pending, inherited = self.tokenizer, self.previous, self.pending, self.inherited
        pieces, length, specials = [self.text], len(self.text), list(self.specials)
        for token in tokens:
            if self.spelled_stops and token in tokenizer._special and count <= 0:
                specials.append((length, tokenizer._special[token]))
            if not tokenizer._has_text(token) and not (self.keeps_specials and token in tokenizer._special):
                continue
            data, previous = pending + tokenizer._bytes_after(previous, token), token
            piece, pending = _decode(data)
            if piece and inherited:
                finished = data.startswith(piece[0].encode())
                (piece, pending), inherited = _decode(data[0 if finished else inherited :]), 0
            pieces.append(piece)
            length += len(piece)
        return dataclasses.replace(
            self,
            previous=previous,
            pending=pending,
            inherited=inherited,
            text="".join(pieces),
            specials=tuple(specials),
            num_tokens=self.num_tokens + len(tokens),
            early=length if count > 0 else self.early,
        )

    @property
    def first_stop(self) -> tuple[int, str] | None:
        """Where in the text the earliest stop string starts, and which it is."""
        found = self._find(self.stops, self.text)
        found += [(self._shown(start), stop) for start, stop in self._find(self.spelled_stops, self._with_specials())]
        return min(found, default=None)

    @property
    def final_text(self) -> str:
        """Up to the first stop string."""
        if stop := self.first_stop:
            shown = stop[1]
            for token in {token for _, token in self.specials}:
                shown = shown.replace(token, "")
            return self.text[: stop[0] + len(shown) * self.keeps_stop]
        return self.text + HALF_CHARACTER * (len(self.pending) > self.inherited)

    @property
    def certain_text(self) -> str:
        """What no later token can take back: it leaves out half a character, and what may begin a stop string."""
        length = _before_any(self.stops, self.text)
        if self.spelled_stops:
            length = min(length, self._shown(_before_any(self.spelled_stops, self._with_specials())))
        return self.text[:length]

    def _find(self, stops: tuple[str, ...], text: str) -> list[tuple[int, str]]:
        return [(start, stop) for stop in stops if (start := text.find(stop, max(0, self.early - len(stop) + 1))) >= 0]

    def _with_specials(self) -> str:
        pieces, start = [], 0
        for place, token in self.specials:
            pieces += [self.text[start:place], token]
            start = place
        return "".join(pieces) + self.text[start:]

    def _shown(self, length: int) -> int:
        """How much of the text lies in that much of `_with_specials`."""
        for place, token in self.specials:
            if length <= place:
                break
            length = max(place, length - len(token))
        return length


def _decode(data: bytes) -> tuple[str, bytes]:
    """The text, and the bytes at the end that may yet become a character."""
    text, consumed = codecs.utf_8_decode(data, "replace", False)
    return text, data[consumed:]


def _before_any(stops: tuple[str, ...], text: str) -> int:
    """The length of the text without its longest ending that begins a stop string."""
    starts = range(max(0, len(text) - max(map(len, stops), default=0)), len(text))
    return next((start for start in starts if any(stop.startswith(text[start:]) for stop in stops)), len(text))
