"""A completion's text, decoded as its tokens arrive. It is immutable, so a caller can try a few tokens and go back.

It is the UTF-8 of the tokens' bytes, however they are cut into rounds. The tokenizer's own `decode` will not do: with
byte fallback, half a character at either end turns every character of the same run of bytes into U+FFFD.
"""

import codecs
import dataclasses
import itertools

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
    text: str = ""  # with no special tokens
    specials: tuple[tuple[int, str], ...] = ()  # and where in the text they stood
    num_tokens: int = 0

    @staticmethod
    def after(prompt: list[int], tokenizer: Tokenizer, stops: tuple[str, ...]) -> "Detokenizer":
        """A prompt of token ids may end inside a character, which then goes to the completion that finishes it."""
        last = list(itertools.islice(filter(tokenizer._has_text, reversed(prompt)), _LONGEST_CHARACTER - 1))
        _, pending = _decode(b"".join(tokenizer._bytes_after(token, token) for token in reversed(last)))
        spelled = tuple(stop for stop in stops if any(token in stop for token in tokenizer._special.values()))
        return Detokenizer(tokenizer, stops, spelled, last[0] if last else None, pending, len(pending))

    def feed(self, tokens: list[int]) -> "Detokenizer":
        tokenizer, previous, pending, inherited = self.tokenizer, self.previous, self.pending, self.inherited
        pieces, length, specials = [self.text], len(self.text), list(self.specials)
        for token in tokens:
            if self.spelled_stops and token in tokenizer._special:
                specials.append((length, tokenizer._special[token]))
            if not tokenizer._has_text(token):
                continue
            data, previous = pending + tokenizer._bytes_after(previous, token), token
            piece, pending = _decode(data)
            if piece and inherited:
                finished = data.startswith(piece[0].encode())
                (piece, pending), inherited = _decode(data[0 if finished else inherited :]), 0
            pieces.append(piece)
            length += len(piece)
        state = previous, pending, inherited, "".join(pieces), tuple(specials), self.num_tokens + len(tokens)
        return Detokenizer(tokenizer, self.stops, self.spelled_stops, *state)

    @property
    def first_stop(self) -> tuple[int, str] | None:
        """Where in the text the earliest stop string starts, and which it is."""
        found = [(self.text.find(stop), stop) for stop in self.stops if stop in self.text]
        whole = self._with_specials()
        found += [(self._shown(whole.find(stop)), stop) for stop in self.spelled_stops if stop in whole]
        return min(found, default=None)

    @property
    def final_text(self) -> str:
        """Up to the first stop string."""
        if stop := self.first_stop:
            return self.text[: stop[0]]
        return self.text + HALF_CHARACTER * (len(self.pending) > self.inherited)

    @property
    def certain_text(self) -> str:
        """What no later token can take back: it leaves out half a character, and what may begin a stop string."""
        length = _before_any(self.stops, self.text)
        if self.spelled_stops:
            length = min(length, self._shown(_before_any(self.spelled_stops, self._with_specials())))
        return self.text[:length]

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
