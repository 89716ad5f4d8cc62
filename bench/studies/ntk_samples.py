"""Excess risk by the sample size n, while the width and the steps stay or grow with it."""

import math
from dataclasses import dataclass
from typing import Any

from ._context import Context
from ._ntk_plots import plot
from ._ntk_sweeps import Cell, Sweep, Training, measure
from ._study import Study


@dataclass(frozen=True)
class Settings(Training):
    sizes: tuple[int, ...] = (200, 400, 800, 1600)  # where the width grows with n
    fixed_width_sizes: tuple[int, ...] = (200, 500, 1000, 2000, 5000, 10_000)
    features: int = 49
    depth: int = 1
    batches: int = 20  # a batch is n / batches rows
    width: int = 64
    steps: int = 50
    ratios: tuple[float, ...] = (0.5, 0.5, 0.5, 0.4, 0.6)  # r = n / m
    paces: tuple[float, ...] = (1.0, 3.0, 5.0, 3.0, 3.0)  # s = T / sqrt(n), one for each r


def run(context: Context, s: Settings) -> dict[str, Any]:
    if len(s.ratios) != len(s.paces) or min(*s.ratios, *s.paces) <= 0:
        raise ValueError(f"ratios and paces must be positive pairs, got {s.ratios} and {s.paces}")

    def cell(n: int, width: float, steps: float) -> Cell:
        sizes = n, width, steps, s.depth, s.features, n / s.batches
        return Cell(*(max(1, round(size)) for size in sizes))

    fixed = [cell(n, s.width, s.steps) for n in s.fixed_width_sizes]
    sweeps = [
        Sweep(f"m = {s.width}, T = {s.steps}", "n", fixed),
        Sweep(f"m = n, T = {s.steps}", "n", [cell(n, n, s.steps) for n in s.sizes]),
    ]
    for ratio, pace in zip(s.ratios, s.paces, strict=True):
        cells = [cell(n, n / ratio, pace * math.sqrt(n)) for n in s.sizes]
        sweeps.append(Sweep(f"n / m = {ratio:g}, T = {pace:g} sqrt(n)", "n", cells))
    return measure(context, s, sweeps)


STUDY = Study(
    "Excess risk of SGD, DP-SGD and DP-LSSGD by sample size",
    quick=Settings(
        runs=3,
        sizes=(160, 320, 640),
        fixed_width_sizes=(160, 320, 640),
        steps=25,
        ratios=(0.5,),
        paces=(1.0,),
    ),
    full=Settings(),
    run=run,
    plot=plot,
)
