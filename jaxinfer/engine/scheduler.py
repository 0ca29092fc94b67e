"""Decides which requests hold the batch's rows, so that the device never runs out of blocks."""

import collections
from collections.abc import Iterable

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.engine.request import Request


class Scheduler:
    """First come, first served. When the pool runs short, the newest request goes back to wait and is recomputed."""

    def __init__(self, requests: Iterable[Request], num_rows: int, layout: CacheLayout, round_steps: int) -> None:
        self.waiting = collections.deque(requests)
        self.running: dict[int, Request] = {}  # by row, oldest first
        self._num_rows = num_rows
        self._round_steps = round_steps
        self._max_model_len = layout.max_model_len
        self._pool_sizes = {spec: layout.pool_size(spec) for spec in layout.layer_specs}

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(request.completion is None for request in self.running.values())

    def next_round(self) -> tuple[list[int], dict[int, Request]]:
        """Returns the rows to empty, and then the rows to fill."""
        vacated = [row for row, request in self.running.items() if request.completion]
        for row in vacated:
            del self.running[row]
        while not self._fit(self.running.values()):  # one request always fits
            row, request = self.running.popitem()
            self.waiting.appendleft(request)
            vacated.append(row)

        admitted = {}
        for row in range(self._num_rows):
            if row in self.running:
                continue
            if not self.waiting or not self._fit([*self.running.values(), self.waiting[0]]):
                break
            self.running[row] = admitted[row] = self.waiting.popleft()
        return vacated, admitted

    def _fit(self, requests: Iterable[Request]) -> bool:
        lengths = [self._cached_after_round(request) for request in requests]
        return all(sum(map(spec.blocks_for, lengths)) <= size for spec, size in self._pool_sizes.items())

    def _cached_after_round(self, request: Request) -> int:
        limit = min(self._max_model_len, len(request.prompt) + (request.params.max_tokens or self._max_model_len))
        return min(request.length + self._round_steps, limit) - 1  # the last token is not cached
