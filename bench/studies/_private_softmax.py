"""Comparing private softmax regressions, each at a rate of its own choosing."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lsops
from examples.support import models
from examples.support.data import Split
from examples.support.training import DELTA, steps_per_epoch

from ._context import Context
from ._report import Row, spread
from ._softmax import STRATEGY_I, Ensemble, Member, Privacy
from ._tuning import tune

POOLING = 4
IMAGE_SHAPE = (28, 28)


@dataclass(frozen=True)
class Plan:
    """What the models of one ensemble share. The learning rate falls linearly to zero."""

    epochs: int
    batch_size: int
    mechanism: str = "gaussian"
    strategy: str = STRATEGY_I
    adam: bool = False
    pooled: bool = False  # whether the features are the means of 4 x 4 squares of pixels
    image_axes: bool = False  # whether to smooth each class's weights as an image, not in a ring
    examples: int | None = None  # how many of the fitting images to train on; None for all

    def fit(self, context: Context) -> Split:
        return context.data.fit[: self.examples]


def features(split: Split, pooled: bool) -> Tensor:
    images = torch.nn.functional.avg_pool2d(split.images, POOLING) if pooled else split.images
    return images.flatten(1)


def noise_multipliers(
    context: Context, plan: Plan, epsilons: Sequence[float], deltas: Sequence[float] = ()
) -> list[float]:
    """What a ``PrivateRun`` would choose for each epsilon."""
    shared = {"epochs": plan.epochs, "batch_size": plan.batch_size, "mechanism": plan.mechanism}
    shared["examples"] = len(plan.fit(context))
    budgets = zip(epsilons, deltas or [DELTA] * len(epsilons), strict=True)
    calls = [{**shared, "epsilon": epsilon, "delta": delta} for epsilon, delta in budgets]
    return context.runs("calibrating", _calibrate, calls)


def _calibrate(
    context: Context,
    *,
    examples: int,
    epochs: int,
    batch_size: int,
    mechanism: str,
    epsilon: float,
    delta: float,
) -> float:
    per_epoch = steps_per_epoch(examples, batch_size)
    return lsops.privacy.noise_multiplier_for(
        target_epsilon=epsilon,
        target_delta=delta,
        sample_rate=1 / per_epoch,
        steps=epochs * per_epoch,
        mechanism=mechanism,
        parameters=sum(param.numel() for param in models.logistic().parameters()),
    )


def train(
    context: Context, *, plan: Plan, members: Sequence[Member], run: str, curves: bool = False
) -> dict[str, Any]:
    """Each member's validation and test accuracy, and on request its losses after each epoch."""
    data = context.data
    fit, validation, test = (
        (features(split, plan.pooled), split.labels)
        for split in (plan.fit(context), data.validation, data.test)
    )
    examples = len(plan.fit(context))
    per_epoch = steps_per_epoch(examples, plan.batch_size)
    noise = lsops.NoiseStream(context.seed_for("noise", run), device=context.device)
    privacy = Privacy(noise, examples // per_epoch, plan.mechanism, plan.strategy)
    ensemble = Ensemble(*fit, members, privacy, plan.adam, IMAGE_SHAPE if plan.image_axes else None)
    generator = torch.Generator().manual_seed(context.seed_for("batches", run))
    losses: dict[str, list[list[float]]] = {"train_loss": [], "test_loss": []}
    for step in range(plan.epochs * per_epoch):
        rows = (torch.rand(examples, generator=generator) < 1 / per_epoch).nonzero().flatten()
        ensemble.step(rows.to(context.device), 1 - step / (plan.epochs * per_epoch))
        if curves and (step + 1) % per_epoch == 0:
            losses["train_loss"].append(ensemble.evaluate(*fit)[0])
            losses["test_loss"].append(ensemble.evaluate(*test)[0])
    return {
        "validation": ensemble.evaluate(*validation)[1],
        "test": ensemble.evaluate(*test)[1],
        **losses,
    }


def compare(context: Context, plan: Plan, cases: Sequence[Row], runs: int) -> list[Row]:
    """Choose each case's rate on the validation images, then test it in new runs.

    A case has a ``sigma``, a ``noise_multiplier`` and perhaps a ``bound``. It comes back with its
    ``lr``, the ``tuning`` that chose it, and its test ``accuracy``.
    """
    cases = sorted(cases, key=lambda case: case["sigma"])  # neighbours share a solve
    guesses = {index: _guess(context, plan, case) for index, case in enumerate(cases)}

    def score(trials: list[tuple[int, float]]) -> list[float]:
        members = [member({**cases[index], "lr": lr}) for index, lr in trials]
        call = {"plan": plan, "members": members, "run": "tuning"}
        return context.runs(f"tuning {len(members)} models", train, [call])[0]["validation"]

    tuned = tune(score, guesses)
    rows = [{**case, "lr": tuned[i]["best"], "tuning": tuned[i]} for i, case in enumerate(cases)]
    results = repeat(context, plan, rows, runs)
    return [
        {**row, "accuracy": spread(result["test"][index] for result in results)}
        for index, row in enumerate(rows)
    ]


def repeat(
    context: Context, plan: Plan, rows: Sequence[Row], runs: int, curves: bool = False
) -> list[Any]:
    shared = {"plan": plan, "members": [member(row) for row in rows], "curves": curves}
    calls = [{**shared, "run": f"test {run}"} for run in range(runs)]
    return context.runs(f"testing {len(rows)} models", train, calls)


def member(row: Mapping[str, Any]) -> Member:
    names = (field.name for field in dataclasses.fields(Member))
    return Member(**{name: row[name] for name in names if name in row})


def _guess(context: Context, plan: Plan, case: Row) -> float:
    """The middle of the first grid: 0.01 times a power of two, which only saves rounds."""
    steps = plan.epochs * steps_per_epoch(len(plan.fit(context)), plan.batch_size)
    drift = 0.8 if plan.pooled else 0.12  # how far noise alone moves a weight
    lr = drift / math.sqrt(steps)
    if not plan.adam:
        lr *= plan.batch_size / (case["noise_multiplier"] * case.get("bound", 1.0))
        if plan.strategy == STRATEGY_I:
            shape = IMAGE_SHAPE if plan.image_axes else None
            lr /= math.sqrt(lsops.variance_factor(case["sigma"], n=shape, boundary="reflect"))
    return 0.01 * 2.0 ** round(math.log2(lr / 0.01))
