"""The experts' load, beside what the dispatch buffers can take."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxinfer.core.limits import MAX_MESH_AXIS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count, is_integer
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.parallel.experts import CAPACITY, capacity_for, experts_per_rank
from jaxinfer.parallel.mesh import mesh_shape
from jaxinfer.viz.canvas import LABEL_CHARACTERS, LIMIT, colour, from_llm, new_picture, on_host, set_title

MAX_HEADROOM = 6  # a capacity of more times the tallest bar would flatten the bars


def plot_experts(
    load: Any,
    model: Model | None = None,
    *,
    ep: int | None = None,
    top_k: int | None = None,
    max_dispatch_tokens_per_rank: int | None = None,
    num_dispatches: int | None = None,
    layer: int | None = None,
) -> Figure:
    """Draws the tokens that each expert and each rank received in one layer, against the capacity of the buffers.

    Args:
        load: A `GenerateOutput` or a `StepOutput`, or counts like their `tokens_per_expert` for the experts of all
            ranks.
        model: The `Model` that gave this load, which supplies `ep` and `top_k`.
        ep: The number of ranks that the experts are split over. The default is the model's, or else 1.
        top_k: The number of experts for each token. It is needed if there is no `model`.
        max_dispatch_tokens_per_rank: The most tokens that a rank sends in one dispatch. The default is the least that
            could carry the load.
        num_dispatches: How many dispatches the capacity is drawn for. An output's load is summed over its steps, so the
            default is the fewest that could have carried it. 1 shows whether a single one would overflow.
        layer: Which of the layers with experts to draw. The default is that with the busiest expert.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> figure = ji.viz.plot_experts([12, 3, 0, 9], ep=2, top_k=2)
    """
    counts = _counts(load)
    ranks, top_k = _routing(model, ep, top_k)
    local = experts_per_rank(counts.shape[1], ranks)
    if layer is None:
        layer = int(counts.max(axis=1).argmax())
    if not is_integer(layer) or not 0 <= layer < len(counts):
        raise ValueError(f"layer={quoted(layer)} must be from 0 to {len(counts) - 1}, among the MoE layers.")
    if top_k > counts.shape[1]:
        raise ValueError(f"top_k={top_k} is more than the {counts.shape[1]} experts.")
    per_expert = counts[layer]
    tokens = max(1, -(-int(per_expert.sum()) // top_k), int(per_expert.max()))
    given = max_dispatch_tokens_per_rank
    dispatches = 1 if num_dispatches is None else check_count("num_dispatches", num_dispatches)
    capacity = capacity_for(tokens, ranks * dispatches) if given is None else check_count(CAPACITY, given)
    if num_dispatches is None:
        dispatches = -(-tokens // (ranks * capacity))
    limit = dispatches * ranks * capacity
    each_dispatch = f"{_counted(ranks, 'rank')} x {_counted(capacity, 'token')}"
    factors = f"{dispatches} dispatches of " * (dispatches > 1) + each_dispatch

    figure, (by_expert, by_rank) = new_picture([1.7, 1.4])
    _draw_bars(by_expert, "expert", per_expert, np.arange(len(per_expert)) // local, limit, factors)
    choices = min(top_k, local)  # that one token can make on one rank
    per_rank = per_expert.reshape(ranks, local).sum(axis=1)
    rank_factors = f"{factors} x {_counted(choices, 'choice')}"
    _draw_bars(by_rank, "rank", per_rank, np.arange(ranks), limit * choices, rank_factors)
    set_title(by_expert, "Tokens for each expert" + f", in MoE layer {layer}" * (len(counts) > 1))
    set_title(by_rank, "Rows for each rank's experts")
    return figure


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _counts(load: Any) -> np.ndarray:
    accepted = "plot_experts takes a GenerateOutput, a StepOutput or their tokens_per_expert"
    if from_llm(load):
        raise ValueError(f"{accepted}. An LLM's results have no load: use ji.generate or ji.prefill.")
    given = getattr(load, "tokens_per_expert", load)
    given = np.asarray(given) if isinstance(given, list | tuple) else given
    if not hasattr(given, "shape"):
        raise ValueError(f"{accepted}, not a {type(load).__name__}.")
    counts = np.atleast_2d(on_host("tokens_per_expert", given, 1 if given.ndim == 1 else 2))
    if not counts.size:
        raise ValueError("tokens_per_expert is empty: this model has no experts.")
    if counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ValueError("tokens_per_expert must be counts: integers of at least 0.")
    return counts


def _routing(model: Model | None, ep: int | None, top_k: int | None) -> tuple[int, int]:
    if model is not None:
        check_model(model)
        ep = mesh_shape(model.mesh).ep if ep is None else ep
        top_k = model.config.mixtures[0].top_k if top_k is None and model.config.mixtures else top_k
    if top_k is None:
        raise ValueError("plot_experts needs the MoE model that gave this load, or else top_k.")
    return check_count("ep", 1 if ep is None else ep, maximum=MAX_MESH_AXIS), check_count("top_k", top_k)


def _draw_bars(axes: Axes, name: str, counts: np.ndarray, ranks: np.ndarray, limit: int, factors: str) -> None:
    few = len(counts) <= 64  # with more, gaps of less than a pixel would show as false stripes
    bars = axes.bar(range(len(counts)), counts, 0.8 if few else 1, color=[colour(rank) for rank in ranks], alpha=0.8)
    if len(counts) * (len(str(counts.max())) + 1) <= LABEL_CHARACTERS:
        axes.bar_label(bars, fontsize=8)
    axes.axhline(limit, color=LIMIT, linestyle="--", linewidth=1.1)
    off_scale = limit > MAX_HEADROOM * counts.max() > 0
    label = f"capacity {limit:,}{', off the scale' * bool(off_scale)}: {factors}"
    axes.text(1, 1, label, transform=axes.transAxes, ha="right", va="top", color=LIMIT, fontsize=8)
    axes.set_ylim(0, 1.32 * max(0 if off_scale else limit, counts.max()))
    axes.set_xlim(-0.6, len(counts) - 0.4)
    axes.set_xlabel(name, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
