"""The private tanh CNN with no smoothing, in flat rings, and over its spatial axes only."""

from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from . import _cnn
from ._context import Context
from ._report import distinct, where
from ._study import Study
from ._tuning import tune_and_test

Case = tuple[float, str]  # an epsilon and a smoothing


@dataclass(frozen=True)
class Settings:
    epsilons: tuple[float, ...] = (0.3, 1.0)
    sigma: float = 1.0
    epochs: int = 40
    batch_size: int = 2048
    runs: int = 3


def run(context: Context, settings: Settings) -> dict[str, Any]:
    shared = {"epochs": settings.epochs, "batch_size": settings.batch_size}
    options = {
        "none": {"sigma": 0.0},
        "flat ring": {"sigma": settings.sigma},
        "spatial axes": {"sigma": settings.sigma, "spatial": True},
    }

    def accuracies(trials: list[tuple[Case, float]], run: int | None) -> list[float]:
        calls = [
            {**shared, **options[smoothing], "epsilon": epsilon, "lr": lr, "run": run}
            for (epsilon, smoothing), lr in trials
        ]
        label = "tuning" if run is None else f"run {run + 1}"
        return [result["accuracy"] for result in context.runs(label, _cnn.train, calls)]

    guesses = {
        (epsilon, smoothing): epsilon * (4 if smoothing == "none" else 8)
        for epsilon in settings.epsilons
        for smoothing in options
    }
    rows = [
        {"epsilon": epsilon, "smoothing": smoothing, **row}
        for (epsilon, smoothing), row in tune_and_test(accuracies, guesses, settings.runs).items()
    ]
    return {"data": context.data.name, "rows": rows}


def plot(figure: Figure, results: dict[str, Any]) -> None:
    epsilons = distinct(results["rows"], "epsilon")
    panels = figure.subplots(1, len(epsilons), squeeze=False)[0]
    for axes, epsilon in zip(panels, epsilons, strict=True):
        for row in where(results["rows"], epsilon=epsilon):
            accuracy = row["accuracy"]
            axes.errorbar(row["smoothing"], accuracy["mean"], accuracy["sd"], fmt="o", capsize=2)
        axes.margins(x=0.2)
        axes.set(title=f"epsilon {epsilon:g}", xlabel="smoothing")
    panels[0].set_ylabel(f"test accuracy on {results['data']}, %")


STUDY = Study(
    "The private tanh CNN with no smoothing, flat rings, and its spatial axes only",
    quick=Settings(epsilons=(3.0,), epochs=5, batch_size=256, runs=2),
    full=Settings(),
    run=run,
    plot=plot,
)
