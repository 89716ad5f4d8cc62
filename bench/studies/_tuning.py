"""Choosing a learning rate, or any other scale, on a grid whose best value is not at its edge."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from ._report import Row, spread

Method = TypeVar("Method", bound=Hashable)


def tune(
    score: Callable[[list[tuple[Method, float]]], Sequence[float]],
    guesses: Mapping[Method, float],
    *,
    factor: float = 2.0,
    reach: int = 1,
    rounds: int = 10,
) -> dict[Method, dict[str, Any]]:
    """For each method, the value with the highest validation score.

    A method's grid starts with ``reach`` steps of ``factor`` to either side of its guess, and grows
    while its best value is at an edge. ``score`` gets all of a round's (method, value) pairs at
    once, so that it can train them together.

    Returns:
        Per method: ``best``, ``grid``, ``scores``, and ``interior``, which is false only if the
        best value was still at an edge after the last round.
    """
    scores: dict[Method, dict[int, float]] = {method: {} for method in guesses}
    pending = [(method, step) for method in guesses for step in range(-reach, reach + 1)]
    for _ in range(rounds):
        found = score([(method, guesses[method] * factor**step) for method, step in pending])
        for (method, step), value in zip(pending, found, strict=True):
            scores[method][step] = -math.inf if math.isnan(value) else value
        pending = [(method, step) for method in guesses for step in _beyond_edge(scores[method])]
        if not pending:
            break
    return {
        method: {
            "best": guesses[method] * factor ** _best(tried),
            "grid": [guesses[method] * factor**step for step in sorted(tried)],
            "scores": [tried[step] for step in sorted(tried)],
            "interior": not _beyond_edge(tried),
        }
        for method, tried in scores.items()
    }


def tune_and_test(
    accuracies: Callable[[list[tuple[Method, float]], int | None], Sequence[float]],
    guesses: Mapping[Method, float],
    runs: int,
) -> dict[Method, Row]:
    """For each method its ``lr``, the ``tuning`` that chose it, and its test ``accuracy``.

    ``accuracies`` gets (method, rate) pairs and a run's number, or None for validation.
    """
    tuned = tune(lambda trials: accuracies(trials, None), guesses)
    trials = [(method, tuning["best"]) for method, tuning in tuned.items()]
    tests = zip(*(accuracies(trials, run) for run in range(runs)), strict=True)
    return {
        method: {"lr": lr, "tuning": tuned[method], "accuracy": spread(found)}
        for (method, lr), found in zip(trials, tests, strict=True)
    }


def _best(scores: Mapping[int, float]) -> int:
    """Ties go to the smaller value: where every run diverged, the way out is down."""
    return max(sorted(scores), key=scores.__getitem__)


def _beyond_edge(scores: Mapping[int, float]) -> list[int]:
    best = _best(scores)
    return [step for step in (best - 1, best + 1) if step not in scores]
