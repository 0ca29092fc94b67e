"""A program that compiles in the background."""

import os
import threading
from typing import Any, NamedTuple

import jax

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.program_cache import Entry
from jaxinfer.engine.worker import SIGNAL_CHECK_SECONDS, Worker
from kernels_pallas.backend import GPU_BACKENDS, is_hopper

_GRAPHS = "xla_gpu_enable_command_buffer"
_lowering = threading.Lock()  # it is all Python, so two at once would only both finish late


def has_kernels(config: EngineConfig) -> bool:
    return any(choice.backend in GPU_BACKENDS for choice in config.kernels.values())


def compiler_options(config: EngineConfig, device: Any) -> dict[str, Any] | None:
    """With its loops inside its CUDA graph, a program is launched while the one before it still runs.

    XLA leaves that off, so it is asked for only where it has been tried: on one card that runs the Hopper kernels.
    """
    is_tried = has_kernels(config) and is_hopper(device) and config.layout.options.mesh.size == 1
    if not is_tried or jax.__version_info__ >= (0, 13) or _GRAPHS in os.environ.get("XLA_FLAGS", ""):
        return None
    return {_GRAPHS: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}


class Source(NamedTuple):
    """What a program is compiled from."""

    function: Any  # jitted
    arguments: tuple[Any, ...]  # their shapes
    sizes: dict[str, Any]  # the static arguments


class Compilation:
    def __init__(self, source: Source, config: EngineConfig, device: Any) -> None:
        self._source, self._config, self._device = source, config, device
        self._compiled: Any = None
        self._done = threading.Event()
        self._has_run = self.has_failed = False
        Worker("jaxinfer-compiler").start(self._compile_quietly)

    @property
    def is_done(self) -> bool:
        """Whether the compiler has finished or failed."""
        return self._done.is_set()

    def note_run(self, *, failed: bool) -> None:
        """Marks the program as failed if its first run did. One that has run before is not to blame."""
        self._has_run |= not failed
        self.has_failed = not self._has_run

    def wait(self) -> None:
        while not self._done.wait(SIGNAL_CHECK_SECONDS):
            pass

    def get(self) -> Any:
        """After a failure it tries again, so that the error is raised where the program is needed."""
        self.wait()
        return self._compiled or self._compile()

    def _compile(self) -> Any:
        (function, arguments, sizes), options = self._source, compiler_options(self._config, self._device)
        entry = None
        if has_kernels(self._config):  # without them, lowering takes too little time to be worth a second cache
            entry = Entry.find(function.__name__, arguments, sizes | {"options": options}, self._device)
        self._compiled = entry and entry.load()
        if self._compiled is None:
            with _lowering:
                lowered = function.lower(*arguments, **sizes)
            self._compiled = lowered.compile(options)
            if entry:
                entry.store(self._compiled)
        return self._compiled

    def _compile_quietly(self) -> None:
        try:
            self._compile()
        except BaseException:  # which `get` meets again
            self.has_failed = True
        self._done.set()
