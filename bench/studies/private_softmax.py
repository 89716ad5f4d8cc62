"""Private softmax regression: smoothing, the two strategies, and the mechanisms.

The models train on five sixths of the training images and are tuned on the rest. The epsilons are
those of one run: they leave out what tuning reveals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples.support.training import DELTA, steps_per_epoch

from . import _perturbation
from . import _private_softmax as private
from ._context import Context
from ._report import Row, distinct, draw, log_x, spread, where
from ._softmax import STRATEGY_II
from ._study import Study
from .accounting import spent_epsilon

# Test accuracy by sigma and epsilon at delta 1e-5: Wang et al., PMLR 107, Table 2.
PUBLISHED = {
    0: {0.3: 81.74, 0.25: 81.45, 0.2: 78.92, 0.15: 77.03, 0.1: 73.49},
    1: {0.3: 84.21, 0.25: 83.27, 0.2: 81.56, 0.15: 79.46, 0.1: 76.29},
    2: {0.3: 84.23, 0.25: 83.65, 0.2: 82.15, 0.15: 80.77, 0.1: 76.31},
    3: {0.3: 85.11, 0.25: 82.97, 0.2: 82.22, 0.15: 80.81, 0.1: 77.13},
}


@dataclass(frozen=True)
class Settings:
    epochs: int = 20
    batch_size: int = 512
    runs: int = 5
    epsilons: tuple[float, ...] = (0.1, 0.15, 0.2, 0.25, 0.3)
    sigmas: tuple[float, ...] = (0.0, 1.0, 2.0, 3.0)
    side_sigmas: tuple[float, ...] = (0.0, 1.0, 3.0)  # for Strategy II
    mechanism_epsilons: tuple[float, ...] = (0.3, 3.0, 10.0)
    perturbation_epsilons: tuple[float, ...] = (0.3, 1.0, 3.0)
    bounds: tuple[float, ...] = (2.0, 4.0, 8.0, 16.0, 32.0)
    level_std: float = 40.0  # of the noise on the sum, whatever the bound


def run(context: Context, settings: Settings) -> dict[str, Any]:
    plan = private.Plan(settings.epochs, settings.batch_size)
    extremes = sorted({min(settings.sigmas), max(settings.sigmas)})

    def sweep(plan: private.Plan, epsilons: Sequence[float], sigmas: Sequence[float]) -> list[Row]:
        multipliers = private.noise_multipliers(context, plan, epsilons)
        cases = [
            {"epsilon": epsilon, "sigma": sigma, "noise_multiplier": z}
            for sigma in sigmas
            for epsilon, z in zip(epsilons, multipliers, strict=True)
        ]
        return private.compare(context, plan, cases, settings.runs)

    grid = sweep(plan, settings.epsilons, settings.sigmas)
    for row in grid if context.data.name == "MNIST" else ():
        row["published"] = PUBLISHED.get(row["sigma"], {}).get(row["epsilon"])
    ends = sorted({min(settings.epsilons), max(settings.epsilons)})
    return {
        "grid": grid,
        "curves": _curves(context, plan, where(grid, epsilon=ends[0]), settings.runs),
        "strategy_ii": sweep(replace(plan, strategy=STRATEGY_II), ends, settings.side_sigmas),
        "mechanisms": {
            name: sweep(replace(plan, mechanism=name), settings.mechanism_epsilons, extremes)
            for name in ("gaussian", "laplace")
        },
        "levels": _levels(context, replace(plan, strategy=STRATEGY_II), settings),
        "perturbation": _perturbation.compare(
            context,
            settings.epochs,
            settings.batch_size,
            settings.perturbation_epsilons,
            extremes,
            settings.runs,
        ),
    }


def _curves(context: Context, plan: private.Plan, rows: Sequence[Row], runs: int) -> list[Row]:
    results = private.repeat(context, plan, rows, runs, curves=True)
    curves = [{"epsilon": row["epsilon"], "sigma": row["sigma"]} for row in rows]
    for name in "train_loss", "test_loss":
        losses = np.array([result[name] for result in results])  # (runs, epochs, models)
        for index, curve in enumerate(curves):
            epochs = [spread(values) for values in losses[:, :, index].T.tolist()]
            curve[name] = {part: [epoch[part] for epoch in epochs] for part in ("mean", "sd")}
    return curves


def _levels(context: Context, plan: private.Plan, settings: Settings) -> list[Row]:
    """With the noise fixed, the proven epsilon depends on the bound and not on sigma."""
    per_epoch = steps_per_epoch(len(context.data.fit), plan.batch_size)
    shared = {"rate": 1 / per_epoch, "steps": plan.epochs * per_epoch, "delta": DELTA}
    calls = [{"noise_multiplier": settings.level_std / bound} for bound in settings.bounds]
    epsilons = context.runs("accounting", spent_epsilon, [{**shared, **call} for call in calls])
    cases = [
        {"sigma": sigma, "bound": bound, "epsilon": epsilon, **call}
        for sigma in settings.side_sigmas
        for bound, epsilon, call in zip(settings.bounds, epsilons, calls, strict=True)
    ]
    return private.compare(context, plan, cases, settings.runs)


def plot(figure: Figure, results: dict[str, Any]) -> None:
    figure.set_size_inches(12, 7)
    panels = figure.subplots(2, 3).flatten()
    sigmas = distinct(results["grid"] + results["levels"], "sigma")
    colors = {sigma: f"C{index}" for index, sigma in enumerate(sigmas)}

    def lines(axes: Axes, rows: list[Row], name: str = "", linestyle: str = "-") -> None:
        for sigma in distinct(rows, "sigma"):
            style = {"color": colors[sigma], "linestyle": linestyle}
            draw(axes, where(rows, sigma=sigma), "epsilon", label=f"{name}sigma {sigma:g}", **style)

    for axes in panels:
        axes.set(xlabel="epsilon", ylabel="test accuracy, %")
    lines(panels[0], results["grid"])
    panels[0].set_title("Strategy I")
    published = [row for row in results["grid"] if row.get("published")]
    for sigma in distinct(published, "sigma"):
        points = [(row["epsilon"], row["published"]) for row in where(published, sigma=sigma)]
        panels[0].plot(*zip(*points, strict=True), ":", color=colors[sigma])
        panels[0].set_title("Strategy I, and published (dotted)")

    _plot_curves(panels[1], results["curves"], colors)

    side = distinct(results["strategy_ii"], "sigma")
    lines(panels[2], [row for row in results["grid"] if row["sigma"] in side], "I, ")
    lines(panels[2], [row for row in results["strategy_ii"] if row["sigma"]], "II, ", "--")
    panels[2].set_title("Strategy I against II")

    for (name, rows), linestyle in zip(results["mechanisms"].items(), ("-", "--"), strict=True):
        lines(panels[3], rows, f"{name.title()}, ", linestyle)
        log_x(panels[3], distinct(rows, "epsilon"))
    panels[3].set_title("Gaussian against Laplace")

    for index, method in enumerate(distinct(results["perturbation"], "method")):
        rows = where(results["perturbation"], method=method)
        color = colors[rows[0]["sigma"]] if "sigma" in rows[0] else f"C{len(colors) + index}"
        draw(panels[4], rows, "epsilon", label=method, color=color)
        log_x(panels[4], distinct(rows, "epsilon"))
    panels[4].set(title="What is perturbed (7 x 7 pixels)", xlabel="epsilon, replacing one row")

    lines(panels[5], results["levels"])
    levels = where(results["levels"], sigma=results["levels"][0]["sigma"])
    ticks = distinct(levels, "epsilon")
    log_x(panels[5], ticks)
    panels[5].set_xticks(ticks, [f"{row['epsilon']:.2g} ({row['bound']:g})" for row in levels])
    panels[5].set(title="Strategy II at one noise level", xlabel="proven epsilon (clip bound)")
    for axes in panels:
        axes.legend(fontsize=8)


def _plot_curves(axes: Axes, curves: list[Row], colors: dict[float, str]) -> None:
    for curve in curves:
        color = colors[curve["sigma"]]
        train, test = curve["train_loss"], curve["test_loss"]
        epochs, mean, sd = np.arange(len(test["sd"])) + 1, np.array(test["mean"]), test["sd"]
        axes.plot(epochs, mean, color=color, label=f"sigma {curve['sigma']:g}")
        axes.fill_between(epochs, mean - sd, mean + sd, color=color, alpha=0.15, linewidth=0)
        axes.plot(epochs, train["mean"], "--", color=color)
    axes.xaxis.get_major_locator().set_params(integer=True)
    title = f"Test and training (dashed) loss, epsilon {curves[0]['epsilon']:g}"
    axes.set(title=title, xlabel="epoch", ylabel="cross-entropy")


STUDY = Study(
    "Private softmax regression: the published grid, strategies, mechanisms, levels",
    quick=Settings(epochs=10, batch_size=128, epsilons=(0.3, 1.0, 3.0), level_std=24.0),
    full=Settings(),
    run=run,
    plot=plot,
)
