"""SGD against LS-SGD on softmax regression, at one constant rate and at each method's best."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ._context import Context
from ._report import spread
from ._softmax import Ensemble, Member
from ._study import Study
from ._tuning import tune


@dataclass(frozen=True)
class Settings:
    epochs: int = 100
    batch_size: int = 100
    lr: float = 0.05
    runs: int = 100
    sigmas: tuple[float, ...] = (0.0, 0.5, 1.0, 3.0)


def train(
    context: Context, *, members: Sequence[Member], epochs: int, batch_size: int, run: int | None
) -> list[float]:
    """Test accuracies after training on every image; for ``run=None``, validation accuracies."""
    data = context.data
    fit, held_out = (data.fit, data.validation) if run is None else (data.train, data.test)
    ensemble = Ensemble(fit.images.flatten(1), fit.labels, members)
    generator = torch.Generator().manual_seed(context.seed_for("batches", run))
    for _ in range(epochs):
        order = torch.randperm(len(fit), generator=generator).to(context.device)
        for rows in order.split(batch_size):
            ensemble.step(rows)
    return ensemble.evaluate(held_out.images.flatten(1), held_out.labels)[1]


def run(context: Context, settings: Settings) -> dict[str, Any]:
    shared = {"epochs": settings.epochs, "batch_size": settings.batch_size}

    def score(trials: list[tuple[float, float]]) -> list[float]:
        call = {**shared, "members": [Member(*trial) for trial in trials], "run": None}
        return context.runs(f"tuning {len(trials)} models", train, [call])[0]

    tuned = tune(score, dict.fromkeys(settings.sigmas, settings.lr / 4), reach=2)
    pairs = [
        Member(sigma, lr) for sigma in settings.sigmas for lr in (settings.lr, tuned[sigma]["best"])
    ]
    members = list(dict.fromkeys(pairs))
    calls = [{**shared, "members": members, "run": run} for run in range(settings.runs)]
    results = context.runs(f"testing {len(members)} models", train, calls)
    accuracies = dict(zip(members, zip(*results, strict=True), strict=True))
    rows = [{"sigma": m.sigma, "lr": m.lr, "accuracy": spread(accuracies[m])} for m in pairs]
    return {
        "fixed": rows[::2],
        "tuned": [{**row, "tuning": tuned[row["sigma"]]} for row in rows[1::2]],
    }


def plot(figure: Figure, results: dict[str, Any]) -> None:
    figure.set_size_inches(9, 1.2 + len(results["fixed"]))
    panels = figure.subplots(len(results["fixed"]), 2, sharex=True, sharey=True, squeeze=False)
    values = np.unique([row["accuracy"]["runs"] for rows in results.values() for row in rows])
    grain = np.diff(values).min(initial=1.0)  # each bin spans as many possible accuracies
    width = grain * (np.ptp(values) // (20 * grain) + 1)
    bins = np.arange(values[0] - grain / 2, values[-1] + width, width)
    titles = {"fixed": "One learning rate", "tuned": "Rates chosen on validation images"}
    for column, (name, title) in zip(panels.T, titles.items(), strict=True):
        for index, (axes, row) in enumerate(zip(column, results[name], strict=True)):
            label = f"sigma {row['sigma']:g}, lr {row['lr']:.2g}"
            axes.hist(row["accuracy"]["runs"], bins, color=f"C{index}", label=label)
            axes.legend(fontsize=8, loc="upper left")
        column[0].set_title(title)
        column[-1].set_xlabel("test accuracy, %")
    figure.supylabel("runs", fontsize=10)


STUDY = Study(
    "Softmax regression: histograms of test accuracy, SGD against LS-SGD",
    quick=Settings(runs=30),
    full=Settings(),
    run=run,
    plot=plot,
)
