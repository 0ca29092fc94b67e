"""Results go to standard output, and progress and errors to standard error."""

import io
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rich.console import Console

from jaxinfer.core.quoting import harmless
from jaxinfer.engine.results import Completion

COMPILING = "Compiling (a first run takes longest) and generating"
NO_TOKEN_LEFT = "The constraints left no token to choose. Loosen them."


def use_utf8() -> None:
    """For files and pipes, which Windows would give a code page that lacks most letters. A terminal keeps its own."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            errors = "backslashreplace" if stream is sys.stdout else "surrogateescape"
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise ValueError(
            "Standard input is closed. Give `jaxinfer generate` a prompt as an argument, or --prompts FILE."
        )
    return sys.stdin


def note(text: str) -> None:
    if sys.stderr is not None:  # or `print` would write it among the results
        print(harmless(text), file=sys.stderr, flush=True)


def print_json(value: Any, indent: int | None = None) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent), flush=True)


def print_answer(pieces: Iterator[Completion], max_tokens: int, *, verbose: bool, first: bool = True) -> str:
    """Prints the text as it comes, and returns it."""
    console, status = Console(stderr=True), COMPILING if first else ""
    if status and not console.is_terminal:
        note(status)
    with console.status(status):
        piece = next(pieces)
    text, count = "", 0
    for piece in itertools.chain([piece], pieces):  # noqa: B020
        new = piece.text or ""
        print(harmless(new.replace("\r", "")) if sys.stdout.isatty() else new, end="", flush=True)
        text, count = text + new, count + len(piece.token_ids)
    print(flush=True)
    if verbose:
        note(
            f"{piece.num_cached_tokens} of {len(piece.prompt_token_ids)} prompt tokens were cached, "
            f"and {piece.num_accepted} of {piece.num_drafted} drafts accepted."
        )
    if piece.finish_reason == "error":
        raise ValueError(
            NO_TOKEN_LEFT if piece.stop_reason else "The model's logits were not finite. Try --dtype float32."
        )
    if piece.finish_reason == "length":
        note(f"Cut off after {count} tokens by {'--max-tokens' if count == max_tokens else '--max-model-len'}.")
    return text
