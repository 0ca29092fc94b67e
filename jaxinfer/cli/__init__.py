"""The `jaxinfer` command."""

import errno
import gc
import os
import sys
import warnings
from typing import NoReturn

import jax
import typer

from jaxinfer.cli import bench, chat, evaluate, generate, plan, serve
from jaxinfer.cli.console import note, use_utf8
from jaxinfer.core.quoting import harmless

app = typer.Typer(
    help="LLM inference as a pure JAX function.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut long flags short in a narrow terminal
)
for command in (generate.generate, chat.chat, serve.serve, bench.bench, plan.plan):
    app.command()(command)
app.command("eval", context_settings=evaluate.PASSES_ALL_ON)(evaluate.evaluate)


def main() -> None:
    gc.freeze()  # or each full collection, while tracing and at the exit, would visit all that was imported
    warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
    use_utf8()
    try:
        if sys.stdout is None:
            raise ValueError("Standard output is closed. Send it to a file or a terminal.")
        try:
            app()
        finally:
            sys.stdout.flush()
    except ValueError as error:
        _fail(str(error))
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit would try to flush it again
        remedy = (
            "Free some space, or send the output elsewhere" if error.errno == errno.ENOSPC else "Check where they lead"
        )
        _fail(f"Cannot read the input or write the output: {error.strerror or error}. {remedy}.")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _fail("The device ran out of memory. Use a smaller model, batch or length.")


def _fail(message: str) -> NoReturn:
    sys.exit(f"Error: {harmless(' '.join(message.splitlines()))}")
