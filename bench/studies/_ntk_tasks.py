"""The two regression tasks of the NTK studies. Every row has length 1."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.support.data import Split
from lsops import ntk

from ._context import Context

TASKS = {"mnist": "MNIST, 3 against 8", "synthetic": "synthetic"}
_LATENT = 8  # dimensions on which a synthetic target depends
_LABEL_NOISE = 0.2
_HELD_OUT = 2000


@dataclass(frozen=True, eq=False)
class Sample:
    x: Tensor
    y: Tensor

    def __getitem__(self, rows: slice | Tensor) -> "Sample":
        return Sample(self.x[rows], self.y[rows])

    def loss(self, predictions: Tensor) -> float:
        return float((predictions - self.y).square().mean() / 2)

    @torch.no_grad()
    def risk(self, model: nn.Module) -> float:
        return self.loss(model(self.x))


@dataclass(frozen=True, eq=False)
class Task:
    """The loss on ``test`` estimates the excess risk; MNIST's least risk is taken to be 0."""

    train: Sample
    validation: Sample
    test: Sample


def draw(context: Context, name: str, *, n: int, features: int, run: int) -> Task:
    """A task with ``n`` training rows, which differ from run to run."""
    generator = torch.Generator().manual_seed(context.seed_for("ntk rows", name, run))
    if name == "synthetic":
        validation, test = _held_out(context, features)
        return Task(_synthetic(context, n, features, generator, _LABEL_NOISE), validation, test)
    if name != "mnist":
        raise ValueError(f"a task must be one of {', '.join(TASKS)}, got {name!r}")
    pool, test = _mnist(context, features)
    available = len(pool.y) - len(pool.y) * 16 // 100  # the rest is for validation
    if n > available:
        raise ValueError(f"{context.data.name} has {available} threes and eights, but n is {n}")
    return Task(pool[torch.randperm(available, generator=generator)[:n]], pool[available:], test)


def network(context: Context, features: int, width: int, depth: int, run: int) -> ntk.ReLUNetwork:
    generator = torch.Generator().manual_seed(context.seed_for("ntk weights", run))
    return ntk.ReLUNetwork(features, width, depth, generator=generator, device=context.device)


@functools.lru_cache(maxsize=1)
def _mnist(context: Context, features: int) -> tuple[Sample, Sample]:
    side = math.isqrt(features)
    if side**2 != features or side < 2:
        raise ValueError(f"MNIST's features must be a square of at least 4, got {features}")
    return _digits(context.data.train, side), _digits(context.data.test, side)


def _digits(split: Split, side: int) -> Sample:
    """Threes (+1) and eights (-1). Each image is centred and scaled by itself alone."""
    split = split[(split.labels == 3) | (split.labels == 8)]
    x = functional.adaptive_avg_pool2d(split.images, side).flatten(1)
    x = functional.normalize(x - x.mean(1, keepdim=True))
    return Sample(x, torch.where(split.labels == 3, 1.0, -1.0))


@functools.lru_cache(maxsize=1)
def _held_out(context: Context, features: int) -> tuple[Sample, Sample]:
    """Without label noise, so that a loss here is the risk less the least risk, noise^2 / 2."""
    generator = torch.Generator().manual_seed(context.seed_for("ntk held out"))
    both = _synthetic(context, 2 * _HELD_OUT, features, generator, noise=0.0)
    return both[:_HELD_OUT], both[_HELD_OUT:]


def _synthetic(
    context: Context, n: int, features: int, generator: torch.Generator, noise: float
) -> Sample:
    """z is uniform on a sphere, and y = 2 z_1 + 2 (|z_2| - |z_3|) + noise.

    A random isometry takes z to x, so the task is equally hard for any number of features.
    """
    if features < _LATENT:
        raise ValueError(f"the synthetic task needs at least {_LATENT} features, got {features}")
    z = functional.normalize(torch.randn(n, _LATENT, generator=generator))
    y = 2 * (z[:, 0] + z[:, 1].abs() - z[:, 2].abs()) + noise * torch.randn(n, generator=generator)
    fixed = torch.Generator().manual_seed(context.seed_for("ntk isometry"))
    isometry = torch.linalg.qr(torch.randn(features, _LATENT, generator=fixed)).Q
    return Sample((z @ isometry.T).to(context.device), y.to(context.device))
