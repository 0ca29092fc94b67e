"""A program that compiles in the background."""

import os
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.worker import SIGNAL_CHECK_SECONDS, Worker

_GRAPHS = "xla_gpu_enable_command_buffer"
_lowering = threading.Lock()  # it is all Python, so two at once would only both finish late


def compiler_options(config: EngineConfig) -> dict[str, str] | None:
    """With its loops inside its CUDA graph, a program is launched while the one before it still runs.

    XLA leaves that off, so it is asked for only where it has been tried: on one card that runs the Hopper kernels.
    """
    has_kernels = any(choice.backend == "mosaic_gpu" for choice in config.kernels.values())
    is_tried = has_kernels and config.layout.options.mesh.size == 1 and jax.__version_info__ < (0, 13)
    if not is_tried or _GRAPHS in os.environ.get("XLA_FLAGS", ""):
        return None
    return {_GRAPHS: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}


class Compilation:
    def __init__(self, lower: Callable[[], Any], options: dict[str, str] | None) -> None:
        self._lower, self._options, self._compiled = lower, options, None
        self._done = threading.Event()
        self._has_run = self.has_failed = False
        Worker("jaxinfer-compiler").start(self._compile_quietly)

    @property
    def is_done(self) -> bool:
        """Also after a failure."""
        return self._done.is_set()

    def note_run(self, *, failed: bool) -> None:
        """One that has run before is not to blame for a failure."""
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
        with _lowering:
            lowered = self._lower()
        self._compiled = lowered.compile(self._options)
        return self._compiled

    def _compile_quietly(self) -> None:
        try:
            self._compile()
        except BaseException:  # which `get` meets again
            self.has_failed = True
        self._done.set()
