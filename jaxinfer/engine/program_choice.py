"""Chooses the static sizes of a program. One that is compiled serves until its waste would have paid for a better one.

Costs are rough, in units of one token's arithmetic.
"""

import collections
import logging
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.engine.config import EngineConfig
from jaxinfer.sampling.packing import stop_columns
from jaxinfer.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

CHUNK_GROWTH = 4
MIN_TOP = 8


class DecodeSize(NamedTuple):
    rows: int
    top: int  # log-probabilities
    stops: int  # columns of stop tokens


class PrefillSize(NamedTuple):
    chunk: int
    scoring: bool
    top: int = 0


Size = TypeVar("Size", DecodeSize, PrefillSize)


class CompiledSizes:
    def __init__(self, config: EngineConfig, vocab_size: int) -> None:
        self.used: set[DecodeSize | PrefillSize] = set()
        self.row_counts = _ladder(1, 2, config.layout.num_seqs)
        self.chunks = _ladder(TILE_WIDTH, CHUNK_GROWTH, config.budget - config.budget % config.tile_width)
        self._top_counts = [0, *_ladder(MIN_TOP, CHUNK_GROWTH, vocab_size)]
        self._pass_cost, self._compile_cost = (16, 2**12) if config.on_cpu else (128, 2**17)
        self._waste: collections.Counter[DecodeSize | PrefillSize] = collections.Counter()

    def use(self, size: DecodeSize | PrefillSize) -> None:
        if size not in self.used:
            logger.info("The engine has run a new program: %s.", size)
            self.used.add(size)

    def rows_for(self, count: int) -> int:
        return next((rows for rows in self.row_counts if rows >= count), self.row_counts[-1])

    def for_warm_up(self, row_counts: Iterable[int] | None) -> list[PrefillSize | DecodeSize]:
        counts = self.row_counts if row_counts is None else dict.fromkeys(map(self.rows_for, row_counts))
        stops = stop_columns([SamplingParams()])
        return [*(PrefillSize(chunk, False) for chunk in self.chunks), *(DecodeSize(rows, 0, stops) for rows in counts)]

    def for_decode(self, needed: DecodeSize, steps: int, expected_rows: int) -> DecodeSize:
        def cost(size: DecodeSize) -> float:
            suffices = all(has >= needs for has, needs in zip(size, needed, strict=True))
            return steps * (self._pass_cost + size.rows) * (1.25 if size.top else 1) if suffices else math.inf

        best = DecodeSize(self.rows_for(needed.rows), min(n for n in self._top_counts if n >= needed.top), needed.stops)
        return self._choose(cost, best, best._replace(rows=self.rows_for(expected_rows)))

    def for_prefill(self, num_tokens: int, scoring: bool, expected_tokens: int, top: int = 0) -> PrefillSize:
        def cost(size: PrefillSize, tokens: int = num_tokens) -> float:
            suffices = size.scoring >= scoring and size.top >= top
            return -(-tokens // size.chunk) * (self._pass_cost + size.chunk) if suffices else math.inf

        sizes = [PrefillSize(chunk, scoring, min(n for n in self._top_counts if n >= top)) for chunk in self.chunks]
        return self._choose(cost, min(sizes, key=cost), min(sizes, key=lambda size: cost(size, expected_tokens)))

    def _choose(self, cost: Callable[[Size], float], best: Size, first: Size) -> Size:
        """`first` is compiled if nothing will do: the best for the work that is on its way."""
        ready = sorted(size for size in self.used if isinstance(size, type(best)) and cost(size) < math.inf)
        if not ready:
            return first
        cheapest = min(ready, key=cost)
        self._waste[best] += int(cost(cheapest) - cost(best))
        return best if self._waste[best] > self._compile_cost else cheapest


def _ladder(size: int, factor: int, largest: int) -> list[int]:
    return [largest] if size >= largest else [size, *_ladder(size * factor, factor, largest)]
