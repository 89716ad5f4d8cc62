"""Which starts lead to the saddle of x^T diag(1, ..., 1, -1) x, in steps of size 0.1.

Every step is linear, so following a basis follows every start.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import lsops

from ._context import Context
from ._report import Row, distinct
from ._study import Study

Schedule = Callable[[int], float]
SCHEDULES: dict[str, Schedule] = {"GD": lambda k: 0.0, "LSGD": lambda k: (k + 1) / (k + 2)}
_RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Settings:
    field_steps: int = 100
    steps: int = 1500
    sizes: tuple[int, ...] = (2, 3, 4, 5, 6, 7, 8, 9, 10)
    schedules: int = 10  # random ones, which stand for every schedule


def flow(n: int, schedule: Schedule, steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The matrix that takes a start to its end, and the logarithms of its n growth factors.

    The basis is made orthonormal after each step, or rounding would tip every vector of it into
    the unstable direction.
    """
    basis = torch.eye(n, dtype=torch.float64, device=device)
    points = list(basis.clone())
    curvature, triangle, growth = basis.new_full((n,), 2.0), basis, basis.new_zeros(n)
    curvature[-1] = -2
    optimizer = lsops.optim.LSSGD(points, lr=0.1)
    scheduler = lsops.optim.SigmaScheduler(optimizer, schedule)
    for _ in range(steps):
        for point in points:
            point.grad = curvature * point
        optimizer.step()
        scheduler.step()
        basis, factor = torch.linalg.qr(torch.stack(points, 1))
        triangle, growth = factor @ triangle, growth + factor.diagonal().abs().log()
        torch._foreach_copy_(points, list(basis.T))
    return basis @ triangle, growth


def field(context: Context, *, method: str, steps: int) -> Row:
    matrix, _ = flow(2, SCHEDULES[method], steps, context.device)
    line = torch.linalg.svd(matrix).Vh[-1]
    return {
        "method": method,
        "steps": steps,
        "matrix": matrix.tolist(),
        "attracted_line": (line * line[0].sign()).tolist(),
        "largest_growth": float(torch.linalg.matrix_norm(matrix, 2)),
        "distance_from_x_axis_start": float(matrix[:, 0].norm()),
    }


def dimensions(context: Context, *, n: int, steps: int, schedules: int) -> Row:
    """A schedule attracts the starts orthogonal to those that it stretches."""
    generator = np.random.default_rng(context.seed_for("schedules"))
    tables = np.geomspace(0.05, 5, schedules)[:, None] * generator.random((schedules, steps + 1))
    normals = []
    for schedule in *SCHEDULES.values(), *(table.__getitem__ for table in tables):
        matrix, growth = flow(n, schedule, steps, context.device)
        if not matrix.isfinite().all():
            raise OverflowError(f"{steps} steps stretch a start beyond float64; take at most 3800")
        normals.append(torch.linalg.svd(matrix).Vh[: int((growth > 0).sum())])
    _, strengths, directions = torch.linalg.svd(torch.cat(normals))
    rank = int((strengths > _RANK_TOLERANCE).sum())
    common = directions[rank:]
    mirrored = common.flip(1).roll(-1, 1)  # about the last coordinate, the unstable one
    return {
        "n": n,
        "gd": n - len(normals[0]),
        "one_schedule": n - len(normals[1]),
        "every_schedule": n - rank,
        "singular_values": strengths.tolist(),
        "symmetric_part": float((common + mirrored).norm() / 2),
    }


def run(context: Context, settings: Settings) -> dict[str, Any]:
    fields = [{"method": method, "steps": settings.field_steps} for method in SCHEDULES]
    shared = {"steps": settings.steps, "schedules": settings.schedules}
    sizes = [{**shared, "n": n} for n in settings.sizes]
    return {
        "fields": context.runs("fields", field, fields),
        "dimensions": context.runs("dimensions", dimensions, sizes),
    }


def plot(figure: Figure, results: dict[str, Any]) -> None:
    figure.set_size_inches(11, 3.6)
    *maps, spaces = figure.subplots(1, 3)
    starts = np.stack(np.meshgrid(*2 * [np.linspace(-1, 1, 201)]), -1)
    top = np.ceil(np.log10(max(row["largest_growth"] for row in results["fields"])))
    for axes, row in zip(maps, results["fields"], strict=True):
        distances = np.linalg.norm(starts @ np.transpose(row["matrix"]), axis=-1)
        powers = np.log10(np.maximum(distances, 1e-300))
        image = axes.imshow(powers, extent=(-1, 1, -1, 1), origin="lower", vmin=-1, vmax=top)
        axes.set(title=f"{row['method']}, {row['steps']} steps", xlabel="first x", ylabel="first y")
    figure.colorbar(image, ax=maps, label="log10 of the distance to the saddle", extend="min")

    rows = results["dimensions"]
    n = np.array(distinct(rows, "n"))
    spaces.plot(n, n - 1, color="C0", label="n - 1")
    spaces.plot(n, [row["one_schedule"] for row in rows], "o", label="(k + 1) / (k + 2)", c="C0")
    spaces.plot(n, (n - 1) // 2, color="C1", label="floor((n - 1) / 2)")
    spaces.plot(n, [row["every_schedule"] for row in rows], "s", label="every schedule", c="C1")
    spaces.set(title="Starts that reach the saddle", xlabel="n", ylabel="dimension", xticks=n)
    spaces.legend(fontsize=8)


STUDY = Study(
    "Saddle points: distance fields, and the dimensions of the attracted spaces",
    quick=Settings(steps=800, sizes=(2, 3, 4, 5, 6), schedules=5),
    full=Settings(),
    run=run,
    plot=plot,
)
