"""Measures whole tables, each row in a process of its own.

Compiling takes far longer than timing. So the rows that time steps all compile at once, on shapes alone, and then take
turns to make their weights and use the device.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.bench.decoding import Run, compile_steps
from jaxinfer.bench.report import Report, machine
from jaxinfer.bench.tables import CONFIGS, CPU_TABLES, GPU_TABLES, Steps
from jaxinfer.checkpoint.random_weights import find_config, random_model
from jaxinfer.core.compilation_cache import enable_compilation_cache
from jaxinfer.core.quoting import quoted
from jaxinfer.models.spmd import placed_specs
from jaxinfer.models.weights import array_specs

TABLES = GPU_TABLES | CPU_TABLES
# Waiting processes must leave the card's memory to the one whose turn it is.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": ".96"}


def measure(names: Sequence[str], note: Callable[[str], None]) -> list[Report]:
    """A report for each table of steps, and for each other row. One that fails has a `failure` and stops no other.

    The caller must not have used a GPU yet, or it would hold most of its memory.
    """
    for name in names:
        if name not in (*TABLES, "gpu"):
            raise ValueError(f"--table {quoted(name)} is not one of {', '.join(TABLES)}, gpu.")
    tables = {name: rows for name, rows in TABLES.items() if name in names or ("gpu" in names and name in GPU_TABLES)}
    steps, timed = [row for rows in tables.values() for row in rows if isinstance(row, Steps)], dict[Steps, Report]()
    at_once = os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(steps), at_once):
            note(f"Compiling rows {first + 1} to {min(first + at_once, len(steps))} of {len(steps)}")
            timed |= _take_turns(steps[first : first + at_once], Path(folder), note)
    reports = []
    for name, rows in tables.items():
        if own := [timed[row] for row in rows if isinstance(row, Steps)]:
            facts = {key: value for each in own for key, value in each.items() if key != "results"}
            reports.append({"table": name, **facts, "results": [each["results"][0] for each in own]})
        for options in (row for row in rows if isinstance(row, str)):
            note(f"jaxinfer bench {options}")
            reports.append({"table": name, "options": options, **_run_alone(options)})
    return reports


def _run_alone(options: str) -> Report:
    command = [sys.executable, "-m", "jaxinfer", "bench", "--json", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout) if done.stdout.startswith("{") else _failure(done.stderr)


def _take_turns(rows: Sequence[Steps], folder: Path, note: Callable[[str], None]) -> Iterator[tuple[Steps, Report]]:
    environment = os.environ | _SHARING | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    with contextlib.ExitStack() as stack:
        workers: list[tuple[Steps, Any, Any]] = []
        for row in rows:
            request = json.dumps([CONFIGS.get(row.model, row.model), row.batch, vars(row.run)])
            command = [sys.executable, "-m", __name__, request]
            log = stack.enter_context(tempfile.TemporaryFile("w+", dir=folder))
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = stack.enter_context(subprocess.Popen(command, text=True, env=environment, **pipes))
            stack.callback(process.kill)
            workers.append((row, process, log))
        sizes = {row: int(process.stdout.readline() or 0) for row, process, _ in workers}
        for row, process, log in sorted(workers, key=lambda each: sizes[each[0]]):  # the largest needs the whole card
            output, _ = process.communicate("\n")
            log.seek(0)
            report = _failure(log.read()) if process.returncode else json.loads(output)
            note(f"Timed {row.model} at batch {row.batch}")
            yield row, report | {"results": [_label(row) | report["results"][0]]}


def _label(row: Steps) -> dict[str, Any]:
    usual = vars(Steps(row.model).run)
    return {"model": row.model} | {name: value for name, value in vars(row.run).items() if value != usual[name]}


def _failure(errors: str) -> Report:
    return {"results": [{"failure": errors.strip().rpartition("\n")[2] or "The process was killed."}]}


def _work(config: Any, batch: int, settings: dict[str, Any]) -> None:
    """Prints the size of the weights once it has compiled, and its report once it has had its turn."""
    enable_compilation_cache()
    run, dtype = Run(**settings), jnp.dtype(jnp.bfloat16)
    specs = array_specs(placed_specs(find_config(config, run.quantization), None), dtype)
    shapes = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), specs)
    time_steps = compile_steps(shapes, batch, run)
    print(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes)), flush=True)
    if sys.stdin.readline():
        facts, result = machine(), time_steps(random_model(config, dtype=dtype, quantization=run.quantization))
        del result["compile_s"]  # beside the others
        print(json.dumps({**facts, "weights": "random", "dtype": dtype.name, "results": [result]}))


if __name__ == "__main__":
    try:
        _work(*json.loads(sys.argv[1]))
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".splitlines()))
