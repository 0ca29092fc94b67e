"""How often the first, second and later drafts of a step were accepted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxinfer.api.llm import LLM
from jaxinfer.decoding.outputs import GenerateOutput
from jaxinfer.engine.results import Stats
from jaxinfer.viz.canvas import LABEL_CHARACTERS, add_legend, colour, from_llm, new_picture, on_host, set_title

Counted = GenerateOutput | Stats | LLM


def plot_acceptance(source: Counted | Mapping[str, Counted]) -> Figure:
    """Draws how often the first, second and later drafts of a step were accepted, in speculative decoding.

    Args:
        source: A `GenerateOutput`, an `LLM` or its `Stats`. A dict of several, by name, puts them side by side.

    Returns:
        A matplotlib `Figure`.

    Raises:
        ValueError: The source ran without `num_speculative_tokens`.

    Example:
        >>> prompts = [tokenizer.encode("ha ha ha")]
        >>> out = ji.generate(model, prompts, None, jax.random.key(0), num_speculative_tokens=2)
        >>> figure = ji.viz.plot_acceptance(out)
    """
    named = source if isinstance(source, Mapping) else {"": source}
    if not named:
        raise ValueError("plot_acceptance got an empty dict.")
    figure, (axes,) = new_picture([2.2])
    width, series = 0.8 / len(named), []
    counts = [_by_position(each) for each in named.values()]
    room = int(width * LABEL_CHARACTERS / max(len(drafted) for drafted, _ in counts))
    for index, (drafted, accepted) in enumerate(counts):
        centres = np.arange(1, len(drafted) + 1) + (index - (len(named) - 1) / 2) * width
        series.append(axes.bar(centres, accepted / np.maximum(drafted, 1), width, color=colour(index), alpha=0.8))
        axes.bar_label(series[-1], _labels(drafted, accepted, room), fontsize=8)
    axes.set_xticks(range(1, max(map(len, series)) + 1))
    axes.set_xlabel("position of the draft in its step", fontsize=9)
    axes.set(ylim=(0, 1.16), yticks=np.linspace(0, 1, 5))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    set_title(axes, "Drafts accepted")
    if isinstance(source, Mapping):
        add_legend(figure, series, list(map(str, named)))
    return figure


def _labels(drafted: np.ndarray, accepted: np.ndarray, room: int) -> list[str]:
    """The fullest form whose lines have at most `room` characters."""
    for form in ("{0} of {1}", "{0}\nof {1}", "{2:.0%}"):
        labels = [form.format(hits, total, hits / max(total, 1)) for hits, total in zip(accepted, drafted, strict=True)]
        if all(len(line) <= room for label in labels for line in label.splitlines()):
            return labels
    return [""] * len(drafted)


def _by_position(source: Any) -> tuple[np.ndarray, np.ndarray]:
    source = source.stats() if isinstance(source, LLM) else source
    if isinstance(source, Stats):
        drafted, accepted = np.array(source.drafted_by_position), np.array(source.accepted_by_position)
    elif isinstance(source, GenerateOutput):
        drafted = on_host("drafted_by_position", source.drafted_by_position, 2).sum(axis=0)
        accepted = on_host("accepted_by_position", source.accepted_by_position, 2).sum(axis=0)
    elif from_llm(source):
        raise ValueError("An LLM's results have no counts by position. Pass the LLM itself, or its stats().")
    else:
        raise ValueError(f"plot_acceptance takes a GenerateOutput, an LLM or its Stats, not a {type(source).__name__}.")
    if not len(drafted):
        raise ValueError("Nothing was drafted. Generate with num_speculative_tokens of 1 or more.")
    return drafted, accepted
