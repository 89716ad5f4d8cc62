"""The private tanh CNN under any recipe: a filter, correlated noise, and averaged weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch.optim import swa_utils

import lsops
from examples.support import models
from examples.support.training import DELTA, accuracy, loss

from ._cnn import MAX_GRAD_NORM, MOMENTUM, unit_pixels
from ._context import Context
from ._report import Row, distinct, spread, where

_AVERAGED = 0.1  # the moving average's horizon, as a share of the run
_PART_SIZE = 384  # for a CPU's caches


@dataclass(frozen=True)
class Recipe:
    """The rate falls linearly to ``floor`` times its start, and its mean is half of ``lr``."""

    batch_size: int
    lr: float
    sigma: float = 0.0
    strategy: str = "noise_then_smooth"
    correlation: Any = 1
    floor: float = 0.0
    is_averaged: bool = False


def train(
    context: Context, *, recipe: Recipe, run: int | None, epsilon: float, examples: int, epochs: int
) -> dict[str, float]:
    """Test accuracy after training on the first images; for ``run=None``, validation accuracy."""
    data = context.data
    fit, held_out = (data.fit, data.validation) if run is None else (data.train, data.test)
    fit, held_out = unit_pixels(fit[:examples]), unit_pixels(held_out)
    seed = context.seed_for("cnn", run)
    torch.manual_seed(seed)
    model = models.tanh_cnn().to(context.device, memory_format=torch.channels_last)
    groups = lsops.optim.spatial_groups(model, torch.zeros_like(fit.images[:1]))
    optimizer = lsops.optim.LSSGD(
        groups, recipe.lr / (1 + recipe.floor), MOMENTUM, sigma=recipe.sigma
    )
    plan = lsops.privacy.Plan(
        epsilon=epsilon,
        delta=DELTA,
        batch_size=recipe.batch_size,
        epochs=epochs,
        max_grad_norm=MAX_GRAD_NORM,
        correlation=recipe.correlation,
        strategy=recipe.strategy,
    )
    options: dict[str, Any] = {"noise": lsops.NoiseStream(seed), "part_size": _PART_SIZE}
    private = lsops.privacy.PrivateRun(model, optimizer, fit.dataset(), loss, plan, **options)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, recipe.floor, len(private))
    decay = max(1 - 1 / (_AVERAGED * len(private)), 0)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
    for _ in private:
        scheduler.step()
        if recipe.is_averaged:
            average.update_parameters(model)
    last, report = accuracy(model, held_out), private.report()
    return {
        "accuracy": accuracy(average, held_out) if recipe.is_averaged else last,
        "last": last,
        "spent": report.epsilon,
        "correlation": private.correlation,
    }


def summary(tests: Sequence[dict[str, float]]) -> Row:
    """One recipe's runs. ``last`` is the accuracy of the last weights, averaged or not."""
    return {
        "correlation": tests[0]["correlation"],
        "spent": max(test["spent"] for test in tests),
        **{name: spread(test[name] for test in tests) for name in ("accuracy", "last")},
    }


def plot(figure: Figure, results: dict[str, Any]) -> None:
    epsilons = distinct(results["rows"], "epsilon")
    panels = figure.subplots(1, len(epsilons), sharey=True, squeeze=False)[0]
    for axes, epsilon in zip(panels, epsilons, strict=True):
        for row in where(results["rows"], epsilon=epsilon):
            runs = row["accuracy"]["runs"]
            axes.plot(runs, [row["method"]] * len(runs), "o")
        axes.set(title=f"epsilon {epsilon:g}", xlabel=f"test accuracy on {results['data']}, %")
    panels[0].invert_yaxis()
