"""The most that a caller or a file may ask for. Each limit lies well above real use, and the docs list them.

Input is measured before anything is built from it, so a refusal takes little time and memory.
"""

import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from jaxinfer.core.errors import RequestError

Refusal = type[ValueError]

MAX_INTEGER = 2**63 - 1  # for counts that cost nothing, or that are checked against the device's memory
MAX_TOKENS = 2**24  # in a sequence, or in a step
MAX_ROWS = 2**20  # sequences on the device at once
MAX_PAGE_SIZE = 2**16
MAX_MESH_AXIS = 2**14
MAX_VIRTUAL_DEVICES = 1024
MAX_EPOCHS = 10_000
MAX_RANK = 4096  # of a new adapter

MAX_SAMPLES = 2**16  # of one prompt
MAX_REQUESTS = 4_000_000  # samples or scored pairs in one call
MAX_CALL_TOKENS = 1_000_000_000  # of prompts in one call, where each sample has a copy of its own
MAX_CALL_CHARACTERS = 10_000_000_000
MAX_STOP_STRINGS = 1024
MAX_STOP_LENGTH = 4096
MAX_STOP_TOKENS = 2**16
MAX_LISTED_TOKENS = 2**20  # in logit_bias or allowed_token_ids
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_TOKENS = 64

MAX_GRAMMAR_LENGTH = 100_000  # characters of a schema, a regex or all choices
# A grammar past one of these three runs on the host.
MAX_GRAMMAR_SECONDS = 5
MAX_TABLE_STATES = 4096
MAX_TABLE_CLASSES = 4096

MAX_CHARACTERS = 50_000_000  # in a text, in a conversation, and in what a template makes of one
MAX_VALUES = 1_000_000  # strings, numbers, lists and dicts in a conversation or in template arguments
MAX_DEPTH = 100  # of lists and dicts inside one another
MAX_TEMPLATE_LENGTH = 500_000
MAX_TEMPLATE_SECONDS = 3  # of the processor's time

# Of one request to the server.
MAX_BODY_BYTES = 16_000_000
MAX_SERVED_SAMPLES = 128  # of one prompt
MAX_SERVED_CHOICES = 1024
MAX_SERVED_LOGPROBS = 20
MAX_SERVED_TOKENS = 2**18  # from /tokenize, unless the model takes more

MAX_FILE_BYTES = 250_000_000  # of a checkpoint's text files
MAX_PROMPTS_FILE_BYTES = 2_000_000_000
MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_HEADS = 4096  # in a layer; also the size of one head


def check_limit(what: str, size: int, limit: int, unit: str, remedy: str = "", error: Refusal = RequestError) -> None:
    if size > limit:
        raise error(f"{what} has more than {limit:,} {unit}, which is the limit. {remedy}".strip())


def bounded_list(what: str, items: Iterable[Any], limit: int, unit: str, remedy: str = "") -> list[Any]:
    """An iterator may never end, so no more of it is read than it takes to pass the limit."""
    if isinstance(items, Sized):
        check_limit(what, len(items[: limit + 1] if isinstance(items, range) else items), limit, unit, remedy)
    listed = list(itertools.islice(items, limit + 1))
    check_limit(what, len(listed), limit, unit, remedy)
    return listed


def too_deep(what: str, error: Refusal = RequestError) -> ValueError:
    return error(f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def check_depth(what: str, value: Any, error: Refusal = RequestError) -> None:
    """For values as JSON has them. It goes level by level, so a deep or circular one cannot exhaust the stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(each): each for each in level if isinstance(each, dict | list | tuple)}
        if not nested:
            return
        level = [item for each in nested.values() for item in (each.values() if isinstance(each, Mapping) else each)]
    raise too_deep(what, error)
