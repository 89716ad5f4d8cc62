"""How much smoothing shrinks the variance of softmax regression's minibatch gradient.

Each run trains for one epoch and then draws minibatches at those weights. The variance is the mean
over the weight matrix's 7,840 entries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import lsops
from examples.support.data import CLASSES

from ._context import Context
from ._report import Row, distinct, draw, log_x, spread, where
from ._softmax import Ensemble, Member
from ._study import Study


@dataclass(frozen=True)
class Settings:
    draws: int = 1000
    runs: int = 5
    batch_sizes: tuple[int, ...] = (2, 5, 10, 20, 50)
    sigmas: tuple[float, ...] = (0.0, 0.5, 1.0, 2.0, 3.0)
    orders: tuple[int, ...] = (1, 2, 3)


def measure(
    context: Context,
    *,
    draws: int,
    batch_sizes: Sequence[int],
    filters: Sequence[tuple[int, float]],
    run: int,
) -> list[Row]:
    features, labels = context.data.train.images.flatten(1), context.data.train.labels
    ensemble = Ensemble(features, labels, [Member(sigma=0.0, lr=0.05)])
    for rows in torch.randperm(len(labels)).to(context.device).split(100):
        ensemble.step(rows)
    weight, bias = (parameter[0] for parameter in ensemble.parameters())
    residuals = (features @ weight.T + bias).softmax(1) - torch.eye(CLASSES).to(features)[labels]
    full = (residuals.T @ features).flatten() / len(labels)
    white = lsops.NoiseStream(context.seed_for("white", run), device=context.device).normal(
        (draws, len(full))
    )

    def kept(rings: Tensor) -> list[float]:
        """The share of the mean square that each filter keeps."""
        smoothed = (lsops.solve(rings, sigma, order=order) for order, sigma in filters)
        return [float(ring.square().mean() / rings.square().mean()) for ring in smoothed]

    shared = list(zip(filters, kept(white), kept(full), strict=True))
    found = []
    for size in batch_sizes:
        rows = torch.randint(len(labels), (draws, size)).to(context.device)
        errors = (residuals[rows].mT @ features[rows]).flatten(1) / size - full
        variance = float(errors.square().mean())
        for ((order, sigma), noise, signal), ratio in zip(shared, kept(errors), strict=True):
            found.append(
                {
                    "batch_size": size,
                    "order": order,
                    "sigma": sigma,
                    "variance": variance * ratio,
                    "ratio": ratio,
                    "white_noise_ratio": noise,
                    "full_gradient_ratio": signal,
                }
            )
    return found


def run(context: Context, settings: Settings) -> dict[str, Any]:
    filters = [(order, sigma) for order in settings.orders for sigma in settings.sigmas]
    shared = {"draws": settings.draws, "batch_sizes": settings.batch_sizes, "filters": filters}
    calls = [{**shared, "run": run} for run in range(settings.runs)]
    rows = []
    for runs in zip(*context.runs("variance", measure, calls), strict=True):
        row = dict(runs[0])
        for name in "variance", "ratio", "white_noise_ratio", "full_gradient_ratio":
            row[name] = spread(one[name] for one in runs)
            del row[name]["runs"]
        factor = lsops.variance_factor(row["sigma"], order=row["order"], n=CLASSES * 784)
        rows.append({**row, "variance_factor": factor})
    return {"rows": rows}


def plot(figure: Figure, results: dict[str, Any]) -> None:
    rows = results["rows"]
    by_batch, by_sigma = figure.subplots(1, 2)
    orders, sizes = distinct(rows, "order"), distinct(rows, "batch_size")
    for sigma in distinct(rows, "sigma"):
        line = where(rows, sigma=sigma, order=orders[0])
        draw(by_batch, line, "batch_size", "variance", label=f"sigma {sigma:g}")
    log_x(by_batch, sizes)
    by_batch.set(title=f"Order {orders[0]}", xlabel="batch size", ylabel="variance", yscale="log")
    for index, order in enumerate(orders):
        line = where(rows, order=order, batch_size=sizes[-1])
        draw(by_sigma, line, "sigma", "ratio", label=f"order {order}", color=f"C{index}")
        factors = [row["variance_factor"] for row in line]
        by_sigma.plot(distinct(line, "sigma"), factors, ":", color=f"C{index}")
    by_sigma.set(xlabel="sigma", ylabel="share of the variance kept", ylim=(0, 1.05))
    by_sigma.set_title(f"Batch size {sizes[-1]}, and variance_factor (dotted)")
    by_batch.legend(fontsize=8)
    by_sigma.legend(fontsize=8)


STUDY = Study(
    "Minibatch gradient variance by batch size, sigma and order, beside variance_factor",
    quick=Settings(draws=200, runs=3),
    full=Settings(),
    run=run,
    plot=plot,
)
