"""Summaries and plot elements that the studies share."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

Row = dict[str, Any]


def spread(values: Iterable[float]) -> Row:
    """The runs with their mean and sample standard deviation, which is NaN for one run."""
    runs = list(values)
    sd = statistics.stdev(runs) if len(runs) > 1 else float("nan")
    return {"mean": statistics.fmean(runs), "sd": sd, "runs": runs}


def where(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def distinct(rows: Iterable[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def draw(axes: Axes, rows: Sequence[Row], x: str, y: str = "accuracy", **style: Any) -> None:
    """A line through the rows' means, with bars of one standard deviation."""
    means, sds = ([row[y][part] for row in rows] for part in ("mean", "sd"))
    style = {"marker": "o", "markersize": 3, "capsize": 2, **style}
    axes.errorbar([row[x] for row in rows], means, sds, **style)


def log_x(axes: Axes, ticks: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
