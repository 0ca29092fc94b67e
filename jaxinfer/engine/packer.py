"""Packs a plan into the inputs of the engine's programs, and reads their results."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.core.status import Status
from jaxinfer.engine.adapters import AdapterSlots
from jaxinfer.engine.block_pool import BlockPool
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.constraints import ConstraintSlots
from jaxinfer.engine.executor import Call
from jaxinfer.engine.plan import Prefilled, Produced, StepPlan, StepResults, Work
from jaxinfer.engine.program_choice import Program
from jaxinfer.engine.programs import Edits, Notes, Outcome, Prompts, Steps
from jaxinfer.engine.request import GenerateRequest
from jaxinfer.engine.results import FinishReason
from jaxinfer.engine.transfer import Bundle
from jaxinfer.sampling.packing import pack_rows, split_seed
from jaxinfer.sampling.params import SamplingParams

EDIT_TOKENS, EDIT_COPIES = 8192, 128  # in one call of `edit`
_IDLE = SamplingParams()


class Packer:
    def __init__(self, config: EngineConfig) -> None:
        self._layout, self._num_rows = config.layout, config.layout.num_seqs
        self.unload()

    def unload(self) -> None:
        """Forgets the adapters and the grammars that were on the device."""
        self.adapters, self.constraints = AdapterSlots(), ConstraintSlots()

    def idle(self, program: Program) -> Call:
        """A call that has the program's shapes, and does nothing."""
        plan = StepPlan({name: BlockPool(spec, self._layout).blocks for spec, name in self._layout.group_names.items()})
        return self.call(program, plan, ()) if program.prefill or program.decode else next(self.edits(plan, least=1))

    def edits(self, plan: StepPlan, least: int = 0) -> Iterator[Call]:
        """They make the plan's copies and start its arrivals."""
        writes = np.concatenate(
            [np.zeros((3, 0), np.int32), *map(_token_writes, plan.arrivals)], axis=1, dtype=np.int32
        )
        most_copies = max(map(len, plan.copies.values()), default=0)
        count = max(least, -(-writes.shape[1] // EDIT_TOKENS), -(-most_copies // EDIT_COPIES))
        for index in range(count):
            tokens = np.full((3, EDIT_TOKENS), self._num_rows, np.int32)
            tokens[:, : writes.shape[1]], writes = writes[:, :EDIT_TOKENS], writes[:, EDIT_TOKENS:]
            copies = {name: np.full((EDIT_COPIES + 1, 2), -1, np.int32) for name in plan.tables}
            for name, pairs in plan.copies.items():
                now = pairs[index * EDIT_COPIES :][:EDIT_COPIES]
                copies[name][: len(now)] = np.reshape(now, (-1, 2))
            fields: Any = (copies, tokens, *self._arrivals(plan.arrivals if index == count - 1 else ()))
            yield Call(Program(), Bundle.of([Edits(*fields)]))

    def call(self, program: Program, plan: StepPlan, runs: Sequence[Work]) -> Call:
        """As far as the program does either, it prefills those runs and takes the plan's steps."""
        inputs: list[Any] = []
        adapters = []  # of the rows that decode, and then of all rows
        if program.decode:
            inputs.append(self._steps(program, plan))
            adapters += [work.request.adapter for work in plan.decode] + [None] * (
                program.decode.rows - len(plan.decode)
            )
        if program.prefill:
            inputs.insert(0, self._prompts(plan, runs, program.prefill.scoring))
            adapters += map({work.row: work.request.adapter for work in runs}.get, range(self._num_rows))
        return Call(program, Bundle.of(inputs), None if program.adapters is None else self.adapters.slots(adapters))

    def _arrivals(self, arrivals: Sequence[Work]) -> tuple[np.ndarray, ...]:
        lengths, prompt_lengths, sample_indices = np.zeros((3, self._num_rows), np.int32)
        seeds = np.zeros((self._num_rows, 2), np.uint32)
        for request, row, *_ in arrivals:
            if isinstance(request, GenerateRequest):  # the others never decode
                lengths[row], prompt_lengths[row] = len(request.tokens), request.prompt_length
                seeds[row], sample_indices[row] = split_seed(request.params.seed or 0), request.sample_index
        return lengths, prompt_lengths, seeds, sample_indices

    def _prompts(self, plan: StepPlan, runs: Sequence[Work], scoring: bool) -> Prompts:
        cached, counts, num_scored = cast(Any, np.zeros((3, self._num_rows), np.int32))
        for request, row, first, count in runs:
            cached[row], counts[row] = first, count
            num_scored[row] = min(count, max(0, first + count - request.reusable))
        return Prompts(_tables(plan, np.arange(self._num_rows)), cached, counts, num_scored if scoring else None)

    def _steps(self, program: Program, plan: StepPlan) -> Steps:
        assert program.decode
        size, requests = program.decode, [work.request for work in plan.decode]
        padding = size.rows - len(requests)
        chosen: Any = np.array([work.row for work in plan.decode] + [self._num_rows] * padding, np.int32)
        sampling = pack_rows([each.params for each in requests] + [_IDLE] * padding, size.stops)
        sampling = dataclasses.replace(sampling, n=1, logprobs=size.top)
        if program.constraints:
            given = [each.constraint() for each in requests] + [None] * padding
            sampling = dataclasses.replace(
                sampling, _constraints=self.constraints.pack(given, program.constraints.widths)
            )
        count: Any = np.int32(plan.steps)
        return Steps(_tables(plan, chosen), chosen, sampling, count)


def unpack(plan: StepPlan, calls: Sequence[Call], results: Sequence[Notes | Outcome]) -> StepResults:
    """Reads the plan's results. Those of all earlier plans must have reached the requests first."""
    for code in {code for each in results for code in each.status.tolist()}:
        if code not in (Status.OK, Status.NON_FINITE_LOGITS, Status.NO_TOKEN_LEFT):
            raise RuntimeError(f"The scheduler let a row reach {Status(code).name}. Please report this.")
    produced = [_produced(results[-1], index, work.request) for index, work in enumerate(plan.decode)]
    if not (notes := [each for each in results if isinstance(each, Notes)]):
        return StepResults([], produced)
    num_scored = next(call for call in calls if call.program.prefill).inputs.open()[0].num_scored  # if so, it is alone
    non_finite = sum(each.non_finite for each in notes)
    return StepResults([_prefilled(work, notes[0].scores, num_scored, non_finite) for work in plan.prefill], produced)


def _tables(plan: StepPlan, rows: np.ndarray) -> dict[str, BlockTable]:
    return {
        name: BlockTable(each.table[rows], each.num_held[rows], each.num_free) for name, each in plan.tables.items()
    }


def _token_writes(work: Work) -> np.ndarray:
    tokens = work.request.tokens
    return np.stack([np.full(len(tokens), work.row), np.arange(len(tokens)), tokens])


def _prefilled(work: Work, scores: Any, num_scored: Any, non_finite: Any) -> Prefilled:
    if scores is None:
        return Prefilled([], True, bool(non_finite[work.row]))
    own = slice(start := num_scored[: work.row].sum(), start + num_scored[work.row])
    likeliest = _as_dicts(*(array[own, : work.request.num_top] for array in scores.top)) if scores.top else []
    is_greedy = bool(scores.is_greedy[own].all())
    return Prefilled(scores.logprobs[own].tolist(), is_greedy, bool(non_finite[work.row]), likeliest)


def _produced(outcome: Any, row: int, sample: GenerateRequest) -> Produced:
    emitted, new = outcome.emitted, (row, slice(outcome.lengths[row] - len(sample.tokens)))
    top = []
    if sample.params.logprobs is not None:
        wanted = (*new, slice(sample.params.logprobs))
        top = _as_dicts(emitted.top_logprobs[wanted], emitted.top_tokens[wanted])
    ended: FinishReason | None = None
    if not outcome.running[row]:
        ended = "error" if outcome.status[row] != Status.OK else "stop" if outcome.stopped[row] else "length"
    trials = [] if emitted.trials is None else emitted.trials[new].tolist()
    return Produced(
        emitted.tokens[new].tolist(), emitted.logprobs[new].tolist(), top, ended, trials, Status(outcome.status[row])
    )


def _as_dicts(logprobs: np.ndarray, tokens: np.ndarray) -> list[dict[int, float]]:
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens.tolist(), logprobs.tolist(), strict=True)]
