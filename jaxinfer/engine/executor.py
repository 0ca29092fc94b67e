"""Holds the engine's arrays, and runs its programs on them. Every argument is data on the host."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.cache.allocator import BlockTable
from jaxinfer.cache.groups import Cache, cache_partition
from jaxinfer.decoding import loop
from jaxinfer.decoding.cache_setup import allocate_cache
from jaxinfer.engine import programs
from jaxinfer.engine.compiled_sizes import PrefillSize
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.plan import MAX_STEPS
from jaxinfer.engine.weights import Weights
from jaxinfer.models.adapter_layout import Factors, Updates
from jaxinfer.models.decoder import Model
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.spmd import model_sharding
from jaxinfer.sampling.automata import Automata
from jaxinfer.sampling.packing import PackedSampling
from jaxinfer.sampling.sampler import History


class Batch(NamedTuple):
    """The sequences that a program sees."""

    tables: dict[str, BlockTable]
    lengths: np.ndarray
    adapter_slots: np.ndarray | None = None  # if any has an adapter


class Executor:
    def __init__(self, weights: Weights, config: EngineConfig) -> None:
        self.weights, self._config = weights, config
        self.plugins = self._placed(config.plugins)
        self.cache: Any = None  # allocated at first use, as the rows are
        self._rows: Any = None
        self._factors: Any = None
        self._automata: Automata | None = None

    def edit(self, batch: Batch, edits: programs.Edits) -> None:
        if self.cache is None:
            self._allocate()
        self.cache, self._rows = programs.edit(*self._with(batch), self._rows, self.plugins, edits)

    def prefill(self, batch: Batch, counts: np.ndarray, num_scored: np.ndarray | None, size: PrefillSize) -> Any:
        config = self._config
        sizes = {"chunk": size.chunk, "tile_width": config.tile_width, "top": size.top, "budget": config.max_prefill}
        arguments = *self._with(batch), self._rows.history.tokens, self.plugins, counts, num_scored
        self.cache, *results = programs.prefill(*arguments, **sizes, kernels=config.kernels)
        return jax.device_get(results)

    def decode(self, batch: Batch, sampling: PackedSampling, rows: np.ndarray, steps: int) -> programs.Outcome:
        self.cache, self._rows, outcome = self._decode_by(programs.decode, batch, sampling, rows, steps)
        return jax.device_get(outcome)

    def lower_decode(self, *arguments: Any) -> Any:
        return self._decode_by(programs.decode.lower, *arguments)

    def load_adapters(self, factors: dict[str, Factors]) -> None:
        self._factors = self._placed(factors)

    def load_automata(self, automata: Automata) -> None:
        self._automata = self._placed(automata)

    def use_hooks(self, hooks: Hooks | None) -> None:
        self.plugins = self.plugins._replace(hooks=self._placed(hooks))

    def release(self) -> None:
        """Frees the memory now, though a traceback may keep the arrays alive."""
        for array in jax.tree.leaves((self.cache, self._rows)):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()
        self.cache = self._rows = self._factors = self._automata = None

    def check_alive(self) -> None:
        self.weights.check_alive()

    def close(self) -> None:
        """Before the last `release`. On one host there is nobody to tell."""

    def _decode_by(self, call: Any, batch: Batch, sampling: PackedSampling, rows: np.ndarray, steps: int) -> Any:
        plugins = self.plugins._replace(automata=None if sampling._constraints is None else self._automata)
        arguments = *self._with(batch), self._rows, plugins, sampling, rows, np.int32(steps)
        return call(*arguments, max_steps=MAX_STEPS, kernels=self._config.kernels)

    def _with(self, batch: Batch) -> tuple[Model, Cache]:
        """A step in which no sequence has an adapter runs the model as it is."""
        model, cache = self.weights.placed, self.cache._with_blocks(lambda name, _: batch.tables[name])
        if batch.adapter_slots is not None:
            model = dataclasses.replace(model, _adapter=Updates(self._factors, batch.adapter_slots))
        return model, dataclasses.replace(cache, lengths=batch.lengths)

    def _placed(self, tree: Any) -> Any:
        return jax.device_put(tree, model_sharding(self.weights.placed))

    def _allocate(self) -> None:
        model, layout = self.weights.placed, self._config.layout
        cache = allocate_cache(model, layout)
        shardings = jax.tree.map(functools.partial(model_sharding, model), cache_partition(cache))
        self.cache = jax.device_put(cache, shardings)
        tokens: Any = np.zeros((layout.num_seqs, layout.max_model_len), np.int32)
        history, keys = History(tokens, tokens[:, 0], tokens[:, 0]), np.zeros((layout.num_seqs, 2), np.uint32)
        start = functools.partial(loop.start_rows, num_drafts=self._config.num_drafts)
        shapes = jax.eval_shape(start, history, None, keys, self.plugins)
        self._rows = self._placed(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
