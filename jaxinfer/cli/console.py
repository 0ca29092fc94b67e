"""Results go to standard output, and progress and errors to standard error."""

import itertools
import sys
from collections.abc import Iterator

from rich.console import Console

from jaxinfer.engine.results import Completion

COMPILING = "Compiling (a first run takes longest) and generating"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_answer(pieces: Iterator[Completion], max_tokens: int, *, verbose: bool, first: bool = True) -> str:
    """Prints the text as it comes, and returns it."""
    console, status = Console(stderr=True), COMPILING if first else ""
    if status and not console.is_terminal:
        note(status)
    with console.status(status):
        piece = next(pieces)
    text, count = "", 0
    for piece in itertools.chain([piece], pieces):  # noqa: B020
        print(piece.text, end="", flush=True)
        text, count = text + (piece.text or ""), count + len(piece.token_ids)
    print(flush=True)
    if verbose:
        note(
            f"{piece.num_cached_tokens} of {len(piece.prompt_token_ids)} prompt tokens were cached, "
            f"and {piece.num_accepted} of {piece.num_drafted} drafts accepted."
        )
    if piece.finish_reason == "error":
        raise ValueError("The model's logits were not finite. Try --dtype float32.")
    if piece.finish_reason == "length":
        note(f"Cut off after {count} tokens by {'--max-tokens' if count == max_tokens else '--max-model-len'}.")
    return text
