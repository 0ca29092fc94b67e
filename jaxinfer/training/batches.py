"""Cuts the training sequences into batches of a few shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WIDTH_STEP = 64  # each width compiles once


class Example(NamedTuple):
    tokens: list[int]
    first_scored: int  # the tokens before it are a prompt, which is never drafted


class Batch(NamedTuple):
    tokens: np.ndarray  # [rows, width]
    scored: np.ndarray  # [rows, width]: whether the hidden state at this position is a target


def make_batches(
    examples: Sequence[Example], max_length: int, batch_tokens: int, rng: np.random.Generator
) -> list[Batch]:
    """A sequence longer than `max_length` becomes several, so every token is used."""
    by_width: dict[int, list[Example]] = {}
    for index in rng.permutation(len(examples)):
        tokens, first_scored = examples[index]
        for start in range(0, len(tokens), max_length):
            piece = Example(tokens[start : start + max_length], max(1, first_scored - start))
            if len(piece.tokens) > piece.first_scored:
                width = min(-(-len(piece.tokens) // WIDTH_STEP) * WIDTH_STEP, max_length)
                by_width.setdefault(width, []).append(piece)

    batches = []
    for width, pieces in by_width.items():
        rows = max(1, min(batch_tokens // width, len(pieces)))
        for start in range(0, len(pieces), rows):
            batch = Batch(np.zeros((rows, width), np.int32), np.zeros((rows, width), bool))
            for row, piece in enumerate(pieces[start : start + rows]):
                batch.tokens[row, : len(piece.tokens)] = piece.tokens
                batch.scored[row, piece.first_scored : len(piece.tokens)] = True
            batches.append(batch)
    return batches
