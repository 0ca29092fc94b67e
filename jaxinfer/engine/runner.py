"""Runs plans on a thread of its own, so that the engine's thread can prepare the next one meanwhile.

JAX's asynchronous dispatch is not enough: on most GPUs, the call of a program with a loop returns when the loop ends.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import jax

from jaxinfer.engine.adapters import RequestAdapter
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.executor import Call, Executor
from jaxinfer.engine.packer import Packer, unpack
from jaxinfer.engine.plan import Demand, Needs, StepPlan, StepResults, Work
from jaxinfer.engine.program_choice import DecodeSize, PrefillSize, Program, ProgramChoice
from jaxinfer.engine.transfer import Bundle
from jaxinfer.engine.worker import Worker


class Runner:
    def __init__(self, executor: Executor, config: EngineConfig) -> None:
        self._executor, self._config, self._device = executor, config, Worker("jaxinfer-device")
        self._packer = packer = Packer(config)
        self.compile = lambda program: executor.compile(packer.idle(program))
        self.choice = ProgramChoice(
            config,
            executor.weights.model.config.vocab_size,
            lambda: executor.compilations,
            self.compile,
        )

    def start(self, plan: StepPlan) -> Callable[[], StepResults]:
        """Returns a function that waits for the results. Plans run in the order in which they were started."""
        executor, demand = self._executor, plan.demand
        factors = self._packer.adapters.load(_adapters(demand.needs))
        automata = self._packer.constraints.load(demand.needs)
        num_edits = len(calls := list(self._packer.edits(plan)))
        calls += self._passes(plan, loaded := self._loaded(demand))
        used = [executor.compilations.get(call.program) or executor.compile(call) for call in calls]
        if plan.arrivals and plan.prefill and (work := _decoding(demand.needs, demand.rows, loaded)):
            self.choice.prepare(work, loaded, demand)  # so that it compiles beside the prefill

        sent = list(map(executor.send, calls))

        def run() -> list[Bundle]:
            if factors:
                executor.load_adapters(factors)
            if automata:
                executor.load_automata(automata)
            return [*map(executor.run, sent)][num_edits:]

        def read() -> StepResults:
            failed = True
            try:
                bundles, failed = jax.device_get(wait()), False
            finally:
                for each in used:
                    each.note_run(failed=failed)
            return unpack(plan, calls, [result for bundle in bundles for result in bundle.open()])

        wait = self._device.start(run)
        return read

    def prepare(self, demand: Demand) -> bool:
        """Whether these requests can run with no compilation. If not, what they lack is compiled in the background."""
        loaded = self._loaded(demand)
        works = _prefilling(demand.needs, 0, loaded), _decoding(demand.needs, demand.rows, loaded)
        return False not in [self.choice.prepare(work, loaded, demand) for work in works if work]

    def run_idle(self, program: Program) -> None:
        """Twice, since a first run loads the kernels, and a second one records their CUDA graph."""
        compilation = self._executor.compile(call := self._packer.idle(program))
        self._device.start(lambda: jax.block_until_ready([self._executor.run(call) for _ in range(2)]))()
        compilation.note_run(failed=False)

    def wait(self) -> None:
        """Waits until every plan has had its last use of the weights."""
        self._device.wait()

    def release(self) -> None:
        self.wait()
        self._executor.release()
        self._packer.unload()

    def _loaded(self, demand: Demand) -> Program:
        """The shapes of the adapters and the constraints on the device, once these requests' are among them."""
        adapters, constraints = self._packer.adapters, self._packer.constraints
        return Program(None, None, adapters.shapes_for(_adapters(demand.needs)), constraints.shapes_for(demand.needs))

    def _passes(self, plan: StepPlan, loaded: Program) -> list[Call]:
        config, call = self._config, self._packer.call
        choose = functools.partial(self.choice.choose, loaded=loaded, demand=plan.demand)
        tiles = sum(config.tiles_for(work.to_prefill) for work in plan.prefill)
        # Not the requests' own `needs`, which are cached: a request stops scoring once its prompt is scored.
        prompts = [Needs(each.adapter, each.num_top if each.is_scoring else None) for each, *_ in plan.prefill]
        prefilling = _prefilling(prompts, tiles * config.tile_width, loaded)
        decoding = _decoding({work.request.needs for work in plan.decode}, len(plan.decode), loaded)
        prefill, decode = prefilling and choose(prefilling, 1), decoding and choose(decoding, plan.steps)
        if prefill and decode and decoding and (mixed := self.choice.mix(prefill, decode, decoding, plan.demand)):
            assert prefill.prefill
            per_pass = prefill.prefill.chunk // config.tile_width
            early, last = self._split(plan.prefill, (tiles - 1) // per_pass * per_pass)
            return [call(program, plan, runs) for program, runs in ((prefill, early), (mixed, last)) if runs]
        return [call(program, plan, plan.prefill) for program in (prefill, decode) if program]

    def _split(self, runs: Sequence[Work], tiles: int) -> tuple[list[Work], list[Work]]:
        """The first so many tiles, and the rest."""
        early, rest = [], []
        for work in runs:
            count = min(work.to_prefill, tiles * self._config.tile_width)
            tiles -= self._config.tiles_for(count)
            early.append(work._replace(to_prefill=count))
            rest.append(work._replace(cached=work.cached + count, to_prefill=work.to_prefill - count))
        return [work for work in early if work.to_prefill], [work for work in rest if work.to_prefill]


def _adapters(needs: Collection[Needs]) -> list[RequestAdapter]:
    return [*dict.fromkeys(each.adapter for each in needs if each.adapter)]


def _prefilling(needs: Collection[Needs], tokens: int, loaded: Program) -> Program | None:
    tops = [each.scored_top for each in needs if each.scored_top is not None]
    size = PrefillSize(tokens, bool(tops), max(tops, default=0))
    return Program(size, None, loaded.adapters if _adapters(needs) else None) if needs else None


def _decoding(needs: Collection[Needs], rows: int, loaded: Program) -> Program | None:
    if not (needs := [each for each in needs if each.top is not None]):
        return None
    size = DecodeSize(rows, max(each.top or 0 for each in needs), max(each.stops for each in needs))
    is_constrained = any(each.widths is not None for each in needs)
    return Program(
        None, size, loaded.adapters if _adapters(needs) else None, loaded.constraints if is_constrained else None
    )
