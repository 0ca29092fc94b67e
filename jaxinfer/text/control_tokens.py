"""Keeps a user's text from becoming control tokens.

Before the template runs, a **mark** of random digits goes after the first character of each control token in the
user's text. The template then does not see the token, and in what it writes, only its own tokens are still whole. Those
are encoded as tokens. The rest, with the marks taken out again, is encoded as ordinary text.
"""

import collections
import functools
import re
import secrets
import unicodedata
from collections.abc import Collection, Iterable

import tokenizers

from jaxinfer.core.limits import MAX_VALUES, check_limit


def new_mark() -> str:
    """Digits pass unchanged through `tojson`, `upper` and any normaliser."""
    return str(10**19 + secrets.randbelow(9 * 10**19))


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that takes the longest of them."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def add_marks(pattern: re.Pattern[str], text: str, mark: str) -> str:
    marked, count = pattern.subn(lambda found: found[0] + mark, text, MAX_VALUES + 1)
    check_limit("A message", count, MAX_VALUES, "control tokens and brackets", "Shorten it.")
    return marked


def _rests(tokens: Iterable[str], first: str) -> str:
    return any_of(token[1:] for token in tokens if token[0] == first)


def starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Finds the first character of each, also where they overlap."""
    firsts = {token[0] for token in tokens}
    return re.compile("|".join(f"{re.escape(first)}(?={_rests(tokens, first)})" for first in firsts) or "(?!)")


def brackets_of(tokens: Collection[str], kept: Collection[str]) -> re.Pattern[str]:
    """Finds each character such as `<` at which one of them could begin, unless a `kept` one does."""
    firsts = {token[0] for token in tokens if re.match(r"[^\w\s]", token)}
    return re.compile("|".join(f"{re.escape(first)}(?!{_rests(kept, first)})" for first in firsts) or "(?!)")


class MarkedEncoder:
    """Encodes a template's output, in which `tokens` count only where no mark breaks them."""

    def __init__(self, backend: tokenizers.Tokenizer, tokens: Collection[str]) -> None:
        self._backend, self._pattern = backend, re.compile(any_of(tokens))
        self._added = backend.get_added_tokens_decoder()
        self._ids = {token.content: index for index, token in self._added.items() if token.content in tokens}
        prefix = new_mark()
        self._stand_ins = {token: f"{prefix}{index:010}" for token, index in self._ids.items()}

    def whole_tokens(self, text: str, mark: str) -> list[str]:
        return [found[0] for found in self._pattern.finditer(text) if _is_whole(found, mark)]

    def encode(self, text: str, mark: str) -> list[int]:
        whole, clear = self.whole_tokens(text, mark), text.replace(mark, "")
        if len(whole) == len(self._pattern.findall(clear)):
            # None is spelled out, but a normaliser or the vocabulary itself may still make one of other text.
            ids, control = self._backend.encode(clear, add_special_tokens=False).ids, set(self._ids.values())
            if collections.Counter(filter(control.__contains__, ids)) <= collections.Counter(map(self._ids.get, whole)):
                return ids
        renamed = self._pattern.sub(
            lambda found: self._stand_ins[found[0]] if _is_whole(found, mark) else found[0], text
        )
        return self._encode_renamed(renamed.replace(mark, ""))

    def _encode_renamed(self, text: str) -> list[int]:
        (backend, real_ids), ids = self._renamed_backend, []
        encoding = backend.encode(text, add_special_tokens=False)
        for index, token, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if index in real_ids:
                ids.append(real_ids[index])
            elif token in self._ids and token in text[start:end] + unicodedata.normalize("NFKC", text[start:end]):
                ids += [piece.id for character in token for piece in backend.model.tokenize(character)]
            else:
                ids.append(index)
        return ids

    @functools.cached_property
    def _renamed_backend(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The tokenizer with secret names for the control tokens, and the real id of each of its added tokens.

        So one pass encodes the whole text, and the spaces beside a token come out as they always do.
        """
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        renamed = {
            index: tokenizers.AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in self._added.items()
            if (name := self._stand_ins.get(token.content))
        }
        added = self._added | renamed
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(token.content): index for index, token in added.items()}


def _is_whole(found: re.Match[str], mark: str) -> bool:
    """A token of one character has its mark behind it."""
    return not found.string.startswith(mark, found.start() + 1)
