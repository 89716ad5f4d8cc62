"""Excess risk along one axis, for three methods, beside the predicted trend."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lsops import ntk

from . import _ntk_tasks as ntk_tasks
from ._context import Context
from ._report import spread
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


def slope(along: Sequence[float], values: Sequence[float]) -> float:
    """The exponent of the best power law; NaN where there is none."""
    if len(set(along)) < 2 or not all(0 < value < math.inf for value in values):
        return math.nan
    return float(np.polyfit(np.log(along), np.log(values), 1)[0])
