"""A completion's text, with the accepted drafts marked."""

import dataclasses
import itertools
from typing import Any, NamedTuple
from xml.etree.ElementTree import SubElement

from jaxinfer.core import display
from jaxinfer.core.quoting import harmless, quoted
from jaxinfer.core.validation import is_integer
from jaxinfer.decoding.outputs import GenerateOutput
from jaxinfer.engine.results import Completion
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.tokenizer import Tokenizer, check_tokenizer
from jaxinfer.viz.canvas import on_host

_ACCEPTED = "background:#2ca02c55;border-bottom:2px solid #2ca02c"  # underlined too, for those who cannot see green


class Run(NamedTuple):
    text: str
    accepted: bool


@dataclasses.dataclass(frozen=True, repr=False)
class DraftText:
    """Green in a notebook, and in brackets elsewhere."""

    runs: tuple[Run, ...]
    summary: str

    def __repr__(self) -> str:
        marked = "".join(f"[{text}]" if accepted else text for text, accepted in self.runs)
        return harmless(marked)

    def _repr_html_(self) -> str:
        body = display.text_element()
        for text, accepted in self.runs:
            SubElement(body, "span", {"style": _ACCEPTED} if accepted else {}).text = text
        return display.card(self.summary, {}, body)


def show_drafts(output: Completion | GenerateOutput, tokenizer: Tokenizer, *, row: int = 0) -> DraftText:
    """Shows a completion's text with the accepted drafts of speculative decoding marked.

    A character that is made of several tokens is marked as the last of them is.

    Args:
        output: One `Completion`, or a `GenerateOutput`.
        tokenizer: The model's `Tokenizer`.
        row: Which row of a `GenerateOutput` to show.

    Returns:
        An object that shows the accepted drafts in green in a notebook, and in brackets when it is printed.

    Example:
        >>> prompts = [tokenizer.encode("ha ha ha")]
        >>> out = ji.generate(model, prompts, None, jax.random.key(0), num_speculative_tokens=2)
        >>> marked = str(ji.viz.show_drafts(out, tokenizer))
    """
    check_tokenizer(tokenizer)
    prompt, tokens, mask, whole = _read(output, tokenizer, row)
    detokenizer, runs, shown, used = Detokenizer.after(prompt, tokenizer, ()), [], 0, 0
    for accepted, flags in itertools.groupby(mask):
        count = len(list(flags))
        detokenizer, used = detokenizer.feed(tokens[used : used + count]), used + count
        end = len(whole) if used == len(tokens) else len(detokenizer.certain_text)
        if whole[shown:end]:
            runs.append(Run(whole[shown:end], accepted))
        shown = max(shown, end)
    return DraftText(tuple(runs), f"{sum(mask)} of {len(mask)} tokens were accepted drafts")


def _read(output: Any, tokenizer: Tokenizer, row: int) -> tuple[list[int], list[int], list[bool], str]:
    """The prompt, the new tokens, which of them were drafts, and their text without the stop."""
    if isinstance(output, list):
        raise ValueError("show_drafts takes one Completion, such as answers[0], not a list.")
    if not isinstance(output, Completion | GenerateOutput):
        raise ValueError(f"show_drafts takes one Completion or a GenerateOutput, not a {type(output).__name__}.")
    num_rows = 1 if isinstance(output, Completion) else len(on_host("tokens", output.tokens, 2))
    if not is_integer(row) or not 0 <= row < num_rows:
        raise ValueError(f"row={quoted(row)} is not one of this output's {num_rows} rows.")
    if isinstance(output, Completion):
        prompt, tokens, mask = output.prompt_token_ids, output.token_ids, output.accepted_mask
        text, stopped = output.text, output.finish_reason == "stop"
    else:
        length, start = int(output.lengths[row]), int(output.completion_mask[row].argmax())
        prompt, tokens = output.sequences[row].tolist()[:start], output.tokens[row].tolist()[:length]
        mask, text, stopped = output.accepted_mask[row].tolist()[:length], None, bool(output.stopped[row])
    if text is None:
        text = Detokenizer.after(prompt, tokenizer, ()).feed(tokens[: len(tokens) - stopped]).final_text
    return prompt, tokens, mask or [False] * len(tokens), text
