"""Excess risk by the width m and by the steps T, at one sample size."""

from dataclasses import dataclass
from typing import Any

from ._context import Context
from ._ntk_plots import plot
from ._ntk_sweeps import Cell, Training, measure
from ._study import Study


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
    by_width = base.vary("width", s.widths, f"T = {s.steps}")
    by_steps = base.vary("steps", s.step_counts, f"m = {s.width}")
    return measure(context, s, (by_width, by_steps))


STUDY = Study(
    "Excess risk of SGD, DP-SGD and DP-LSSGD by width and by steps",
    quick=Settings(
        runs=3, n=640, batch_size=64, steps=25, widths=(16, 64, 256), step_counts=(10, 25, 100)
    ),
    full=Settings(),
    run=run,
    plot=plot,
)
