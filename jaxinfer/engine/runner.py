"""The engine's side of the device. It packs a plan for the programs, runs them, and reads their results."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.cache.groups import Cache, Group, cache_partition
from jaxinfer.core.status import Status
from jaxinfer.decoding import loop
from jaxinfer.decoding.cache_setup import allocate_cache
from jaxinfer.engine import programs
from jaxinfer.engine.adapters import AdapterSlots
from jaxinfer.engine.compiled_sizes import CompiledSizes, DecodeSize, PrefillSize
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.constraints import ConstraintSlots
from jaxinfer.engine.plan import MAX_STEPS, Prefilled, Produced, StepPlan, Work
from jaxinfer.engine.request import GenerateRequest
from jaxinfer.engine.results import FinishReason
from jaxinfer.engine.weights import Weights
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.spmd import model_sharding
from jaxinfer.sampling.packing import pack_rows, split_seed, stop_columns
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.sampler import History

EDIT_TOKENS, EDIT_COPIES = 8192, 128  # in one call of `edit`
_IDLE = SamplingParams()


class Runner:
    def __init__(self, weights: Weights, config: EngineConfig) -> None:
        self.weights, self._config, self._num_rows = weights, config, config.layout.num_seqs
        self.sizes = CompiledSizes(config, weights.model.config.vocab_size)
        self.cache: Any = None  # allocated at first use, as the rows are
        self._rows: Any = None
        self._plugins = jax.device_put(config.plugins, model_sharding(weights.placed))
        self._adapters, self._constraints = AdapterSlots(), ConstraintSlots()
        self.programs_run: set[Any] = set()  # each size, with each shape of what plugs into it
        self._decode_options: Any = {"max_steps": MAX_STEPS, "kernels": config.kernels}

    def run(self, plan: StepPlan) -> list[Prefilled] | list[Produced]:
        """A result for each row that prefills or decodes."""
        self._edit(plan)
        self._adapters.load(plan.adapters, self.weights.placed)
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

    def use_hooks(self, hooks: Hooks | None) -> None:
        self._plugins = self._plugins._replace(hooks=jax.device_put(hooks, model_sharding(self.weights.placed)))

    def release(self) -> None:
        """Frees the memory now, though a traceback may keep the arrays alive."""
        for array in jax.tree.leaves((self.cache, self._rows)):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()
        self.cache = self._rows = None
        self._adapters, self._constraints = AdapterSlots(), ConstraintSlots()

    def _allocate(self) -> None:
        model, config = self.weights.placed, self._config
        cache = allocate_cache(model, config.layout)
        self.cache = jax.device_put(
            cache, jax.tree.map(functools.partial(model_sharding, model), cache_partition(cache))
        )
        tokens: Any = np.zeros((self._num_rows, config.layout.max_model_len), np.int32)
        history, keys = History(tokens, tokens[:, 0], tokens[:, 0]), np.zeros((self._num_rows, 2), np.uint32)
        start = functools.partial(loop.start_rows, num_drafts=config.num_drafts)
        shapes = jax.eval_shape(start, history, None, keys, self._plugins)
        self._rows = jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), model_sharding(model))

    def _edit(self, plan: StepPlan, even_if_idle: bool = False) -> None:
        """Makes the plan's copies and starts its arrivals, in as many calls as that takes."""
        writes = np.concatenate(
            [np.zeros((3, 0), np.int32), *map(_token_writes, plan.arrivals)], axis=1, dtype=np.int32
        )
        most_copies = max(map(len, plan.copies.values()), default=0)
        calls = max(even_if_idle, -(-writes.shape[1] // EDIT_TOKENS), -(-most_copies // EDIT_COPIES))
        if calls and self.cache is None:
            self._allocate()
        for call in range(calls):
            tokens = np.full((3, EDIT_TOKENS), self._num_rows, np.int32)
            tokens[:, : writes.shape[1]], writes = writes[:, :EDIT_TOKENS], writes[:, EDIT_TOKENS:]
            copies = {name: np.full((EDIT_COPIES + 1, 2), -1, np.int32) for name in plan.tables}
            for name, pairs in plan.copies.items():
                now = pairs[call * EDIT_COPIES :][:EDIT_COPIES]
                copies[name][: len(now)] = np.reshape(now, (-1, 2))
            edits: Any = (copies, tokens, *self._arrivals(plan.arrivals if call == calls - 1 else ()))
            cache = self._cache_for(plan, np.zeros(1, np.int32), np.zeros(1, np.int32))
            self.cache, self._rows = programs.edit(
                self.weights.placed, cache, self._rows, self._plugins, programs.Edits(*edits)
            )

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
        self.cache, *results = programs.prefill(
            self._adapters.on(self.weights.placed, adapters),
            self._cache_for(plan, np.arange(self._num_rows), cached),
            self._rows.history.tokens,
            self._plugins,
            counts,
            num_scored if size.scoring else None,
            chunk=size.chunk,
            tile_width=self._config.tile_width,
            top=size.top,
            budget=self._config.max_prefill,
            kernels=self._config.kernels,
        )
        (scores, non_finite), status = jax.device_get(results)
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
        arguments = self._decode_arguments(plan, size)
        self.cache, self._rows, outcome = programs.decode(*arguments, **self._decode_options)
        outcome = jax.device_get(outcome)
        _check_planned(outcome.status)
        self._note(size, plan.decode, (arguments[3].automata, arguments[4]._constraints))
        return [_produced(outcome, index, work.request) for index, work in enumerate(plan.decode)]

    def _decode_arguments(self, plan: StepPlan, size: DecodeSize) -> tuple[Any, ...]:
        padding = size.rows - len(plan.decode)
        rows = np.array([work.row for work in plan.decode] + [self._num_rows] * padding, np.int32)
        cached = np.array([work.cached for work in plan.decode] + [0] * padding, np.int32)
        sampling = pack_rows([work.request.params for work in plan.decode] + [_IDLE] * padding, size.stops)
        each = [work.request.constraint() for work in plan.decode] + [None] * padding
        constraints, automata = self._constraints.pack(each, model_sharding(self.weights.placed))
        sampling = dataclasses.replace(sampling, logprobs=size.top, _constraints=constraints)
        cache = self._cache_for(plan, rows, cached)
        model = self._adapters.on(
            self.weights.placed, [work.request.adapter for work in plan.decode] + [None] * padding
        )
        return model, cache, self._rows, self._plugins._replace(automata=automata), sampling, rows, np.int32(plan.steps)

    def _cache_for(self, plan: StepPlan, rows: np.ndarray, lengths: np.ndarray) -> Cache:
        """The pools, with a sequence for each of these rows."""

        def table(name: str, _: Group) -> BlockTable:
            whole = plan.tables[name]
            return BlockTable(whole.table[rows], whole.num_held[rows], whole.num_free)

        return dataclasses.replace(self.cache._with_blocks(table), lengths=lengths)

    @contextlib.contextmanager
    def _first_decode_compiling(self, plan: StepPlan) -> Iterator[None]:
        """Beside the first prefill, since XLA compiles mostly on one core. Not on a GPU, where it times kernels."""
        samples = [work for work in plan.arrivals if isinstance(work.request, GenerateRequest)]
        is_plain = not plan.adapters and not any(work.request.cursor for work in samples)
        if self.sizes.used or not samples or not is_plain or not self._config.on_cpu:
            yield
            return
        size = self.sizes.for_decode(_size_for(samples), 1, plan.expected_rows)
        lowered = programs.decode.lower(*self._decode_arguments(plan, size), **self._decode_options)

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
        structure = jax.tree.structure((self._plugins.hooks, self.weights.placed._adapter))
        self.programs_run.add((size, shapes, structure, tuple(leaf.shape for leaf in jax.tree.leaves(constraints))))


def _size_for(rows: Sequence[Work]) -> DecodeSize:
    params = [work.request.params for work in rows]
    return DecodeSize(len(params), max(each.logprobs or 0 for each in params), stop_columns(params))


def _token_writes(work: Work) -> np.ndarray:
    tokens = work.request.tokens
    return np.stack([np.full(len(tokens), work.row), np.arange(len(tokens)), tokens])


def _check_planned(status: np.ndarray) -> None:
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
