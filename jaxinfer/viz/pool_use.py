"""An engine's pools and queue over time."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxinfer.engine.results import Stats
from jaxinfer.viz.canvas import LIMIT, add_legend, colour, faded, ink, new_picture, set_title


def plot_pool_use(history: Sequence[Stats]) -> Figure:
    """Draws how full an engine's cache was over time, and how many requests were running and waiting.

    Args:
        history: What `LLM.record` collected, or your own list of at least two `Stats` of one `LLM`, in order. The time
            includes compiling, so warm up first.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> with llm.record() as history:
        ...     completions = llm.generate("The sky is", ji.SamplingParams(max_tokens=8))
        >>> figure = ji.viz.plot_pool_use(history)
    """
    if not isinstance(history, Sequence) or len(history) < 2 or not all(isinstance(each, Stats) for each in history):
        raise ValueError("plot_pool_use takes at least two Stats, as from `with llm.record() as history:`.")
    seconds = np.array([each.seconds for each in history]) - history[0].seconds
    sizes = [{name: use.total for name, use in each.pools.items()} for each in history]
    if (np.diff(seconds) < 0).any() or any(each != sizes[0] for each in sizes):
        raise ValueError("The Stats must be those of one LLM, in the order in which they were taken.")

    figure, (*panels, queue) = new_picture([1.2] * len(sizes[0]) + [0.9], sharex=True)
    # Each reading is taken after a program, and describes the time in which that ran.
    for axes, (name, total) in zip(panels, sizes[0].items(), strict=True):
        counts = np.array([(each.pools[name].in_use, each.pools[name].cached) for each in history]).T
        areas = axes.stackplot(seconds, counts, colors=[colour(0), faded(colour(0), 0.3)], step="pre")
        pool = axes.axhline(total, color=LIMIT, linestyle="--", linewidth=1.1)
        axes.set_ylim(0, 1.08 * total)
        set_title(axes, f"Blocks of {name}")
    (running,) = queue.step(seconds, [each.num_running for each in history], color=colour(2))
    (waiting,) = queue.step(seconds, [each.num_waiting for each in history], color=colour(1))
    preempted = seconds[:-1][np.diff([each.num_preemptions for each in history]) > 0]
    (marks,) = queue.plot(preempted, np.zeros_like(preempted), "x", color=ink(), clip_on=False, in_layout=False)
    queue.set(xlim=(0, max(seconds[-1], 1e-3)), ylim=(0, max(1, queue.get_ylim()[1])))
    queue.set_xlabel("seconds", fontsize=9)
    set_title(queue, "Requests")
    for axes in (*panels, queue):
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    labels = ["in use", "idle in the prefix cache", "pool size", "running", "waiting", "preemption"]
    add_legend(figure, [*areas, pool, running, waiting, marks], labels)
    return figure
