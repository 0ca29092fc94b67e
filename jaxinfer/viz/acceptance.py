"""How often the first, second and later drafts of a step were accepted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxinfer.decoding.outputs import GenerateOutput
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.results import Stats
from jaxinfer.viz.canvas import add_legend, colour, new_picture, on_host, set_title

Counted = GenerateOutput | Stats | LLM


def plot_acceptance(source: Counted | Mapping[str, Counted]) -> Figure:
    """Accepted drafts over those offered, by position. A dict of several, by name, puts them side by side."""
    named = source if isinstance(source, Mapping) else {"": source}
    if not named:
        raise ValueError("plot_acceptance got an empty dict.")
    figure, (axes,) = new_picture([2.2])
    width, series = 0.8 / len(named), []
    for index, (drafted, accepted) in enumerate(map(_by_position, named.values())):
        centres = np.arange(1, len(drafted) + 1) + (index - (len(named) - 1) / 2) * width
        series.append(axes.bar(centres, accepted / np.maximum(drafted, 1), width, color=colour(index), alpha=0.8))
        separator = " of " if len(named) * len(drafted) <= 8 else "\nof "
        axes.bar_label(series[-1], [f"{a}{separator}{d}" for a, d in zip(accepted, drafted, strict=True)], fontsize=8)
    axes.set_xticks(range(1, max(map(len, series)) + 1))
    axes.set_xlabel("position of the draft in its step", fontsize=9)
    axes.set(ylim=(0, 1.16), yticks=np.linspace(0, 1, 5))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    set_title(axes, "Drafts accepted")
    if isinstance(source, Mapping):
        add_legend(figure, series, list(map(str, named)))
    return figure


def _by_position(source: Any) -> tuple[np.ndarray, np.ndarray]:
    source = source.stats() if isinstance(source, LLM) else source
    if isinstance(source, Stats):
        drafted, accepted = np.array(source.drafted_by_position), np.array(source.accepted_by_position)
    elif isinstance(source, GenerateOutput):
        drafted = on_host("drafted_by_position", source.drafted_by_position, 2).sum(axis=0)
        accepted = on_host("accepted_by_position", source.accepted_by_position, 2).sum(axis=0)
    else:
        raise ValueError(f"plot_acceptance takes a GenerateOutput, an LLM or its Stats, not a {type(source).__name__}.")
    if not len(drafted):
        raise ValueError("Nothing was drafted. Generate with num_speculative_tokens of 1 or more.")
    return drafted, accepted
