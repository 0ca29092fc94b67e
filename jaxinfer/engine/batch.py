"""The engine's rows on the device, and the compiled programs that move them. These donate their buffers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.groups import Cache, cache_partition, emptied, release_sequences
from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.decoding import loop
from jaxinfer.decoding.packing import NO_TOKEN, pack_sampling, seed_words, stop_columns
from jaxinfer.decoding.params import SamplingParams
from jaxinfer.decoding.rows import Emitted, Rows
from jaxinfer.decoding.sampling import History, sample_keys
from jaxinfer.decoding.steps import length_bucket
from jaxinfer.engine.request import FinishReason, Request
from jaxinfer.kernels import KernelReport
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import model_sharding, on_mesh
from jaxinfer.status import Status

ROUND_STEPS = 16  # decode steps per round trip to the host


@functools.partial(jax.jit, static_argnames=("budget", "kernels"), donate_argnums=(1, 2))
@on_mesh
def _catch_up(model: Model, cache: Cache, rows: Rows, *, budget: int, kernels: KernelReport) -> Any:
    counts = jnp.where(rows.running & (cache.lengths == 0), rows.history.lengths - 1, 0)
    return loop.catch_up(
        model, cache, rows, None, counts, max_count=cache.max_model_len, budget=budget, kernels=kernels
    )


@functools.partial(jax.jit, static_argnames=("steps", "kernels"), donate_argnums=(1, 2))
@on_mesh
def _decode(model: Model, cache: Cache, rows: Rows, *, steps: int, kernels: KernelReport) -> Any:
    return loop.decode(model, cache, rows, None, Emitted.nothing(rows, steps), rows.history.lengths, steps, kernels)


class Batch:
    def __init__(
        self, model: Model, cache: Cache, num_rows: int, requests: Sequence[Request], budget: int, kernels: KernelReport
    ) -> None:
        """Takes over the pools of `cache`. `requests` are all that will pass through, and fix the static sizes."""
        self._model, self._num_rows, self._budget, self._kernels = model, num_rows, budget, kernels
        params = [request.params for request in requests]
        self._num_top = max(each.logprobs or 0 for each in params)
        self._stop_columns = stop_columns(params)
        idle = self._pack({}, cache.max_model_len)
        cache = emptied(cache, num_rows)
        shardings = jax.tree.map(functools.partial(model_sharding, model), cache_partition(cache))
        self.cache, self._rows = jax.device_put((cache, idle), (shardings, model_sharding(model)))

    def swap(self, vacated: list[int], admitted: dict[int, Request]) -> None:
        """Empties some rows, then fills and prefills others."""
        if not vacated and not admitted:
            return
        longest = max((request.length for request in admitted.values()), default=1)
        arrivals = self._pack(admitted, min(length_bucket(longest), self.cache.max_model_len))
        changed = np.isin(np.arange(self._num_rows), [*vacated, *admitted])
        samples = np.zeros(self._num_rows, np.int32)
        samples[list(admitted)] = [request.sample_index for request in admitted.values()]
        self.cache, self._rows = _replace_rows(self.cache, self._rows, arrivals, changed, samples)
        if admitted:
            budget = self._chunk_size(list(admitted.values()))
            self.cache, self._rows, _ = _catch_up(
                self._model, self.cache, self._rows, budget=budget, kernels=self._kernels
            )

    def run_round(self, running: dict[int, Request]) -> None:
        self.cache, self._rows, emitted, _ = _decode(
            self._model, self.cache, self._rows, steps=ROUND_STEPS, kernels=self._kernels
        )
        rows = self._rows
        emitted, lengths, *verdicts = jax.device_get(
            (emitted, rows.history.lengths, rows.running, rows.stopped, rows.status)
        )
        for row, request in running.items():
            new, wanted = (row, slice(lengths[row] - request.length)), slice(request.params.logprobs or 0)
            pairs = zip(emitted.top_tokens[new].tolist(), emitted.top_logprobs[new].tolist(), strict=True)
            top = [dict(zip(tokens[wanted], logprobs[wanted], strict=True)) for tokens, logprobs in pairs]
            ended = _finish_reason(*(verdict[row] for verdict in verdicts))
            request.extend(emitted.tokens[new].tolist(), emitted.logprobs[new].tolist(), top, ended)

    def _chunk_size(self, requests: list[Request]) -> int:
        """One of a few sizes, each compiled once: the largest that the bucket of these prompts fills."""
        tiles = length_bucket(sum(-(-request.length // TILE_WIDTH) * TILE_WIDTH for request in requests)) // TILE_WIDTH
        size = 1
        while size * 4 <= tiles:
            size *= 4
        return min(size * TILE_WIDTH, self._budget)

    def _pack(self, requests: dict[int, Request], width: int) -> Rows:
        """Host arrays for every row. A row with no request is idle."""
        tokens = np.zeros((self._num_rows, width), np.int32)
        lengths, prompt_lengths, status = np.zeros((3, self._num_rows), np.int32)
        params = [SamplingParams()] * self._num_rows
        for row, request in requests.items():
            tokens[row, : request.length] = request.prompt + request.token_ids
            lengths[row], prompt_lengths[row] = request.length, len(request.prompt)
            params[row] = dataclasses.replace(request.params, stop=(), n=1)
        sampling = pack_sampling(params)
        spare = self._stop_columns - sampling.stop_token_ids.shape[1]
        stops: Any = np.pad(sampling.stop_token_ids, ((0, 0), (0, spare)), constant_values=NO_TOKEN)
        sampling = dataclasses.replace(sampling, stop_token_ids=stops, logprobs=self._num_top)
        history: Any = (tokens, lengths, prompt_lengths)
        fields: Any = (np.zeros((self._num_rows, 2), np.uint32), lengths > 0, np.zeros(self._num_rows, bool), status)
        return Rows(History(*history), sampling, *fields)


@functools.partial(jax.jit, donate_argnames=("cache", "rows"))
def _replace_rows(
    cache: Cache, rows: Rows, arrivals: Rows, changed: jax.Array, sample_indices: jax.Array
) -> tuple[Cache, Rows]:
    tokens = arrivals.history.tokens
    tokens = jnp.pad(tokens, ((0, 0), (0, cache.max_model_len - tokens.shape[1])))
    arrivals = dataclasses.replace(
        arrivals,
        history=dataclasses.replace(arrivals.history, tokens=tokens),
        keys=sample_keys(seed_words(arrivals.sampling), sample_indices),
    )
    rows = jax.tree.map(lambda new, old: jnp.where(changed, new.T, old.T).T, arrivals, rows)
    return release_sequences(cache, changed), rows


def _finish_reason(running: bool, stopped: bool, status: int) -> FinishReason | None:
    if status == Status.NON_FINITE_LOGITS:
        return "error"
    if status != Status.OK:
        raise RuntimeError(f"The scheduler let a row reach {Status(status).name}. Please report this.")
    if running:
        return None
    return "stop" if stopped else "length"
