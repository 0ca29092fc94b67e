"""An engine on a mesh of several hosts. The first process schedules, and tells the others each call of its executor."""

import atexit
import contextlib
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxinfer.core.errors import EngineClosed
from jaxinfer.core.quoting import excerpt
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.executor import Call, Executor
from jaxinfer.engine.weights import Weights
from jaxinfer.models.buckets import power_of_two
from jaxinfer.models.decoder import Model
from jaxinfer.models.spmd import spans_hosts

FRAME_WORDS = 2**12  # which hold most messages whole
KEEP_ALIVE_SECONDS = 5  # a collective that waits for long times out, and this also finds a host that has died


def check_takes_all(mesh: Mesh) -> None:
    if {device.process_index for device in mesh.devices.flat} != {*range(jax.process_count())}:
        raise ValueError("An LLM's mesh must lie on one host, or have devices of every process.")


def from_the_leader(value: Any = None) -> Any:
    """All processes call it together, and get the first one's value."""
    data = zlib.compress(pickle.dumps(value), 1) if jax.process_index() == 0 else b""
    words = np.concatenate([np.array([len(data)], np.uint32), np.frombuffer(data + bytes(-len(data) % 4), np.uint32)])

    def broadcast(own: np.ndarray, count: int) -> np.ndarray:
        return multihost_utils.broadcast_one_to_all(np.pad(own, (0, count - len(own))))

    received = broadcast(words[:FRAME_WORDS], FRAME_WORDS)
    if (rest := -(-(size := int(received[0])) // 4) + 1 - FRAME_WORDS) > 0:  # in few sizes, since each compiles
        received = np.concatenate([received, broadcast(words[FRAME_WORDS:], power_of_two(max(rest, FRAME_WORDS)))])
    return pickle.loads(zlib.decompress(received[1:].tobytes()[:size]))


def check_all_agree(model: Model, *facts: Any) -> None:
    """Hosts with different programs would hang. The norms' weights stand for the rest, which no host has whole."""
    vectors = (each for each in jax.tree.leaves(model._bare) if each.ndim == 1 and each.is_fully_replicated)
    described = repr((model, model.config.mixers, facts)).encode()
    digest = zlib.crc32(b"".join([described, *(np.asarray(each).tobytes() for each in vectors)]))
    if len({*multihost_utils.process_allgather(np.uint32(digest)).tolist()}) > 1:
        raise ValueError("The processes have different weights, options or kernels. Make the same LLM in each.")


def exit_at_once() -> None:
    """For `atexit`, after a failure. JAX would wait there for the others, who would never learn of it."""
    sys.stdout.flush()
    os._exit(1)


def _announced(method: Callable[..., Any]) -> Any:
    def call(self: "Leader", *arguments: Any) -> Any:
        with self._together():
            from_the_leader((method.__name__, arguments))
            return jax.block_until_ready(method(self, *arguments))  # so that a failure is met here

    return call


class Leader(Executor):
    """After a failure nobody knows where the others stand, so it ends the engine."""

    def __init__(self, weights: Weights, config: EngineConfig) -> None:
        super().__init__(weights, config)
        self._lock, self._ended, self._cause = threading.Lock(), threading.Event(), ""
        threading.Thread(target=self._keep_alive, name="jaxinfer-leader", daemon=True).start()

    compile = _announced(Executor.compile)
    run = _announced(Executor.run)
    load_adapters = _announced(Executor.load_adapters)
    load_automata = _announced(Executor.load_automata)

    def send(self, call: Call) -> Call:
        """The others get its arrays through the host."""
        return call

    def check_alive(self) -> None:
        if self._ended.is_set():
            raise EngineClosed(self._cause)
        super().check_alive()

    def release(self) -> None:
        with contextlib.suppress(EngineClosed), self._together():
            from_the_leader(("release", ()))
        super().release()

    def close(self) -> None:
        with contextlib.suppress(EngineClosed), self._together():
            from_the_leader(None)
            self._end("This LLM is closed. Make a new one.")

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        with self._lock:
            if self._ended.is_set():
                raise EngineClosed(self._cause)
            try:
                yield
            except Exception as error:
                atexit.register(exit_at_once)
                self._end(
                    f"The hosts no longer run together, so start them all anew. The cause: {excerpt(repr(error))}"
                )
                raise EngineClosed(self._cause) from error

    def _end(self, cause: str) -> None:
        self._cause = cause
        self._ended.set()

    def _keep_alive(self) -> None:
        while not self._ended.wait(KEEP_ALIVE_SECONDS):
            with contextlib.suppress(EngineClosed), self._together():
                from_the_leader(())


class Follower(Executor):
    def check_alive(self) -> None:
        raise ValueError(f"Only process 0 takes requests. Call llm.follow() in process {jax.process_index()}.")

    def follow(self) -> None:
        """Until the leader closes."""
        atexit.register(exit_at_once)
        while (message := from_the_leader()) is not None:
            if message:
                jax.block_until_ready(getattr(self, message[0])(*message[1]))
        atexit.unregister(exit_at_once)


def executor_for(weights: Weights, config: EngineConfig) -> Executor:
    if not spans_hosts(weights.model.mesh):
        return Executor(weights, config)
    return (Follower if jax.process_index() else Leader)(weights, config)
