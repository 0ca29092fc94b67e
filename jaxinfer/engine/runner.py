"""Packs a plan for the executor's programs, and reads their results."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.core.status import Status
from jaxinfer.engine import programs
from jaxinfer.engine.adapters import AdapterSlots
from jaxinfer.engine.compiled_sizes import CompiledSizes, DecodeSize, PrefillSize
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.constraints import ConstraintSlots
from jaxinfer.engine.executor import Batch, Executor
from jaxinfer.engine.plan import Prefilled, Produced, StepPlan, Work
from jaxinfer.engine.request import GenerateRequest
from jaxinfer.engine.results import FinishReason
from jaxinfer.sampling.packing import pack_rows, split_seed, stop_columns
from jaxinfer.sampling.params import SamplingParams

EDIT_TOKENS, EDIT_COPIES = 8192, 128  # in one call of `edit`
_IDLE = SamplingParams()


class Runner:
    def __init__(self, executor: Executor, config: EngineConfig) -> None:
        self._executor, self._config, self._num_rows = executor, config, config.layout.num_seqs
        self.sizes = CompiledSizes(config, executor.weights.model.config.vocab_size)
        self.programs_run: set[Any] = set()  # each size, with each shape of what plugs into it
        self.forget()

    def forget(self) -> None:
        """What it has loaded into an executor that has since released it."""
        self._adapters = AdapterSlots(self._executor.load_adapters)
        self._constraints = ConstraintSlots(self._executor.load_automata)

    def run(self, plan: StepPlan) -> list[Prefilled] | list[Produced]:
        """A result for each row that prefills or decodes."""
        self._edit(plan)
        self._adapters.load(plan.adapters)
        if plan.prefill:
            tokens = self._config.tile_width * sum(self._config.tiles_for(work.to_prefill) for work in plan.prefill)
            tops = [work.request.num_top for work in plan.prefill if work.request.is_scoring]
            expected = min(self._config.budget, plan.expected_tokens)
            size = self.sizes.for_prefill(tokens, bool(tops), expected, max(tops, default=0))
            # After the edit: a program respells the cache's shardings, and decode would compile for both spellings.
            with self._first_decode_compiling(plan):
                return self._prefill(plan, size)
        if plan.decode:
            return self._decode(plan, self.sizes.for_decode(_size_for(plan.decode), plan.steps, plan.expected_rows))
        return []

    def warm_up(self, tables: dict[str, BlockTable], size: PrefillSize | DecodeSize) -> None:
        self._edit(idle := StepPlan(tables), even_if_idle=True)
        if isinstance(size, PrefillSize):
            self._prefill(idle, size)
        else:
            self._decode(idle, size)

    def _edit(self, plan: StepPlan, even_if_idle: bool = False) -> None:
        """Makes the plan's copies and starts its arrivals, in as many calls as that takes."""
        writes = np.concatenate(
            [np.zeros((3, 0), np.int32), *map(_token_writes, plan.arrivals)], axis=1, dtype=np.int32
        )
        most_copies = max(map(len, plan.copies.values()), default=0)
        calls = max(even_if_idle, -(-writes.shape[1] // EDIT_TOKENS), -(-most_copies // EDIT_COPIES))
        for call in range(calls):
            tokens = np.full((3, EDIT_TOKENS), self._num_rows, np.int32)
            tokens[:, : writes.shape[1]], writes = writes[:, :EDIT_TOKENS], writes[:, EDIT_TOKENS:]
            copies = {name: np.full((EDIT_COPIES + 1, 2), -1, np.int32) for name in plan.tables}
            for name, pairs in plan.copies.items():
                now = pairs[call * EDIT_COPIES :][:EDIT_COPIES]
                copies[name][: len(now)] = np.reshape(now, (-1, 2))
            edits: Any = (copies, tokens, *self._arrivals(plan.arrivals if call == calls - 1 else ()))
            self._executor.edit(_batch(plan, *np.zeros((2, 1), np.int32)), programs.Edits(*edits))

    def _arrivals(self, arrivals: Sequence[Work]) -> tuple[np.ndarray, ...]:
        lengths, prompt_lengths, sample_indices = np.zeros((3, self._num_rows), np.int32)
        seeds = np.zeros((self._num_rows, 2), np.uint32)
        for request, row, *_ in arrivals:
            if isinstance(request, GenerateRequest):  # the others never decode
                lengths[row], prompt_lengths[row] = len(request.tokens), request.prompt_length
                seeds[row], sample_indices[row] = split_seed(request.params.seed or 0), request.sample_index
        return lengths, prompt_lengths, seeds, sample_indices

    def _prefill(self, plan: StepPlan, size: PrefillSize) -> list[Prefilled]:
        cached, counts, num_scored = np.zeros((3, self._num_rows), np.int32)
        adapters = [None] * self._num_rows
        for work in plan.prefill:
            cached[work.row], counts[work.row], adapters[work.row] = work.cached, work.to_prefill, work.request.adapter
            num_scored[work.row] = max(0, work.cached + work.to_prefill - work.request.reusable)
        batch = _batch(plan, np.arange(self._num_rows), cached, self._adapters.slots(adapters))
        (scores, non_finite), status = self._executor.prefill(batch, counts, num_scored if size.scoring else None, size)
        _check_planned(status)
        self._note(size, plan.prefill)
        logprobs, is_greedy, top = scores or (*np.zeros((2, 0)), None)
        ends, prefilled = np.cumsum(num_scored), []
        for request, row, *_ in plan.prefill:
            own = slice(ends[row] - num_scored[row], ends[row])
            likeliest = _as_dicts(*(array[own, : request.num_top] for array in top)) if top else []
            prefilled.append(
                Prefilled(logprobs[own].tolist(), bool(is_greedy[own].all()), bool(non_finite[row]), likeliest)
            )
        return prefilled

    def _decode(self, plan: StepPlan, size: DecodeSize) -> list[Produced]:
        batch, sampling, rows = self._decode_arguments(plan, size)
        outcome = self._executor.decode(batch, sampling, rows, plan.steps)
        _check_planned(outcome.status)
        self._note(size, plan.decode, sampling._constraints and (self._constraints.shapes, sampling._constraints))
        return [_produced(outcome, index, work.request) for index, work in enumerate(plan.decode)]

    def _decode_arguments(self, plan: StepPlan, size: DecodeSize) -> tuple[Any, ...]:
        padding = size.rows - len(plan.decode)
        rows = np.array([work.row for work in plan.decode] + [self._num_rows] * padding, np.int32)
        cached = np.array([work.cached for work in plan.decode] + [0] * padding, np.int32)
        sampling = pack_rows([work.request.params for work in plan.decode] + [_IDLE] * padding, size.stops)
        each = [work.request.constraint() for work in plan.decode] + [None] * padding
        sampling = dataclasses.replace(sampling, logprobs=size.top, _constraints=self._constraints.pack(each))
        slots = self._adapters.slots([work.request.adapter for work in plan.decode] + [None] * padding)
        return _batch(plan, rows, cached, slots), sampling, rows

    @contextlib.contextmanager
    def _first_decode_compiling(self, plan: StepPlan) -> Iterator[None]:
        """Beside the first prefill, since XLA compiles mostly on one core. Not on a GPU, where it times kernels."""
        samples = [work for work in plan.arrivals if isinstance(work.request, GenerateRequest)]
        is_plain = not plan.adapters and not any(work.request.cursor for work in samples)
        if self.sizes.used or not samples or not is_plain or not self._config.on_cpu:
            yield
            return
        size = self.sizes.for_decode(_size_for(samples), 1, plan.expected_rows)
        lowered = self._executor.lower_decode(*self._decode_arguments(plan, size), plan.steps)

        def compile_quietly() -> None:  # JAX keeps the result, and `decode` finds it there
            with contextlib.suppress(Exception):  # or meets the error again
                lowered.compile()

        (compiling := threading.Thread(target=compile_quietly)).start()
        try:
            yield
        finally:
            compiling.join()
        self._note(size, ())

    def _note(self, size: PrefillSize | DecodeSize, works: Sequence[Work], constraints: Any = ()) -> None:
        self.sizes.use(size)
        shapes = self._adapters.shapes if any(work.request.adapter for work in works) else None
        structure = jax.tree.structure((self._executor.plugins.hooks, self._executor.weights.placed._adapter))
        self.programs_run.add((size, shapes, structure, tuple(leaf.shape for leaf in jax.tree.leaves(constraints))))


def _batch(plan: StepPlan, rows: np.ndarray, lengths: np.ndarray, adapter_slots: np.ndarray | None = None) -> Batch:
    tables = {
        name: BlockTable(each.table[rows], each.num_held[rows], each.num_free) for name, each in plan.tables.items()
    }
    return Batch(tables, lengths, adapter_slots)


def _size_for(rows: Sequence[Work]) -> DecodeSize:
    params = [work.request.params for work in rows]
    return DecodeSize(len(params), max(each.logprobs or 0 for each in params), stop_columns(params))


def _token_writes(work: Work) -> np.ndarray:
    tokens = work.request.tokens
    return np.stack([np.full(len(tokens), work.row), np.arange(len(tokens)), tokens])


def _check_planned(status: Any) -> None:
    for code in set(status.tolist()) - {Status.OK, Status.NON_FINITE_LOGITS, Status.NO_TOKEN_LEFT}:
        raise RuntimeError(f"The scheduler let a row reach {Status(code).name}. Please report this.")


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
