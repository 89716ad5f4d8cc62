"""Gradient, output and objective perturbation, between data sets that differ in one row."""

import math
from collections.abc import Sequence

import lsops
from examples.support.data import CLASSES, Split
from examples.support.training import DELTA

from . import _private_softmax as private
from ._context import Context
from ._report import Row, spread
from ._tuning import tune

MAX_ROW_NORM = 4.0


def add_or_remove_budget(epsilon: float, delta: float) -> tuple[float, float]:
    """A budget for adding or removing a row that gives (epsilon, delta) for replacing one.

    A replacement is a removal and an addition, which turn (e, d) into (2 e, (1 + exp(e)) d).
    """
    return epsilon / 2, delta / (1 + math.exp(epsilon / 2))


def compare(
    context: Context,
    epochs: int,
    batch_size: int,
    epsilons: Sequence[float],
    sigmas: Sequence[float],
    runs: int,
) -> list[Row]:
    """Test accuracy on pooled pixels: with all 7,850 weights, the convex methods' noise wins."""
    plan = private.Plan(epochs, batch_size, pooled=True)
    budgets = zip(*(add_or_remove_budget(epsilon, DELTA) for epsilon in epsilons), strict=True)
    multipliers = private.noise_multipliers(context, plan, *budgets)
    cases = [
        {
            "method": f"gradient, sigma {sigma:g}",
            "epsilon": e,
            "sigma": sigma,
            "noise_multiplier": z,
        }
        for sigma in sigmas
        for e, z in zip(epsilons, multipliers, strict=True)
    ]
    rows = private.compare(context, plan, cases, runs)

    def results(trials: Sequence[tuple[tuple[str, float], float]], run: str) -> list[Row]:
        calls = [
            {"method": method, "epsilon": epsilon, "regularization": strength, "run": run}
            for (method, epsilon), strength in trials
        ]
        return context.runs(f"convex fits, {run}", _fit, calls)

    guesses = {
        (method, epsilon): scale / (epsilon * len(context.data.fit))
        for method, scale in (("output", 20000), ("objective", 1000))
        for epsilon in epsilons
    }
    tuned = tune(lambda trials: [r["validation"] for r in results(trials, "tuning")], guesses)
    chosen = [(key, tuning["best"]) for key, tuning in tuned.items()]
    tests = [results(chosen, f"test {run}") for run in range(runs)]
    for index, ((method, epsilon), tuning) in enumerate(tuned.items()):
        rows.append(
            {
                "method": method,
                "epsilon": epsilon,
                "regularization": tests[0][index]["regularization"],
                "tuning": tuning,
                "accuracy": spread(test[index]["test"] for test in tests),
            }
        )
    return rows


def _fit(context: Context, *, method: str, epsilon: float, regularization: float, run: str) -> Row:
    data = context.data.to("cpu")
    model = getattr(lsops.privacy, f"{method}_perturbation")(
        private.features(data.fit, pooled=True),
        data.fit.labels,
        classes=CLASSES,
        max_row_norm=MAX_ROW_NORM,
        regularization=regularization,
        epsilon=epsilon,
        noise=lsops.NoiseStream(context.seed_for(method, run)),
    )

    def accuracy(split: Split) -> float:
        guesses = model.predict(private.features(split, pooled=True))
        return 100 * int((guesses == split.labels).sum()) / len(split)

    return {
        "validation": accuracy(data.validation),
        "test": accuracy(data.test),
        "regularization": model.regularization,
    }
