"""The figure and the colours that all pictures share."""

import io
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from jaxinfer.core.display import readable
from jaxinfer.engine.results import Completion

WIDTH = 8.0  # inches
LABEL_CHARACTERS = 88  # that fit across a panel
LIMIT = "#c0392b"


class Picture(Figure):
    """It shows itself once in a notebook, and leaves pyplot's state and back end alone."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def new_picture(heights: list[float], **options: Any) -> tuple[Figure, list[Axes]]:
    """A column of panels of those heights, in inches."""
    figure = Picture(figsize=(WIDTH, sum(heights) + 0.55 * len(heights) + 0.4), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights, **options)[:, 0].tolist()
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure, panels


def set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10)


def add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    """Below the panels, in as many columns as fit. The figure grows by the legend's height."""
    labels = [textwrap.fill(label, LABEL_CHARACTERS) for label in labels]
    for columns in (4, 3, 2, 1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a label may be the user's, with dollar signs
            text.set_usetex(False)
        box = legend.get_window_extent()
        if box.width < figure.bbox.width or columns == 1:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)


def colour(index: int) -> Any:
    return matplotlib.colormaps["tab10"](index % 10)


def faded(shade: Any, strength: float) -> str:
    """Mixed with the theme's background. It is opaque, so that shapes which overlap do not darken."""
    background = matplotlib.rcParams["axes.facecolor"]
    behind = (1, 1, 1) if background == "none" else to_rgb(background)
    return to_hex(tuple(strength * np.array(to_rgb(shade)) + (1 - strength) * np.array(behind)))


def ink() -> str:
    return faded(matplotlib.rcParams["text.color"], 0.8)


def from_llm(source: Any) -> bool:
    """Whether it is a `Completion` or a list of them, which only `show_drafts` can show."""
    return any(isinstance(each, Completion) for each in (source if isinstance(source, list | tuple) else [source]))


def on_host(name: str, array: Any, ndim: int) -> np.ndarray:
    if not readable(array, ndim=ndim):
        raise ValueError(f"{name} must be an array with {ndim} axes that can be read: not under jit, and not donated.")
    return np.asarray(array)
