"""Runs the peers of the op benchmarks in processes of their own, so jaxinfer never imports torch."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from jaxinfer.bench.cases import Peer

SCRIPT = Path(__file__).with_name("torch_ops.py")
PACKAGES = {"flashinfer": "flashinfer", "cudnn": "torch", "fla": "fla"}
PATIENCE = 300  # seconds, for one answer; a first run of FlashInfer waits for nvcc


class Peers(contextlib.ExitStack):
    """They start to import and compile on entry, and then leave the GPU alone until one is asked for its time."""

    def __init__(self, peers: Sequence[Peer], platform: str) -> None:
        super().__init__()
        self._peers, self._platform = peers, platform
        self._workers: list[_Worker] = []

    def __enter__(self) -> Self:
        groups: dict[tuple[str, int], list[Peer]] = {}
        for peer in self._peers:  # each head size is a build of its own, so they can go side by side
            if not self._obstacle(peer):
                groups.setdefault((peer.name, peer.settings["head_dim"]), []).append(peer)
        self._workers = [self.enter_context(contextlib.closing(_Worker(group))) for group in groups.values()]
        return self

    def wait_until_ready(self) -> None:
        for worker in self._workers:
            worker.answer()

    def time(self, peer: Peer) -> dict[str, Any]:
        """Its version and time, or why there is none."""
        worker = next((worker for worker in self._workers if peer in worker.peers), None)
        answer = worker.time(peer) if worker else {"failure": self._obstacle(peer)}
        return {"peer": peer.name} | {f"peer_{name}": value for name, value in answer.items()}

    def _obstacle(self, peer: Peer) -> str | None:
        if not importlib.util.find_spec(PACKAGES[peer.name]):
            return f"{PACKAGES[peer.name]} is not installed"
        return None if self._platform == "gpu" else "needs a GPU"


class _Worker:
    """The other end of `torch_ops.serve`."""

    def __init__(self, peers: list[Peer]) -> None:
        self.peers = peers
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed with the worker)
        self._failure: str | None = None
        command = [sys.executable, "-P", str(SCRIPT), json.dumps(peers)]  # -P: our modules must not hide theirs
        pipe = subprocess.PIPE
        # Typed loosely, since both pipes exist. It leads a process group, so that its compilers can be ended with it.
        self._process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, bufsize=0, process_group=0
        )

    def time(self, peer: Peer) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % self.peers.index(peer))
        return self.answer()

    def answer(self) -> dict[str, Any]:
        if not self._failure:
            alarm = threading.Timer(PATIENCE, self._give_up)
            alarm.daemon = True
            alarm.start()
            line = self._process.stdout.readline()
            alarm.cancel()
            if line.endswith(b"\n"):
                return json.loads(line)
            self._log.seek(0)
            last = self._log.read().strip().rpartition("\n")[2]
            self._failure = self._failure or f"exited with status {self._process.wait()}: {last}"
        return {"failure": self._failure}

    def close(self) -> None:
        with self._log, self._process:
            self._kill()

    def _give_up(self) -> None:
        self._failure = f"gave no answer in {PATIENCE} s"
        self._kill()

    def _kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
