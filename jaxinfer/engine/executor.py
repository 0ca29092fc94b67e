"""Holds the engine's arrays, and runs its programs on them. Every argument is data on the host."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.cache.groups import cache_partition
from jaxinfer.decoding import loop
from jaxinfer.decoding.cache_setup import allocate_cache
from jaxinfer.engine import programs
from jaxinfer.engine.compilation import Compilation, Source
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.program_choice import Program
from jaxinfer.engine.transfer import Bundle
from jaxinfer.engine.weights import Weights
from jaxinfer.engine.worker import Worker
from jaxinfer.models.adapter_layout import Factors, Updates
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.spmd import model_devices, model_sharding
from jaxinfer.sampling.automata import Automata
from jaxinfer.sampling.sampler import History

logger = logging.getLogger(__name__)


class Call(NamedTuple):
    program: Program
    inputs: Bundle
    adapter_slots: np.ndarray | None = None  # of its sequences, if the program takes adapters


class _Arrays(NamedTuple):
    """What stays on the device."""

    cache: Any = None
    rows: Any = None
    factors: Any = None
    automata: Automata | None = None


class Executor:
    """One thread calls `run` and the loads. Meanwhile, another may call only `compile` and `send`."""

    def __init__(self, weights: Weights, config: EngineConfig) -> None:
        self.weights, self._config = weights, config
        self.plugins = self._placed(config.plugins)._replace(drafter=self._drafter())
        self.arrays = _Arrays()  # allocated at first use
        self._shapes: _Arrays | None = None  # of those
        self._by_structure: dict[Any, dict[Program, Compilation]] = {}  # of the hooks, and of the model's own adapter
        self._janitor = Worker("jaxinfer-janitor")
        self._restructure()

    @property
    def num_compilations(self) -> int:
        return sum(map(len, self._by_structure.values()))

    def compile(self, call: Call) -> Compilation:
        """Starts to compile the program for the shapes of this call, unless that has begun."""
        if self._shapes is None:
            self._allocate()
        if call.program not in self.compilations:
            logger.info(
                "The engine compiles a new program: %s.",
                " and ".join(map(str, filter(None, call.program[:2]))) or "edit",
            )
            device = model_devices(self.weights.placed)[0]
            self.compilations[call.program] = Compilation(self._source(call), self._config, device)
        return self.compilations[call.program]

    def send(self, call: Call) -> Call:
        """Moves its arrays to the device, so that `run` need not."""
        return Call(call.program, *self._placed(call[1:]))

    def run(self, call: Call) -> Bundle:
        """The results stay on the device."""
        if self.arrays.cache is None:
            self._allocate()
        cache, rows, results = self.compilations[call.program].get()(*self._arguments(call, self.arrays))
        donated, self.arrays = [self.arrays[:2]], self.arrays._replace(cache=cache, rows=rows)
        # Freeing an array lets go of Python's lock. Beside a busy server, freeing all these takes longer than a step.
        self._janitor.post(donated.clear)
        return results

    def load_adapters(self, factors: dict[str, Factors]) -> None:
        self.arrays = self.arrays._replace(factors=self._placed(factors))

    def load_automata(self, automata: Automata) -> None:
        self.arrays = self.arrays._replace(automata=self._placed(automata))

    def use_weights(self, weights: Weights) -> None:
        self.weights = weights
        self.plugins = self.plugins._replace(drafter=self._drafter())
        self._restructure()

    def use_hooks(self, hooks: Hooks | None) -> None:
        self.plugins = self.plugins._replace(hooks=self._placed(hooks))
        self._restructure()

    def release(self) -> None:
        """Frees the memory now, though a traceback may keep the arrays alive."""
        for array in jax.tree.leaves(self.arrays[:2]):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()
        self.arrays = _Arrays()

    def check_alive(self) -> None:
        self.weights.check_alive()

    def close(self) -> None:
        """Called before the last `release`. On several hosts, the leader's also ends the followers."""
        self.plugins = self.plugins._replace(drafter=None)  # which may hold a copy of a weight

    def _arguments(self, call: Call, arrays: _Arrays) -> tuple[Any, ...]:
        """A program that takes no adapters runs the model as it is."""
        model, plugins, program = self.weights.placed, self.plugins, call.program
        if program.adapters is not None:
            model = dataclasses.replace(model, _adapter=Updates(arrays.factors, call.adapter_slots))
        if program.constraints and program.constraints.stack:
            plugins = plugins._replace(automata=arrays.automata)
        return model, arrays.cache, arrays.rows, plugins, call.inputs

    def _source(self, call: Call) -> Source:
        """It holds shapes and no arrays, which may be donated or replaced before it runs."""
        assert self._shapes
        config, (prefill, decode, adapters, constraints) = self._config, call.program
        shape: Any = functools.partial(jax.ShapeDtypeStruct, sharding=model_sharding(self.weights.placed))
        dtype = self.weights.placed.dtype
        factors = {module: Factors(shape(a, dtype), shape(b, dtype)) for module, a, b in adapters or ()}
        automata = Automata(*constraints.stack.arrays(shape)) if constraints and constraints.stack else None
        call = Call(call.program, *jax.tree.map(lambda leaf: shape(leaf.shape, leaf.dtype), call[1:]))
        arguments = _shapes_of(self._arguments(call, self._shapes._replace(factors=factors, automata=automata)))
        sizes: dict[str, Any] = {"kernels": config.kernels} if prefill or decode else {}
        if prefill:
            sizes |= {"chunk": prefill.chunk, "tile_width": config.tile_width}
            sizes |= {} if decode else {"top": prefill.top, "budget": config.max_prefill}
        return Source(getattr(programs, call.program.kind), arguments, sizes)

    def _drafter(self) -> Any:
        if (drafter := self._config.plugins.drafter) is None:
            return None
        return self._placed(drafter._for_weights(self.weights.placed, self._config.kernels, 1, self._config.num_drafts))

    def _restructure(self) -> None:
        leaves, structure = jax.tree.flatten((self.plugins.hooks, self.weights.placed))
        self.compilations = self._by_structure.setdefault((structure, *map(jax.typeof, leaves)), {})

    def _placed(self, tree: Any) -> Any:
        return jax.device_put(tree, model_sharding(self.weights.placed))

    def _allocate(self) -> None:
        model, layout = self.weights.placed, self._config.layout
        cache = programs.only_pools(allocate_cache(model, layout))
        cache = jax.device_put(cache, jax.tree.map(functools.partial(model_sharding, model), cache_partition(cache)))
        tokens: Any = np.zeros((layout.num_seqs, layout.max_model_len), np.int32)
        history, keys = History(tokens, tokens[:, 0], tokens[:, 0]), np.zeros((layout.num_seqs, 2), np.uint32)
        start = functools.partial(loop.start_rows, num_drafts=self._config.num_drafts)
        shapes = jax.eval_shape(start, history, None, keys, self.plugins)
        rows = self._placed(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
        self.arrays, self._shapes = self.arrays._replace(cache=cache, rows=rows), _shapes_of(_Arrays(cache, rows))


def _shapes_of(tree: Any) -> Any:
    def shape_of(leaf: Any) -> Any:
        sharding, is_weak = getattr(leaf, "sharding", None), getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=is_weak)

    return jax.tree.map(shape_of, tree)
