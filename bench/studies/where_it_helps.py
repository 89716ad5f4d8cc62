"""DP-SGD, DP-Adam and their smoothed forms at one budget, by model. Run it on each data set."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure

from examples.support import models
from examples.support.training import accuracy, train_private

from . import _private_softmax as private
from ._context import Context
from ._report import Row, distinct, draw, where
from ._study import Study
from ._tuning import tune_and_test

OPTIMIZERS = ("SGD", "Adam")


@dataclass(frozen=True)
class Settings:
    models: tuple[str, ...] = ("softmax", "cnn")
    sigmas: tuple[float, ...] = (0.0, 1.0, 3.0)
    batch_size: int = 512
    epsilons: tuple[float, ...] = (0.1, 0.3)
    epochs: int = 20
    runs: int = 5
    cnn_epsilon: float = 0.3
    cnn_epochs: int = 15
    cnn_runs: int = 5


def run(context: Context, settings: Settings) -> dict[str, Any]:
    parts = {"softmax": _softmax, "cnn": _cnn}
    if not set(settings.models) <= set(parts):
        raise ValueError(f"models must be among {', '.join(parts)}, got {settings.models}")
    rows = [row for model in settings.models for row in parts[model](context, settings)]
    return {"data": context.data.name, "rows": rows}


def _softmax(context: Context, settings: Settings) -> list[Row]:
    rows = []
    for optimizer in OPTIMIZERS:
        plan = private.Plan(settings.epochs, settings.batch_size, adam=optimizer == "Adam")
        multipliers = private.noise_multipliers(context, plan, settings.epsilons)
        cases = [
            {"epsilon": epsilon, "sigma": sigma, "noise_multiplier": z}
            for sigma in settings.sigmas
            for epsilon, z in zip(settings.epsilons, multipliers, strict=True)
        ]
        found = private.compare(context, plan, cases, settings.runs)
        rows += [{"model": "softmax", "optimizer": optimizer, **row} for row in found]
    return rows


def train_cnn(context: Context, *, run: int | None, **options: Any) -> float:
    """Test accuracy; for ``run=None``, validation accuracy."""
    seed = context.seed_for("cnn", run)  # methods share their start, their batches and their noise
    torch.manual_seed(seed)
    model = models.small_cnn().to(context.device)
    train_private(model, context.data.fit, seed=seed, **options)
    return accuracy(model, context.data.validation if run is None else context.data.test)


def _cnn(context: Context, settings: Settings) -> list[Row]:
    epsilon = settings.cnn_epsilon
    shared = {"epsilon": epsilon, "epochs": settings.cnn_epochs, "batch_size": settings.batch_size}

    def accuracies(trials: list[tuple[Any, float]], run: int | None) -> list[float]:
        calls = [
            {**shared, "adam": optimizer == "Adam", "sigma": sigma, "lr": lr, "run": run}
            for (optimizer, sigma), lr in trials
        ]
        label = "tuning the CNN" if run is None else f"CNN run {run + 1}"
        return context.runs(label, train_cnn, calls)

    guesses = {
        (optimizer, sigma): 0.01 if optimizer == "Adam" else 2.56 if sigma else 1.28
        for optimizer in OPTIMIZERS
        for sigma in settings.sigmas
    }
    return [
        {"model": "CNN", "optimizer": optimizer, "epsilon": epsilon, "sigma": sigma, **row}
        for (optimizer, sigma), row in tune_and_test(accuracies, guesses, settings.cnn_runs).items()
    ]


def plot(figure: Figure, results: dict[str, Any]) -> None:
    tasks = list(dict.fromkeys((row["model"], row["epsilon"]) for row in results["rows"]))
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, (model, epsilon) in zip(panels, tasks, strict=True):
        for optimizer in OPTIMIZERS:
            rows = where(results["rows"], model=model, epsilon=epsilon, optimizer=optimizer)
            draw(axes, rows, "sigma", label=f"DP-{optimizer}, DP-LS{optimizer}")
            axes.set_xticks(distinct(rows, "sigma"))
        axes.set(title=f"{model}, epsilon {epsilon:g}", xlabel="sigma")
    panels[0].set_ylabel(f"test accuracy on {results['data']}, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


STUDY = Study(
    "Private SGD and Adam with and without smoothing, on softmax regression and a small CNN",
    quick=Settings(
        batch_size=128, epsilons=(0.3, 1.0), epochs=10, cnn_epsilon=3.0, cnn_epochs=5, cnn_runs=3
    ),
    full=Settings(),
    run=run,
    plot=plot,
)
