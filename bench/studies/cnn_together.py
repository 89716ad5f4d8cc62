"""Sharpening, correlated noise and averaged weights at full size, with nothing tuned there."""

from dataclasses import dataclass
from typing import Any

from ._context import Context
from ._recipes import Recipe, plot, summary, train
from ._study import Study


@dataclass(frozen=True)
class Settings:
    epsilons: tuple[float, ...] = (1.0, 3.0)
    rates: tuple[float, ...] = (4.0, 8.0)  # DP-SGD's on Fashion-MNIST, one for each epsilon
    sigma: float = 10.0
    floor: float = 0.5
    epochs: int = 40
    batch_size: int = 2048
    runs: int = 3


def run(context: Context, settings: Settings) -> dict[str, Any]:
    if len(settings.rates) != len(settings.epsilons):
        raise SystemExit("give one of the rates for each of the epsilons")
    rows = []
    for epsilon, lr in zip(settings.epsilons, settings.rates, strict=True):
        recipe = Recipe(
            settings.batch_size, lr, settings.sigma, "sharpen", "auto", settings.floor, True
        )
        shared = {"recipe": recipe, "examples": len(context.data.train), "epochs": settings.epochs}
        calls = [{**shared, "epsilon": epsilon, "run": run} for run in range(settings.runs)]
        tests = context.runs(f"epsilon {epsilon:g}", train, calls)
        rows.append({"epsilon": epsilon, "method": "together", **summary(tests)})
    return {"data": context.data.name, "rows": rows}


STUDY = Study(
    "The private tanh CNN at full size, with sharpening, correlated noise and averaging",
    quick=Settings(epsilons=(3.0,), rates=(4.0,), epochs=5, batch_size=256, runs=2),
    full=Settings(),
    run=run,
    plot=plot,
)
