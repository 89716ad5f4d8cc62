"""A schedule for the smoothing strength."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _checks


class SigmaScheduler:
    """Sets every smoothing param group's ``sigma`` to ``schedule(k)``.

    ``k`` is 0 on construction and counts the calls of ``step``, which follow the optimizer's as an
    LR scheduler's do. A group that starts at 0 beside others that smooth stays so. The state
    holds ``k`` and not the function.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Callable[[int], float]) -> None:
        if not any("sigma" in group for group in optimizer.param_groups):
            raise TypeError(f"{type(optimizer).__name__} has no sigma; use one from lsops.optim")
        self.optimizer = optimizer
        self._schedule = schedule
        sigmas = [group["sigma"] for group in self._groups()]
        self._off = {index for index, sigma in enumerate(sigmas) if sigma == 0 and any(sigmas)}
        self._go_to(0)

    def _go_to(self, k: int) -> None:
        sigma = _checks.nonnegative("sigma", self._schedule(k))
        for group in (each for index, each in enumerate(self._groups()) if index not in self._off):
            if isinstance(group["sigma"], torch.Tensor) and group["sigma"].is_floating_point():
                group["sigma"].fill_(sigma)
            else:
                group["sigma"] = sigma
        self.last_epoch = k

    def _groups(self) -> list[dict[str, Any]]:
        return [group for group in self.optimizer.param_groups if "sigma" in group]

    def step(self) -> None:
        self._go_to(self.last_epoch + 1)

    def get_last_sigma(self) -> list[float]:
        """Each group's current sigma."""
        return [float(group["sigma"]) for group in self._groups()]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._go_to(_checks.count("last_epoch", state_dict["last_epoch"], minimum=0))
