"""A tokenizer's tokens as bytes, which is how a grammar sees them."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfer.text.tokenizer import Tokenizer

THINK = "<think>", "</think>"
_KNOWN: weakref.WeakKeyDictionary[Tokenizer, "Vocabulary"] = weakref.WeakKeyDictionary()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        backend = tokenizer._backend
        markers: Any = [backend.token_to_id(each) for each in THINK]
        self.markers: tuple[int, int] = (-1, -1) if None in markers else (markers[0], markers[1])
        self.size = 1 + max(backend.get_vocab().values())
        # Special tokens and the markers of reasoning spell nothing, and nor does the id past the last.
        self.spellings = [
            tokenizer._bytes_after(token, token) if tokenizer._has_text(token) and token not in self.markers else b""
            for token in range(self.size + 1)
        ]
        self.lengths = np.array(list(map(len, self.spellings)))
        self.bytes = np.frombuffer(b"".join(self.spellings), np.uint8)
        self.starts = self.lengths.cumsum() - self.lengths
        self.line_breaks = [token for token, spelling in enumerate(self.spellings) if spelling in (b"\n", b"\n\n")]

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Vocabulary":
        if tokenizer not in _KNOWN:
            _KNOWN[tokenizer] = Vocabulary(tokenizer)
        return _KNOWN[tokenizer]

    @functools.cached_property
    def for_llguidance(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Wrapped(self.spellings)))


class _Wrapped:
    """What llguidance asks of a tokenizer. Its EOS is the id past the last, since each request has its own stops."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.eos_token_id = len(spellings) - 1
        self.tokens = [each or b"\xff<%d>" % token for token, each in enumerate(spellings)]  # 0xFF marks a special one

    def __call__(self, text: Any) -> list[int]:
        """With no encoder it forces no spelling, and so allows the tokens that a table would."""
        return []
