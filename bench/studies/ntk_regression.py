"""Kernel regression with the NTK against the trained network, on small samples.

The network starts from random outputs, which training never removes off the sample. Regression
with the empirical kernel starts from the same outputs, so it predicts that very network. With the
infinite-width kernel it starts from zero, which is the mean over networks.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from lsops import ntk

from . import _ntk_tasks as ntk_tasks
from ._context import Context
from ._ntk_plots import draw_spread, log_axes
from ._ntk_sweeps import Cell
from ._report import distinct, spread, where
from ._study import Study
from ._tuning import tune

_PREDICTORS = ("network, tuned rate", "network", "empirical kernel", "infinite-width kernel")


@dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = tuple(ntk_tasks.TASKS)
    runs: int = 5
    features: int = 196
    depth: int = 2
    sizes: tuple[int, ...] = (10, 20, 40, 80, 160)
    widths: tuple[int, ...] = (32, 128, 512)
    steps: int = 200


def _start(context: Context, task: str, cell: Cell, run: int) -> tuple[ntk_tasks.Task, nn.Module]:
    data = ntk_tasks.draw(context, task, n=cell.n, features=cell.features, run=run)
    return data, ntk_tasks.network(context, cell.features, cell.width, cell.depth, run)


def _descend(start: nn.Module, train: ntk_tasks.Sample, cell: Cell, lr: float) -> nn.Module:
    """In a ball that only a diverging run reaches."""
    options: dict[str, Any] = {"steps": cell.steps, "batch_size": cell.batch_size, "lr": lr}
    return ntk.projected_sgd(
        start, train.x, train.y, radius=1e3, output="last", seed=0, **options
    ).model


def train_once(context: Context, *, task: str, cell: Cell, lr: float, run: int) -> dict[str, float]:
    data, start = _start(context, task, cell, run)
    trained = _descend(start, data.train, cell, lr)
    return {"validation": data.validation.risk(trained), "test": data.test.risk(trained)}


@torch.no_grad()
def compare_once(context: Context, *, task: str, cell: Cell, run: int) -> dict[str, float]:
    """The network's rate is half of the largest at which its linearization is stable."""
    data, start = _start(context, task, cell, run)
    x, y, test = data.train.x, data.train.y, data.test
    kernel, cross = ntk.empirical_kernel(start, x), ntk.empirical_kernel(start, test.x, x)
    values, vectors = torch.linalg.eigh(kernel)
    by_network = _descend(start, data.train, cell, lr=cell.n / float(values[-1]))(test.x)

    wanted = y - start(x)
    # The part of it that as many steps on the linearization would have fitted.
    reached = vectors @ ((1 - (1 - values / values[-1]) ** cell.steps) * (wanted @ vectors))
    by_kernel, stopped = (
        start(test.x) + ntk.kernel_regression(kernel, target, cross) for target in (wanted, reached)
    )
    limit = partial(ntk.infinite_width_kernel, depth=cell.depth)
    by_limit = ntk.kernel_regression(limit(x), y, limit(test.x, x))
    return {
        "network": test.loss(by_network),
        "empirical kernel": test.loss(by_kernel),
        "infinite-width kernel": test.loss(by_limit),
        "difference": float((by_network - stopped).square().mean().sqrt()),
    }


def _tuned(context: Context, task: str, cell: Cell, runs: int) -> dict[str, Any]:
    def train(trials: list[tuple[float, int]]) -> list[dict[str, float]]:
        calls = [{"task": task, "cell": cell, "lr": lr, "run": run} for lr, run in trials]
        return context.runs(f"{task}, m={cell.width} n={cell.n}, tuned", train_once, calls)

    choice = tune(
        lambda trials: [-one["validation"] for one in train([(lr, 0) for _, lr in trials])],
        {"network": 4.0},
    )["network"]
    risks = [one["test"] for one in train([(choice["best"], run) for run in range(runs)])]
    return {"lr": choice["best"], "interior": choice["interior"], **spread(risks)}


def run(context: Context, s: Settings) -> dict[str, Any]:
    rows = []
    for task, width, n in product(s.tasks, s.widths, s.sizes):
        cell = Cell(n, width, s.steps, s.depth, s.features, batch_size=n)
        calls = [{"task": task, "cell": cell, "run": run} for run in range(s.runs)]
        found = context.runs(f"{task}, m={width} n={n}", compare_once, calls)
        row = {key: spread([one[key] for one in found]) for key in found[0]}
        if width == max(s.widths):
            row["network, tuned rate"] = _tuned(context, task, cell, s.runs)
        rows.append({"task": task, "width": width, "n": n, **row})
    return {"rows": rows}


def plot(figure: Figure, results: dict[str, Any]) -> None:
    tasks = distinct(results["rows"], "task")
    widths = sorted({row["width"] for row in results["rows"]})
    figure.set_size_inches(9, 5.6)
    for (top, bottom), task in zip(
        figure.subplots(2, len(tasks), squeeze=False).T, tasks, strict=True
    ):
        for index, width in enumerate(widths):
            rows = where(results["rows"], task=task, width=width)
            sizes = [row["n"] for row in rows]
            differences = [row["difference"] for row in rows]
            draw_spread(bottom, sizes, differences, label=f"m = {width}", color=f"C{4 + index}")
        for predictor in _PREDICTORS:
            draw_spread(top, sizes, [row[predictor] for row in rows], label=predictor)
        top.set(title=f"{ntk_tasks.TASKS[task]}, m = {widths[-1]}", ylabel="excess risk")
        bottom.set(xlabel="samples n", ylabel="RMS of network less its\nlinearization")
        for axes in top, bottom:
            log_axes(axes, sizes)
            axes.legend(fontsize="small")


STUDY = Study(
    "Kernel regression with the NTK against the trained network, on small samples",
    quick=Settings(runs=3, sizes=(10, 40, 160), widths=(32, 128)),
    full=Settings(),
    run=run,
    plot=plot,
)
