"""Makes the table that a device runs. outlines-core gives an automaton over bytes, and it is lifted to tokens here."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_GRAMMAR_SECONDS, MAX_TABLE_CLASSES, MAX_TABLE_STATES
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.sampling.automata import DEAD, MAY_THINK, START, THINKING, THOUGHT, Automaton
from jaxinfer.structured.vocabulary import Vocabulary

# An escape, a set, a group of flags, or any other character.
_PIECE = re.compile(r"\\[pP]\{.*?\}|\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]|\(\?[a-z]+\)|.", re.DOTALL)


class NoTable(RequestError):
    """The grammar is valid as far as is known, and a table cannot hold it."""


def compile_table(kind: str, text: str, vocabulary: Vocabulary) -> Automaton:
    """`kind` is "json" or "regex"."""
    found = _run_worker(kind, text if kind == "json" else _without_anchors(text))
    if "error" in found and kind == "regex":
        raise RequestError(
            f"The regex {quoted(text)} cannot be compiled. Check its syntax, and that each of its branches can match. "
            "It may have no lookaround, backreference, word boundary or comment."
        )
    if reason := found.get("too_large") or found.get("error"):
        raise NoTable(excerpt(reason))
    is_final = np.array([False] * START + found["is_final"])
    by_byte = np.full((256, len(is_final)), DEAD, np.int16)
    old, byte, new = np.array(found["edges"], int).reshape(-1, 3).T
    by_byte[byte, START + old] = START + new
    return _with_reasoning(*_by_token(by_byte, vocabulary), is_final, vocabulary)


def _without_anchors(pattern: str) -> str:
    """The worker puts it in a group that does not begin the text."""
    kept, depth, may_anchor = [], 0, True
    for piece in _PIECE.findall(pattern):
        if piece in ("^", r"\A") and not may_anchor:
            raise RequestError(f"The regex {quoted(pattern)} has a ^ inside it. It must match the whole text anyway.")
        if (depth := depth + (piece == "(") - (piece == ")")) < 0:
            raise RequestError(f"The regex {quoted(pattern)} closes a group that it has not opened.")
        kept += [piece] * (piece not in ("^", r"\A"))
        may_anchor = (piece == "|" and not depth) or (may_anchor and piece.startswith("(?"))
    return "".join(kept)


def _run_worker(kind: str, text: str) -> dict[str, Any]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    request = json.dumps([kind, text, MAX_TABLE_STATES]).encode()
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=MAX_GRAMMAR_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return {"too_large": f"it takes more than {MAX_GRAMMAR_SECONDS} seconds to compile, which is the limit"}
    if done.returncode:
        return {"error": done.stderr.decode(errors="replace")[-200:]}
    return json.loads(done.stdout)


def _by_token(by_byte: Int[np.ndarray, "256 states"], vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """The class of each token, and `[classes, states]` transitions.

    A string's effect is where it leads from each state. Few effects differ, so all tokens are read together, a byte
    at a time, and each pair of an effect and a byte is worked out once.
    """
    effects = [np.zeros_like(by_byte[0]), np.arange(by_byte.shape[1], dtype=np.int16)]  # of no text, and of ""
    numbers = {effect.tobytes(): number for number, effect in enumerate(effects)}
    of_token, offset = (vocabulary.lengths > 0).astype(int), 0
    by_byte, like = np.unique(by_byte, axis=0, return_inverse=True)
    live = np.flatnonzero(of_token)
    while len(live):
        pairs = of_token[live] * 256 + like.ravel()[vocabulary.bytes[vocabulary.starts[live] + offset]]
        distinct, places = np.unique(pairs, return_inverse=True)
        for index, pair in enumerate(distinct.tolist()):
            effect = by_byte[pair % 256][effects[pair // 256]]
            distinct[index] = numbers.setdefault(effect.tobytes(), len(effects))
            effects += [effect] * (len(numbers) > len(effects))
            if len(effects) > MAX_TABLE_CLASSES:
                raise NoTable(f"it tells more than {MAX_TABLE_CLASSES:,} kinds of token apart, which is the limit")
        of_token[live], offset = distinct[places], offset + 1
        live = live[(vocabulary.lengths[live] > offset) & (of_token[live] > 0)]
    used, classes = np.unique(of_token, return_inverse=True)
    return classes, np.stack([effects[number] for number in used])


def _with_reasoning(
    classes: np.ndarray, effects: np.ndarray, is_final: np.ndarray, vocabulary: Vocabulary
) -> Automaton:
    """Fills in the states before START. After the reasoning, one token of line breaks may come before the answer."""
    no_text, text, line_break, opening, closing = range(5)
    kinds = np.where(vocabulary.lengths > 0, text, no_text)
    if min(vocabulary.markers) >= 0:
        kinds[vocabulary.line_breaks], kinds[list(vocabulary.markers)] = line_break, (opening, closing)
    pairs, classes = np.unique(classes * 5 + kinds, return_inverse=True)
    transitions, kinds = effects[pairs // 5].T.copy(), pairs % 5
    transitions[MAY_THINK] = np.where(kinds == opening, THINKING, transitions[START])
    transitions[THINKING] = np.select([kinds == closing, (kinds == text) | (kinds == line_break)], [THOUGHT, THINKING])
    transitions[THOUGHT] = np.where(kinds == line_break, START, transitions[START])
    is_final[[MAY_THINK, THOUGHT]] = is_final[START]
    return Automaton(classes.astype(np.int16), transitions, is_final)
