"""SGD against LS-SGD on LeNet-5 with small batches.

Both use Nesterov momentum 0.9, weight decay 5e-4 and a rate that falls linearly to zero.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure

import lsops
from examples.support import models
from examples.support.training import accuracy

from ._context import Context
from ._report import distinct, draw, log_x, spread, where
from ._study import Study
from ._tuning import tune


@dataclass(frozen=True)
class Settings:
    epochs: float = 20.0  # may be a fraction
    runs: int = 5
    lr: float = 0.01
    batch_sizes: tuple[int, ...] = (2, 4, 8, 16, 32)
    sigmas: tuple[float, ...] = (0.0, 1.5)


def train(
    context: Context, *, batch_size: int, sigma: float, lr: float, epochs: float, run: int | None
) -> float:
    """Test accuracy; for ``run=None``, validation accuracy."""
    torch.manual_seed(context.seed_for("lenet", run))  # methods share their start and their batches
    model = models.lenet5().to(context.device)
    fit = context.data.fit
    order = torch.cat([torch.randperm(len(fit)) for _ in range(math.floor(epochs) + 1)])
    batches = order[: math.ceil(epochs * len(fit))].to(context.device).split(batch_size)
    optimizer = lsops.optim.LSSGD(
        model.parameters(), lr, momentum=0.9, nesterov=True, weight_decay=5e-4, sigma=sigma
    )
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / len(batches))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(fit.images[rows]), fit.labels[rows]).backward()
        optimizer.step()
    return accuracy(model, context.data.validation if run is None else context.data.test)


def run(context: Context, settings: Settings) -> dict[str, Any]:
    def results(label: str, trials: list[tuple[Any, float]], run: int | None) -> list[float]:
        calls = [
            {"batch_size": size, "sigma": sigma, "lr": lr, "epochs": settings.epochs, "run": run}
            for (size, sigma), lr in trials
        ]
        return context.runs(label, train, calls)

    guesses = {
        (size, sigma): settings.lr * size / (4 if sigma else 8)
        for sigma in settings.sigmas
        for size in settings.batch_sizes
    }
    tuned = tune(lambda trials: results("tuning", trials, None), guesses)
    trials = [(key, lr) for key in guesses for lr in (settings.lr, tuned[key]["best"])]
    tests = [results(f"run {run + 1}", trials, run) for run in range(settings.runs)]
    rows = [
        {"batch_size": size, "sigma": sigma, "lr": lr, "accuracy": spread(runs)}
        for ((size, sigma), lr), runs in zip(trials, zip(*tests, strict=True), strict=True)
    ]
    return {
        "fixed": rows[::2],
        "tuned": [{**row, "tuning": tuned[row["batch_size"], row["sigma"]]} for row in rows[1::2]],
    }


def plot(figure: Figure, results: dict[str, Any]) -> None:
    titles = {
        "fixed": f"Learning rate {results['fixed'][0]['lr']:g}",
        "tuned": "Rates chosen on validation images",
    }
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for sigma in distinct(results[name], "sigma"):
            label = f"LS-SGD, sigma {sigma:g}" if sigma else "SGD"
            draw(axes, where(results[name], sigma=sigma), "batch_size", label=label)
        log_x(axes, distinct(results[name], "batch_size"))
        axes.set(title=title, xlabel="batch size", ylabel="test accuracy, %")
        axes.legend()


STUDY = Study(
    "LeNet-5 with batches of 2 to 32, SGD against LS-SGD",
    quick=Settings(epochs=1.0, runs=3),
    full=Settings(),
    run=run,
    plot=plot,
)
