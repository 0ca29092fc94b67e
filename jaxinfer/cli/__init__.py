"""The `jaxinfer` command."""

import gc
import sys
import warnings

import jax
import typer

from jaxinfer.cli import chat, generate, measure
from jaxinfer.cli.console import note

app = typer.Typer(
    help="LLM inference as a pure JAX function.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (generate.generate, chat.chat, measure.bench, measure.plan):
    app.command()(command)


def main() -> None:
    gc.freeze()  # or each full collection, while tracing and at the exit, would visit all that was imported
    warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
    try:
        app()
    except ValueError as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit("Error: The device ran out of memory. Use a smaller model, batch or length.")
