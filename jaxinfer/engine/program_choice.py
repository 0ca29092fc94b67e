"""Chooses the programs that run a plan. One that is compiled serves until its waste would have paid for a better one.

Costs are rough, in units of one token's arithmetic.
"""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.engine.adapters import AdapterShapes
from jaxinfer.engine.compilation import Compilation
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.constraints import ConstraintShapes
from jaxinfer.engine.plan import Demand
from jaxinfer.sampling.packing import stop_columns
from jaxinfer.sampling.params import SamplingParams

CHUNK_GROWTH = 4
MIN_TOP = 8
MAX_COMPILING = 3  # at once, beside running requests: as many as a first request needs


class PrefillSize(NamedTuple):
    chunk: int
    scoring: bool = False
    top: int = 0


class DecodeSize(NamedTuple):
    rows: int
    top: int  # log-probabilities
    stops: int  # columns of stop tokens


class Program(NamedTuple):
    """All that decides a program's shapes. One that prefills and decodes is mixed, and one that does neither edits.

    It also describes a piece of work, whose `chunk` and `rows` are then its real tokens and rows.
    """

    prefill: PrefillSize | None = None
    decode: DecodeSize | None = None
    adapters: AdapterShapes | None = None
    constraints: ConstraintShapes | None = None

    @property
    def kind(self) -> str:
        return ("edit", "prefill", "decode", "mixed")[bool(self.prefill) + 2 * bool(self.decode)]

    def covers(self, work: "Program", loaded: "Program | None" = None) -> bool:
        """Prefill takes any number of tokens. It may also take what is `loaded`, which the work may not use."""
        has, needs = ([*(each.prefill or ())[1:], *(each.decode or ())] for each in (self, work))
        is_large_enough, loaded = self.kind == work.kind and all(map(operator.ge, has, needs)), loaded or work
        takes_adapters = self.adapters in (work.adapters, loaded.adapters)
        return is_large_enough and takes_adapters and self.constraints in (work.constraints, loaded.constraints)


class ProgramChoice:
    def __init__(
        self,
        config: EngineConfig,
        vocab_size: int,
        compilations: Callable[[], Mapping[Program, Compilation]],
        start: Callable[[Program], object],
    ) -> None:
        """`start` compiles a program in the background. `compilations` gives all that have been started."""
        self._config, self._compilations, self._start = config, compilations, start
        self._row_counts = _ladder(1, 2, config.layout.num_seqs)
        self._chunks = _ladder(TILE_WIDTH, CHUNK_GROWTH, config.budget - config.budget % config.tile_width)
        self._top_counts = [0, *_ladder(MIN_TOP, CHUNK_GROWTH, vocab_size)]
        self._pass_cost, self._compile_cost = (16, 2**12) if config.on_cpu else (192, 2**17)
        self._waste: collections.Counter[Program] = collections.Counter()
        # Each mixed size compiles, so there are few: a tile of rows beside any chunk, and all rows beside the largest.
        few = self._rows_for(TILE_WIDTH // (config.num_drafts + 1))
        pairs = [*((chunk, few) for chunk in self._chunks), (self._chunks[-1], self._row_counts[-1])]
        self._mixed_sizes = [pair for pair in dict.fromkeys(pairs) if config.mixes and self._can_mix(*pair)]

    def for_warm_up(self, row_counts: Iterable[int] | None) -> list[Program]:
        counts = self._row_counts if row_counts is None else [*dict.fromkeys(map(self._rows_for, row_counts))]
        stops = stop_columns([SamplingParams()])
        mixed = [(chunk, rows) for chunk, rows in self._mixed_sizes if self._may_need(rows, max(counts, default=0))]
        return [
            Program(),
            *(Program(PrefillSize(chunk), DecodeSize(rows, 0, stops)) for chunk, rows in mixed),
            *(Program(PrefillSize(chunk)) for chunk in self._chunks),
            *(Program(None, DecodeSize(rows, 0, stops)) for rows in counts),
        ]

    def prepare(self, work: Program, loaded: Program, demand: Demand) -> bool:
        """Whether a program is compiled that `choose` could take. If none is on its way, it starts one."""
        states = [is_done for each, is_done in self._started().items() if each.covers(work, loaded)]
        if states:
            return any(states)
        self._start_if_free(first := self._first(work, demand), demand)
        return self._has_failed(first)  # then the request meets that error, and does not wait for ever

    def choose(self, work: Program, steps: int, loaded: Program, demand: Demand) -> Program:
        """For prefill, or for `steps` of decoding.

        While the right one compiles, one that takes the adapters or the constraints that are `loaded` may stand in.
        """
        started = self._started()
        exact = [each for each in started if each.covers(work)]
        ready = [each for each in exact if started[each] or demand.may_wait]
        if not ready and not demand.may_wait:
            ready = [each for each, is_done in started.items() if is_done and each.covers(work, loaded)]
            if ready and not exact:
                self._start_if_free(self._first(work, demand), demand)
        if not (ready or exact):
            return self._first(work, demand)
        best, cheapest = self._best(work), min(ready or exact, key=lambda each: (self._cost(each, work), each[:2]))
        saving = steps * (self._cost(cheapest, work) - self._cost(best, work))
        return best if saving > 0 and self._is_due(best, saving, demand) else cheapest

    def mix(self, prefill: Program, decode: Program, work: Program, demand: Demand) -> Program | None:
        """One that takes the place of a step of `decode`, for that `work`, and of the last pass of `prefill`."""
        assert prefill.prefill and decode.decode and work.decode
        sizes = [
            rows for chunk, rows in self._mixed_sizes if chunk == prefill.prefill.chunk and rows >= work.decode.rows
        ]
        if not sizes or prefill.prefill.scoring:
            return None
        size = decode.decode._replace(rows=min(sizes), top=self._top_for(work.decode.top), stops=work.decode.stops)
        mixed = decode._replace(prefill=prefill.prefill, decode=size, adapters=prefill.adapters or decode.adapters)
        saving = self._pass_cost + (self._config.num_drafts + 1) * decode.decode.rows - self._step_tokens(size.rows)
        return mixed if saving > 0 and self._is_due(mixed, saving, demand) else None

    def _is_due(self, better: Program, saving: float, demand: Demand) -> bool:
        """Whether to run it now. If not, the saving is counted as waste."""
        if self._has_failed(better):
            return False
        if (is_done := self._started().get(better)) is not None:
            return is_done or demand.may_wait
        self._waste[better] += int(saving)
        if self._waste[better] <= self._compile_cost:
            return False
        self._start_if_free(better, demand)
        return demand.may_wait

    def _started(self) -> dict[Program, bool]:
        """Whether each is done. One that has failed is tried again only by work that has no other."""
        return {program: each.is_done for program, each in self._compilations().items() if not each.has_failed}

    def _has_failed(self, program: Program) -> bool:
        return program in self._compilations() and self._compilations()[program].has_failed

    def _start_if_free(self, program: Program, demand: Demand) -> None:
        if demand.may_wait or sum(not is_done for is_done in self._started().values()) < MAX_COMPILING:
            self._start(program)

    def _first(self, work: Program, demand: Demand) -> Program:
        """What is compiled if nothing will do: the best for the work that is on its way."""
        if work.prefill:
            tokens = min(self._config.budget, demand.expected_tokens)
            return self._best(work._replace(prefill=work.prefill._replace(chunk=tokens)))
        assert work.decode
        return self._best(work._replace(decode=work.decode._replace(rows=max(work.decode.rows, demand.expected_rows))))

    def _best(self, work: Program) -> Program:
        if size := work.prefill:
            sizes = [PrefillSize(chunk, size.scoring, self._top_for(size.top)) for chunk in self._chunks]
            return min((work._replace(prefill=each) for each in sizes), key=lambda each: self._cost(each, work))
        assert work.decode
        rows, top, stops = work.decode
        return work._replace(decode=DecodeSize(self._rows_for(rows), self._top_for(top), stops))

    def _cost(self, program: Program, work: Program) -> float:
        """What the program spends on all of the work's prefill, or on one of its steps."""
        if program.prefill and work.prefill:
            return math.ceil(work.prefill.chunk / program.prefill.chunk) * (self._pass_cost + program.prefill.chunk)
        assert program.decode
        return (self._pass_cost + program.decode.rows) * (1.25 if program.decode.top else 1)

    def _can_mix(self, chunk: int, rows: int) -> bool:
        return chunk + self._step_tokens(rows) <= (self._config.max_pass or math.inf)

    def _may_need(self, mixed_rows: int, most_rows: int) -> bool:
        fewer = [rows for _, rows in self._mixed_sizes if rows < mixed_rows]
        return most_rows > max(fewer, default=1)

    def _step_tokens(self, rows: int) -> int:
        """The tokens, with padding, that so many decoding rows add to a mixed pass."""
        return self._config.tile_width * self._config.tiles_for(rows * (self._config.num_drafts + 1))

    def _rows_for(self, count: int) -> int:
        return next((rows for rows in self._row_counts if rows >= count), self._row_counts[-1])

    def _top_for(self, count: int) -> int:
        return min(top for top in self._top_counts if top >= count)


def _ladder(size: int, factor: int, largest: int) -> list[int]:
    return [largest] if size >= largest else [size, *_ladder(size * factor, factor, largest)]
