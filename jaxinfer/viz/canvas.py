"""The figure and the colours that all pictures share."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxinfer.display import readable

WIDTH = 8.0  # inches
LABEL_CHARACTERS = 88  # that fit across a panel
INK, LIMIT = "#333333", "#c0392b"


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
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a label may be the user's, with dollar signs
        text.set_usetex(False)


def colour(index: int) -> Any:
    return matplotlib.colormaps["tab10"](index % 10)


def on_host(name: str, array: Any, ndim: int) -> np.ndarray:
    if not readable(array, ndim=ndim):
        raise ValueError(f"{name} must be an array with {ndim} axes that can be read: not under jit, and not donated.")
    return np.asarray(array)
