"""Excess risk by the width m and by the steps T, at one sample size."""

from dataclasses import dataclass, replace
from typing import Any

from ._context import Context
from ._study import Study
from .ntk_sweeps import Cell, Sweep, Training, measure, plot


@dataclass(frozen=True)
class Settings(Training):
    n: int = 10_000
    features: int = 196
    depth: int = 2
    batch_size: int = 200
    width: int = 64  # while the steps vary
    steps: int = 100  # while the width varies
    widths: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    step_counts: tuple[int, ...] = (25, 50, 100, 200, 400, 800)


def run(context: Context, s: Settings) -> dict[str, Any]:
    base = Cell(s.n, s.width, s.steps, s.depth, s.features, s.batch_size)
    by_width = [replace(base, width=width) for width in s.widths]
    by_steps = [replace(base, steps=steps) for steps in s.step_counts]
    sweeps = Sweep(f"T = {s.steps}", "width", by_width), Sweep(f"m = {s.width}", "steps", by_steps)
    return measure(context, s, sweeps)


STUDY = Study(
    "Excess risk of SGD, DP-SGD and DP-LSSGD by width and by steps",
    quick=Settings(
        runs=3, n=640, batch_size=64, steps=25, widths=(16, 64, 256), step_counts=(10, 25, 100)
    ),
    full=Settings(),
    run=run,
    plot=plot,
)
