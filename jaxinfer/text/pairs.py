"""Splits a context and its continuation into the tokens that are given and the tokens that are scored."""

import bisect
from collections.abc import Sequence

from jaxinfer.text.tokenizer import Tokenizer

_ANCHORS = ("\n", "0", ".", "a")  # one of them will not merge with the start of a text


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def encode_texts(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The tokens are those of the joined text, and the scored ones start where they leave those of the context.

    So a token that spans the two is scored. So is the white space that ends the context, as in lm-evaluation-harness:
    most tokens start with their space, and a model has hardly ever seen one without it.
    """
    if not continuation:
        return tokenizer.encode(context), []
    joined = _without_closing(tokenizer, context + continuation)
    for given in (context.rstrip(), context):
        if 0 < (split := common_length(_without_closing(tokenizer, given), joined)) < len(joined):
            return joined[:split], joined[split:]
    before = _without_closing(tokenizer, context)  # the first token spans them, and has nothing to be predicted from
    return before, encode_following(tokenizer, before, continuation)


def encode_following(tokenizer: Tokenizer, before: list[int], text: str) -> list[int]:
    """For a text that goes on from those tokens. Some tokenizers put a space before a text that is encoded alone."""
    alone = tokenizer.encode(text, add_special_tokens=False)
    if not any(map(tokenizer._has_text, before)) or b"".join(map(tokenizer.token_bytes, alone)) == text.encode():
        return alone
    for anchor in _ANCHORS:
        start, joined = (tokenizer.encode(each, add_special_tokens=False) for each in (anchor, anchor + text))
        if start and joined[: len(start)] == start:
            return joined[len(start) :]
    return alone


def _without_closing(tokenizer: Tokenizer, text: str) -> list[int]:
    """A few tokenizers end each text with an EOS token."""
    ids = tokenizer.encode(text)
    closes = tokenizer._backend.encode("a0").special_tokens_mask[-2:] == [0, 1]
    return ids[:-1] if closes else ids
