"""A script that compiles a schema or a pattern to an automaton over bytes, from JSON on its input to its output.

It is a process of its own because a short pattern can take any time and memory, and the library cannot be interrupted.
"""

import json
import sys
from typing import Any

import outlines_core

END = 256


def compile_to_bytes(kind: str, text: str, max_states: int) -> dict[str, Any]:
    # Past its depth of references it would leave properties out. The caller has ruled out recursion.
    pattern = outlines_core.json_schema.build_regex_from_schema(text, None, len(text)) if kind == "json" else text
    vocabulary = outlines_core.Vocabulary(END, {bytes([byte]): [byte] for byte in range(256)})
    # Without the anchor, "a|ab" would end at its first match. With it, an empty match is an error: hence the "#".
    index = outlines_core.Index(rf"#(?:{pattern})\z", vocabulary)
    transitions = index.get_transitions()
    if len(transitions) > max_states:
        return {"too_large": f"it has more than {max_states:,} states, which is the limit"}
    order = list(dict.fromkeys([transitions[index.get_initial_state()][ord("#")], *sorted(transitions)]))
    number = {state: place for place, state in enumerate(order)}
    edges = [[number[old], byte, number[new]] for old in order for byte, new in transitions[old].items() if byte < END]
    return {"edges": edges, "is_final": [index.is_final_state(state) for state in order]}


if __name__ == "__main__":
    try:
        result = compile_to_bytes(*json.load(sys.stdin))
    except ValueError as error:
        result = {"error": str(error)}
    print(json.dumps(result))
