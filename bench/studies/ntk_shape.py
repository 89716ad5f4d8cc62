"""Excess risk by the input dimension d and the depth L, against the factor max(L, d / m)."""

from dataclasses import dataclass
from typing import Any

from ._context import Context
from ._ntk_plots import plot
from ._ntk_sweeps import Cell, Training, measure
from ._study import Study


@dataclass(frozen=True)
class Settings(Training):
    n: int = 2000
    width: int = 64
    steps: int = 50
    batch_size: int = 125
    depth: int = 2  # while the dimension varies
    features: int = 49  # while the depth varies
    dimensions: tuple[int, ...] = (16, 49, 100, 196, 400, 784)
    depths: tuple[int, ...] = (1, 2, 3, 4, 6)


def run(context: Context, s: Settings) -> dict[str, Any]:
    base = Cell(s.n, s.width, s.steps, s.depth, s.features, s.batch_size)
    by_dimension = base.vary("features", s.dimensions, f"L = {s.depth}, m = {s.width}")
    by_depth = base.vary("depth", s.depths, f"d = {s.features}, m = {s.width}")
    return measure(context, s, (by_dimension, by_depth))


STUDY = Study(
    "Excess risk of SGD, DP-SGD and DP-LSSGD by input dimension and by depth",
    quick=Settings(
        runs=3, n=640, steps=25, batch_size=64, dimensions=(16, 196, 784), depths=(1, 2, 4)
    ),
    full=Settings(),
    run=run,
    plot=plot,
)
