"""The engine's arrays on the device. It packs the scheduler's decisions for the programs, and reads their results."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.cache.groups import Cache, cache_partition
from jaxinfer.core.status import Status
from jaxinfer.decoding.cache_setup import allocate_cache
from jaxinfer.engine import programs
from jaxinfer.engine.block_pool import BlockPools
from jaxinfer.engine.compiled_sizes import DecodeSize, PrefillSize
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.request import GenerateRequest, Produced, ScoreRequest
from jaxinfer.engine.results import FinishReason
from jaxinfer.engine.scheduler import MAX_STEPS, RunningRequest
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import model_sharding
from jaxinfer.sampling.packing import NO_TOKEN, pack_sampling
from jaxinfer.sampling.params import SamplingParams

EDIT_TOKENS, EDIT_COPIES = 8192, 128  # in one call of `edit`
_IDLE = SamplingParams()


class Runner:
    def __init__(self, model: Model, settings: EngineConfig) -> None:
        layout, drafter, whole = settings.layout, settings.drafter, model_sharding(model)
        self._settings = settings
        self._decode_options: Any = {"max_steps": MAX_STEPS, "kernels": settings.kernels}
        self._all_rows = np.arange(layout.num_seqs)
        cache = allocate_cache(model, layout)
        shardings = jax.tree.map(functools.partial(model_sharding, model), cache_partition(cache))
        self.cache: Cache = jax.device_put(cache, shardings)
        board: Any = (np.zeros((layout.num_seqs, layout.max_model_len), np.int32), None, None)
        if drafter is not None:
            drafts = np.full((layout.num_seqs, settings.num_drafts), NO_TOKEN, np.int32)
            board = (board[0], drafts, jax.tree.map(np.array, drafter.init_state(layout.num_seqs)))
        self._board, self._drafter = jax.device_put((programs.Board(*board), drafter), whole)

    def close(self) -> None:
        """Frees the memory now, though a traceback may keep this object alive."""
        for array in jax.tree.leaves((self.cache, self._board)):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()

    def edit(
        self, model: Model, pools: BlockPools, arrivals: Sequence[RunningRequest] = (), *, even_if_idle: bool = False
    ) -> None:
        """Makes the ledgers' copies, and puts the tokens of new seats on the board."""
        arrived = np.isin(self._all_rows, [seat.row for seat in arrivals])
        writes = np.concatenate([np.zeros((3, 0), np.int32), *map(_token_writes, arrivals)], axis=1, dtype=np.int32)
        while even_if_idle or writes.size or any(pool.copies for pool in pools.values()):
            tokens = np.full((3, EDIT_TOKENS), len(arrived), np.int32)
            tokens[:, : writes.shape[1]], writes = writes[:, :EDIT_TOKENS], writes[:, EDIT_TOKENS:]
            copies = {name: np.full((EDIT_COPIES + 1, 2), -1, np.int32) for name in pools}
            for name, pool in pools.items():
                now, pool.copies = pool.copies[:EDIT_COPIES], pool.copies[EDIT_COPIES:]
                copies[name][: len(now)] = np.reshape(now, (-1, 2))
            edits: Any = (copies, tokens, arrived)
            cache = self._lent(pools, self._all_rows[:1], np.zeros(1, np.int32))
            self.cache, self._board = programs.edit(model, cache, self._board, self._drafter, programs.Edits(*edits))
            even_if_idle = False

    def prefill(
        self, model: Model, pools: BlockPools, runs: dict[RunningRequest, int], size: PrefillSize
    ) -> tuple[dict[ScoreRequest, tuple[list[float], bool]], np.ndarray]:
        """Returns the continuations' new log-probabilities with whether all are greedy, and the rows that met a NaN."""
        self.edit(model, pools)
        cached, counts, num_scored = np.zeros((3, len(self._all_rows)), np.int32)
        for seat, count in runs.items():
            cached[seat.row], counts[seat.row] = seat.cached, count
            num_scored[seat.row] = max(0, seat.cached + count - seat.request.reusable)
        self.cache, *results = programs.prefill(
            model,
            self._lent(pools, self._all_rows, cached),
            self._board.tokens,
            self._drafter,
            counts,
            num_scored if size.scoring else None,
            chunk=size.chunk,
            budget=self._settings.budget,
            kernels=self._settings.kernels,
        )
        (scores, non_finite), status = self._read(pools, self._all_rows, results)
        _check_planned(status)
        found, ends = {}, np.cumsum(num_scored)
        for seat in runs:
            if isinstance(seat.request, ScoreRequest) and num_scored[seat.row]:
                own = slice(ends[seat.row] - num_scored[seat.row], ends[seat.row])
                found[seat.request] = (scores.logprobs[own].tolist(), bool(scores.is_greedy[own].all()))
        return found, non_finite

    def decode(
        self,
        model: Model,
        pools: BlockPools,
        seats: dict[GenerateRequest, RunningRequest],
        steps: int,
        size: DecodeSize,
    ) -> list[Produced]:
        self.edit(model, pools)
        rows, arguments = self._pack_decode(pools, seats, steps, size)
        self.cache, self._board, outcome = programs.decode(model, *arguments, **self._decode_options)
        outcome = self._read(pools, rows, outcome)
        _check_planned(outcome.status)
        return [_produced(outcome, index, sample) for index, sample in enumerate(seats)]

    def start_compiling_decode(self, model: Model, pools: BlockPools, size: DecodeSize) -> threading.Thread:
        """XLA compiles a program mostly on one core. JAX keeps the result, and `decode` finds it there."""
        _, arguments = self._pack_decode(pools, {}, 0, size)
        lowered = programs.decode.lower(model, *arguments, **self._decode_options)

        def compile_quietly() -> None:
            with contextlib.suppress(Exception):  # `decode` will meet it again, in the caller's thread
                lowered.compile()

        thread = threading.Thread(target=compile_quietly)
        thread.start()
        return thread

    def _pack_decode(
        self, pools: BlockPools, seats: dict[GenerateRequest, RunningRequest], steps: int, size: DecodeSize
    ) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The seats' rows, and the program's arguments after the model."""
        facts, cached = np.zeros((3, size.rows), np.int32), np.zeros(size.rows, np.int32)
        facts[0] = len(self._all_rows)  # padding has a row past the end
        for index, (sample, seat) in enumerate(seats.items()):
            facts[:, index], cached[index] = (seat.row, sample.prompt_length, sample.sample_index), seat.cached
        sampling = pack_sampling([sample.params for sample in seats] + [_IDLE] * (size.rows - len(seats)))
        spare = size.stops - sampling.stop_token_ids.shape[1]
        stops: Any = np.pad(sampling.stop_token_ids, ((0, 0), (0, spare)), constant_values=NO_TOKEN)
        return facts[0], (
            self._lent(pools, facts[0], cached),
            self._board,
            self._drafter,
            dataclasses.replace(sampling, stop_token_ids=stops, logprobs=size.top),
            facts,
            np.int32(steps),
        )

    def _lent(self, pools: BlockPools, rows: np.ndarray, lengths: Any) -> Cache:
        groups = {
            name: dataclasses.replace(group, blocks=pools[name].lend(rows)) for name, group in self.cache.groups.items()
        }
        return dataclasses.replace(self.cache, groups=groups, lengths=lengths)

    def _read(self, pools: BlockPools, rows: np.ndarray, results: Any) -> Any:
        """The results and the granted blocks come to the host together."""
        tables = {name: (group.blocks.table, group.blocks.num_held) for name, group in self.cache.groups.items()}
        tables, results = jax.device_get((tables, results))
        for name, pool in pools.items():
            pool.take_back(rows, *tables[name])
        return results


def _token_writes(seat: RunningRequest) -> np.ndarray:
    tokens = seat.request.tokens
    return np.stack([np.full(len(tokens), seat.row), np.arange(len(tokens)), tokens])


def _check_planned(status: np.ndarray) -> None:
    for code in set(status.tolist()) - {Status.OK, Status.NON_FINITE_LOGITS}:
        raise RuntimeError(f"The scheduler let a row reach {Status(code).name}. Please report this.")


def _produced(outcome: Any, row: int, sample: GenerateRequest) -> Produced:
    emitted, new = outcome.emitted, (row, slice(outcome.lengths[row] - len(sample.tokens)))
    top = []
    if sample.params.logprobs is not None:
        wanted = (*new, slice(sample.params.logprobs))
        pairs = zip(emitted.top_tokens[wanted].tolist(), emitted.top_logprobs[wanted].tolist(), strict=True)
        top = [dict(zip(*pair, strict=True)) for pair in pairs]
    ended: FinishReason | None = None
    if not outcome.running[row]:
        ended = "error" if outcome.status[row] != Status.OK else "stop" if outcome.stopped[row] else "length"
    trials = [] if emitted.trials is None else emitted.trials[new].tolist()
    return Produced(emitted.tokens[new].tolist(), emitted.logprobs[new].tolist(), top, ended, trials)
