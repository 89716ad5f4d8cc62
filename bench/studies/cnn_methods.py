"""DP-SGD, smoothing, sharpening, correlated noise, and the best together with averaged weights."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._context import Context
from ._recipes import Recipe, plot, summary, train
from ._report import Row, where
from ._study import Study

# Each method starts from the best recipe of these earlier ones, with these changes. Besides the
# rate and the batch size, it then tries these values.
METHODS: dict[str, tuple[list[str], dict[str, Any], dict[str, Sequence[float]]]] = {
    "DP-SGD": ([], {}, {}),
    "smoothing": (["DP-SGD"], {"sigma": 0.3}, {"sigma": (0.3, 1.0)}),
    "sharpening": (["DP-SGD"], {"strategy": "sharpen", "sigma": 10.0}, {"sigma": (1.0, 10.0)}),
    "correlation": (["DP-SGD"], {"correlation": "auto"}, {}),
    "together": (
        ["DP-SGD", "smoothing", "sharpening"],
        {"correlation": "auto", "is_averaged": True, "floor": 0.5},
        {"floor": (0.0, 0.5, 1.0)},
    ),
}
_SMALLEST_BATCH = 16


@dataclass(frozen=True)
class Settings:
    epsilons: tuple[float, ...] = (1.0, 3.0)
    examples: int = 10_000
    epochs: int = 5
    batch_size: int = 256  # where the search starts
    lr: float = 4.0  # likewise, at epsilon 3
    runs: int = 3


def climb(
    score: Callable[[Recipe], float],
    best: Recipe,
    choices: Mapping[str, Sequence[float]],
    most: int,
) -> dict[Recipe, float]:
    """The scores of the recipes that were tried, until the best one beat all its neighbours.

    Those have half or twice the rate, half or twice both the rate and the batch size, up to
    ``most``, or another of the ``choices``.
    """
    scores = {best: score(best)}
    while True:
        changes: list[dict[str, Any]] = [{"lr": best.lr * 2}, {"lr": best.lr / 2}]
        changes += [{name: value} for name, values in choices.items() for value in values]
        for factor in (0.5, 2):
            if _SMALLEST_BATCH <= (size := int(best.batch_size * factor)) <= most:
                changes.append({"lr": best.lr * factor, "batch_size": size})
        neighbours = (dataclasses.replace(best, **change) for change in changes)
        if (untried := next((each for each in neighbours if each not in scores), None)) is None:
            return scores
        scores[untried] = score(untried)
        best = max(scores, key=scores.__getitem__)


def cell(context: Context, settings: Settings, epsilon: float, method: str, start: Recipe) -> Row:
    _, changes, choices = METHODS[method]
    shared = {"epsilon": epsilon, "examples": settings.examples, "epochs": settings.epochs}

    def results(recipe: Recipe, runs: Sequence[int | None]) -> list[dict[str, float]]:
        calls = [{**shared, "recipe": recipe, "run": run} for run in runs]
        return context.runs(f"{method}, epsilon {epsilon:g}", train, calls)

    scores = climb(
        lambda recipe: results(recipe, [None])[0]["accuracy"],
        dataclasses.replace(start, **changes),
        choices,
        min(settings.examples, len(context.data.fit)),
    )
    best = max(scores, key=scores.__getitem__)
    return {
        "epsilon": epsilon,
        "method": method,
        "recipe": dataclasses.asdict(best),
        "validation": scores[best],
        "tuning": [[r.batch_size, r.lr, r.sigma, r.floor, score] for r, score in scores.items()],
        **summary(results(best, range(settings.runs))),
    }


def run(context: Context, settings: Settings) -> dict[str, Any]:
    rows: list[Row] = []
    for epsilon in settings.epsilons:
        start = Recipe(settings.batch_size, settings.lr * 2.0 ** round(math.log2(epsilon / 3) / 2))
        for method, (earlier, _, _) in METHODS.items():
            found = [row for row in where(rows, epsilon=epsilon) if row["method"] in earlier]
            best = max(found, key=lambda row: row["validation"], default=None)
            recipe = Recipe(**best["recipe"]) if best else start
            rows.append(cell(context, settings, epsilon, method, recipe))
    columns = ["batch_size", "lr", "sigma", "floor", "validation accuracy"]
    return {"data": context.data.name, "tuning columns": columns, "rows": rows}


STUDY = Study(
    "The private tanh CNN under smoothing, sharpening, correlated noise and averaging",
    quick=Settings(epsilons=(3.0,), examples=2000, epochs=3, runs=2),
    full=Settings(),
    run=run,
    plot=plot,
)
