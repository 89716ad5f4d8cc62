"""Excess risk along one axis, for three methods, beside the predicted trend."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from lsops import ntk

from . import ntk_tasks
from ._context import Context
from ._tuning import tune

METHODS = ("SGD", "DP-SGD", "DP-LSSGD")
_FIRST_RATES = {"SGD": 8.0, "DP-SGD": 4.0, "DP-LSSGD": 8.0}


@dataclass(frozen=True)
class Training:
    """The settings that every sweep has."""

    tasks: tuple[str, ...] = tuple(ntk_tasks.TASKS)
    runs: int = 5
    epsilon: float = 1.0
    delta: float = 1e-5
    radius: float = 10.0
    clip: float = 0.5
    sigma: float = 1.0


@dataclass(frozen=True)
class Cell:
    n: int
    width: int
    steps: int
    depth: int
    features: int
    batch_size: int

    def vary(self, axis: str, values: Sequence[int], title: str) -> "Sweep":
        return Sweep(title, axis, [dataclasses.replace(self, **{axis: value}) for value in values])


@dataclass(frozen=True)
class Sweep:
    title: str
    axis: str  # the field of Cell that is plotted
    cells: Sequence[Cell]


def train_once(
    context: Context,
    *,
    task: str,
    cell: Cell,
    method: str,
    lr: float,
    run: int,
    epsilon: float,
    delta: float,
    radius: float,
    clip: float,
    sigma: float,
) -> dict[str, float]:
    data = ntk_tasks.draw(context, task, n=cell.n, features=cell.features, run=run)
    start = ntk_tasks.network(context, cell.features, cell.width, cell.depth, run)
    shared: dict[str, Any] = {
        "radius": radius,
        "steps": cell.steps,
        "batch_size": cell.batch_size,
        "lr": lr,
        "seed": context.seed_for("ntk training", run),
    }
    if method == "SGD":
        result = ntk.projected_sgd(start, data.train.x, data.train.y, **shared)
    else:
        result = ntk.projected_dp_sgd(
            start,
            data.train.x,
            data.train.y,
            epsilon=epsilon,
            delta=delta,
            max_grad_norm=clip,
            sigma=sigma if method == "DP-LSSGD" else 0.0,
            **shared,
        )
    return {
        "validation": data.validation.risk(result.model),
        "test": data.test.risk(result.model),
        "epsilon": result.epsilon,
    }


def measure(context: Context, training: Training, sweeps: Sequence[Sweep]) -> dict[str, Any]:
    return {
        "sweeps": [
            _sweep(context, training, task, sweep) for task in training.tasks for sweep in sweeps
        ]
    }


def _sweep(context: Context, training: Training, task: str, sweep: Sweep) -> dict[str, Any]:
    rows = []
    rates = _FIRST_RATES
    for cell in sweep.cells:
        row = _cell(context, training, task, cell, rates)
        rates = {method: row[method]["lr"] for method in METHODS}
        rows.append(row)
    along = [row["cell"][sweep.axis] for row in rows]
    curves = {method: [row[method]["mean"] for row in rows] for method in METHODS}
    curves |= {key: [row[key] for row in rows] for key in ("cost", "noise_order")}
    slopes = {name: slope(along, values) for name, values in curves.items()}
    return {"task": task, "title": sweep.title, "axis": sweep.axis, "slopes": slopes, "rows": rows}


def _cell(
    context: Context, training: Training, task: str, cell: Cell, guesses: dict[str, float]
) -> dict[str, Any]:
    """Each method's rate is chosen by the first run's validation loss."""
    fixed = {
        name: getattr(training, name) for name in ("epsilon", "delta", "radius", "clip", "sigma")
    }
    label = f"{task}, n={cell.n} m={cell.width} T={cell.steps} L={cell.depth} d={cell.features}"

    def train(trials: list[tuple[str, float]], runs: int) -> list[dict[str, float]]:
        calls = [
            {"task": task, "cell": cell, "method": method, "lr": lr, "run": run, **fixed}
            for method, lr in trials
            for run in range(runs)
        ]
        return context.runs(label, train_once, calls)

    tuned = tune(lambda trials: [-found["validation"] for found in train(trials, 1)], guesses)
    row: dict[str, Any] = {"cell": dataclasses.asdict(cell)}
    for method, choice in tuned.items():
        found = train([(method, choice["best"])], training.runs)
        risks = [one["test"] for one in found]
        row[method] = {
            "lr": choice["best"],
            "interior": choice["interior"],
            "epsilon": max(one["epsilon"] for one in found),
            **spread(risks),
        }
    row["cost"] = row["DP-SGD"]["mean"] - row["SGD"]["mean"]
    row["noise_order"] = ntk.noise_order(
        n=cell.n,
        width=cell.width,
        steps=cell.steps,
        depth=cell.depth,
        in_features=cell.features,
        radius=training.radius,
        epsilon=training.epsilon,
        delta=training.delta,
    )
    return row


def spread(values: Sequence[float]) -> dict[str, Any]:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
    return {"mean": float(np.mean(values)), "std": deviation, "runs": list(values)}


def slope(along: Sequence[float], values: Sequence[float]) -> float:
    """The exponent of the best power law; NaN where there is none."""
    if len(set(along)) < 2 or not all(0 < value < math.inf for value in values):
        return math.nan
    return float(np.polyfit(np.log(along), np.log(values), 1)[0])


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
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(along, [f"{value:g}" for value in along])
    axes.xaxis.set_minor_locator(NullLocator())
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high > 50 * low else (1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_locator(NullLocator())
