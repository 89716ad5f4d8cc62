"""Projected SGD and projected DP-SGD on the quadratic loss, with or without smoothing."""

import copy
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import _checks
from ..optim import LSSGD
from ._ball import Ball
from ._data import check_unhooked, checked_batch_size, checked_targets, trainable

Callback = Callable[[int, nn.Module], object]


@dataclass(frozen=True)
class Trained:
    """A trained copy of the module. ``epsilon`` is infinite where there was no noise."""

    model: nn.Module
    epsilon: float
    noise_multiplier: float


def projected_sgd(
    module: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    radius: float,
    steps: int,
    batch_size: int,
    lr: float,
    sigma: float = 0.0,
    order: int = 1,
    output: str = "average",
    seed: int | None = None,
    callback: Callback | None = None,
) -> Trained:
    """Minimize the mean of ``(f(x) - y)^2 / 2`` within a ball around the weights. Not private.

    Args:
        module: Gives one number a row. It is copied, and left as it was.
        x: The rows.
        y: One target a row.
        radius: Of the ``Ball``.
        steps: Each is an ``LSSGD`` step and a projection in its norm.
        batch_size: Distinct rows a step, drawn afresh.
        lr: The learning rate, which stays constant.
        sigma: The smoothing strength; 0 gives SGD.
        order: The power of the Laplacian, from 1 to 8.
        output: The iterates' ``"average"``, a uniformly ``"random"`` one, or the ``"last"``.
        seed: Chooses the batches and the random iterate; None takes one from the system.
        callback: Called after each projection with the step, counted from 1, and the model.
    """
    descent = Descent(module, radius, steps, lr, sigma, order, output, seed)
    y = checked_targets(descent.model, x, y)
    batch_size = checked_batch_size(batch_size, len(x))
    generator = torch.Generator().manual_seed(descent.random.getrandbits(63))

    def take_steps() -> Iterator[int]:
        for step in range(1, descent.steps + 1):
            rows = torch.randperm(len(x), generator=generator)[:batch_size]
            row_losses(descent.model(x[rows]), y[rows]).mean().backward()
            descent.optimizer.step()
            descent.optimizer.zero_grad()
            yield step

    descent.follow(take_steps(), callback)
    return Trained(descent.result(), math.inf, 0.0)


def row_losses(outputs: Tensor, y: Tensor) -> Tensor:
    return (outputs.reshape(-1) - y).square() / 2


class Descent:
    """A copy of the module, and the loop that the private and the plain method share."""

    def __init__(
        self,
        module: nn.Module,
        radius: float,
        steps: int,
        lr: float,
        sigma: float,
        order: int,
        output: str,
        seed: int | None,
    ) -> None:
        check_unhooked(module)
        _checks.choice("output", output, ("average", "random", "last"))
        self.steps = _checks.count("steps", steps)
        self.random = random.Random(None if seed is None else _checks.count("seed", seed, 0))
        self._module, self.model = module, copy.deepcopy(module)
        if not module.training:  # otherwise, parts that were put in evaluation mode stay so
            self.model.train()
        self._params = list(trainable(self.model).values())
        self._ball = Ball(self._params, radius)
        self.optimizer = LSSGD(self._params, lr, sigma=sigma, order=order)
        self._sigma, self._order = sigma, order
        chosen = self.random.randint(1, self.steps) if output == "random" else self.steps
        self._kept = range(1 if output == "average" else chosen, chosen + 1)

    @torch.enable_grad()
    def follow(self, steps: Iterable[int], callback: Callback | None) -> None:
        """Project after each step, and leave the mean of the kept iterates in the model."""
        totals = [torch.zeros_like(param, dtype=torch.float64) for param in self._params]
        self.optimizer.zero_grad()
        for step in steps:
            self._ball.project_(self._sigma, order=self._order)
            if step in self._kept:
                for total, param in zip(totals, self._params, strict=True):
                    total += param.detach()
            if callback is not None:
                callback(step, self.model)
        with torch.no_grad():
            for total, param in zip(totals, self._params, strict=True):
                param.copy_(total / len(self._kept))

    def result(self) -> nn.Module:
        """A new copy with the model's state alone, and nothing that a pass has left on it."""
        result = copy.deepcopy(self._module)
        result.load_state_dict(self.model.state_dict())
        return result
