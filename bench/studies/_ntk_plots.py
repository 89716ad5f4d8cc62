"""The plots of the NTK studies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from . import _ntk_tasks as ntk_tasks
from ._ntk_sweeps import METHODS
from ._report import log_x

_AXES = {
    "n": "samples n",
    "width": "width m",
    "steps": "steps T",
    "depth": "depth L",
    "features": "input dimension d",
}


def plot(figure: Figure, results: dict[str, Any]) -> None:
    """A column for each task, and a row for each sweep."""
    sweeps = results["sweeps"]
    tasks = len({sweep["task"] for sweep in sweeps})
    figure.set_size_inches(9, 1 + 2.2 * len(sweeps) / tasks)
    panels = figure.subplots(len(sweeps) // tasks, tasks, squeeze=False).T.flatten()
    for axes, sweep in zip(panels, sweeps, strict=True):
        _panel(axes, sweep)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)


def _panel(axes: Axes, sweep: dict[str, Any]) -> None:
    rows = sweep["rows"]
    along = [row["cell"][sweep["axis"]] for row in rows]
    for method in METHODS:
        draw_spread(axes, along, [row[method] for row in rows], label=method)
    cost = np.array([row["cost"] if row["cost"] > 1e-3 else math.nan for row in rows])
    axes.plot(along, cost, "k:", marker=".", label="cost: DP-SGD less SGD")
    log_axes(axes, along)
    axes.set_ylim(axes.get_ylim())  # the prediction may leave the frame
    order = np.array([row["noise_order"] for row in rows])
    if np.isfinite(cost).any():
        order *= np.exp(np.nanmean(np.log(cost / order)))
    axes.plot(along, order, "--", color="grey", label="predicted cost, scaled")
    title = f"{ntk_tasks.TASKS[sweep['task']]}: {sweep['title']}"
    axes.set(xlabel=_AXES[sweep["axis"]], ylabel="excess risk")
    axes.set_title(title, fontsize="medium")


def draw_spread(
    axes: Axes, along: Sequence[float], spreads: Sequence[dict[str, Any]], **style: Any
) -> None:
    """Means, with bars from the best run to the worst."""
    means = [one["mean"] for one in spreads]
    bars = [[abs(end(one["runs"]) - one["mean"]) for one in spreads] for end in (min, max)]
    axes.errorbar(along, means, bars, marker="o", markersize=3, capsize=2, **style)


def log_axes(axes: Axes, along: Sequence[float]) -> None:
    log_x(axes, along)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high > 50 * low else (1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_locator(NullLocator())
