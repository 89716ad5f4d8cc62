"""How well the linearized network fits a sample within a ball, by the radius and the width."""

from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

from matplotlib.figure import Figure

from lsops import ntk

from . import _ntk_tasks as ntk_tasks
from ._context import Context
from ._ntk_plots import draw_spread, log_axes
from ._report import distinct, spread, where
from ._study import Study


@dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = tuple(ntk_tasks.TASKS)
    runs: int = 5
    n: int = 1000
    features: int = 784
    depth: int = 4  # five weight matrices
    widths: tuple[int, ...] = (16, 64, 256, 1024)
    radii: tuple[float, ...] = (1.0, 3.0, 10.0, 30.0)
    steps: int = 500


def fit_once(
    context: Context,
    *,
    task: str,
    n: int,
    features: int,
    depth: int,
    width: int,
    radius: float,
    steps: int,
    run: int,
) -> dict[str, float]:
    train = ntk_tasks.draw(context, task, n=n, features=features, run=run).train
    least = ntk.least_loss(
        ntk_tasks.network(context, features, width, depth, run),
        train.x,
        train.y,
        radius=radius,
        steps=steps,
    )
    return {"loss": least.loss, "lower_bound": least.lower_bound}


def run(context: Context, s: Settings) -> dict[str, Any]:
    fixed = {name: getattr(s, name) for name in ("n", "features", "depth", "steps")}
    rows = []
    for task, radius, width in product(s.tasks, s.radii, s.widths):
        cell = {"task": task, "radius": radius, "width": width}
        calls = [{**cell, **fixed, "run": run} for run in range(s.runs)]
        found = context.runs(f"{task}, R={radius:g} m={width}", fit_once, calls)
        gap = max(one["loss"] - one["lower_bound"] for one in found)
        rows.append({**cell, "gap": gap, **spread([one["loss"] for one in found])})
    return {"rows": rows}


def plot(figure: Figure, results: dict[str, Any]) -> None:
    tasks = distinct(results["rows"], "task")
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, task in zip(panels, tasks, strict=True):
        rows = where(results["rows"], task=task)
        for radius, group in groupby(rows, key=lambda row: row["radius"]):
            curve = list(group)
            widths = [row["width"] for row in curve]
            draw_spread(axes, widths, curve, label=f"R = {radius:g}")
        log_axes(axes, widths)
        axes.set(title=ntk_tasks.TASKS[task], xlabel="width m")
        axes.set(yscale="linear", ylabel="least loss in the ball")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")


STUDY = Study(
    "The least loss of a linearized five-layer network, by radius and width",
    quick=Settings(runs=3, n=320, widths=(16, 64, 256)),
    full=Settings(),
    run=run,
    plot=plot,
)
