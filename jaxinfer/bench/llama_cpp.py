"""Times llama.cpp's decoding, with a `llama-bench` that the user has built."""

import dataclasses
import json
import math
import os
import shutil
import statistics
import subprocess

from jaxinfer.bench.decoding import Run
from jaxinfer.core.devices import default_device
from jaxinfer.core.quoting import excerpt, quoted


@dataclasses.dataclass(frozen=True)
class LlamaBench:
    program: str
    gguf: str

    @classmethod
    def find(cls, program: str, gguf: str) -> "LlamaBench":
        """Checks both, so that a mistake shows before the model is timed."""
        if not (found := shutil.which(os.path.expanduser(program))):
            raise ValueError(f"--llama-bench {quoted(program)} is not a program. Give the path of llama-bench.")
        if not os.path.isfile(path := os.path.expanduser(gguf)):
            raise ValueError(f"--gguf {quoted(gguf)} is not a file. Give the same model as a GGUF file.")
        if "," in path:
            raise ValueError("llama-bench reads a comma as the end of a file's name, so --gguf cannot have one.")
        return cls(found, path)

    def measure(self, run: Run) -> tuple[str, float]:
        """What llama.cpp calls the model, and its median tokens/s for one sequence."""
        options = {"-m": self.gguf, "-p": 0, "-d": run.context, "-n": run.steps, "-r": run.repeats, "-t": _threads()}
        if default_device().platform == "cpu":
            options["-ngl"] = 0  # or a build for GPUs would use one
        command = [self.program, "-o", "json", *(str(word) for option in options.items() for word in option)]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
            )
        except OSError as error:
            raise ValueError(f"Cannot start {quoted(self.program)}: {error.strerror}.") from error
        if done.returncode:
            reason = excerpt(done.stderr.strip().rpartition("\n")[2]) or "it gave no reason"
            raise ValueError(f"llama-bench failed with status {done.returncode}: {reason}")
        try:
            (test,) = json.loads(done.stdout)
            name, speed = str(test["model_type"]), float(statistics.median(test["samples_ts"]))
        except (ValueError, TypeError, KeyError):
            speed = math.nan
        if not 0 < speed < math.inf:
            raise ValueError(f"{quoted(self.program)} did not print llama-bench's timings, but {quoted(done.stdout)}.")
        return name, speed


def _threads() -> int:
    """As many as XLA has: one for each core that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
