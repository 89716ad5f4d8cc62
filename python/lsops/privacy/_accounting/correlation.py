"""Chooses the length of the blocks of steps within which noise is correlated."""

import functools
import math
import warnings
from typing import Any

import numpy as np

from . import accountants, budget

_RATIO = 2**0.5  # between the lengths that are tried


def summed_noise(length: int, steps: int) -> float:
    """The standard deviation of the noise in the sum of the steps so far, at a multiplier of 1.

    It is the root of the mean variance over all steps.
    """
    whole, rest = divmod(steps, length)
    block, last = _variances(length), _variances(rest)
    earlier = length * whole * (whole - 1) / 2 + rest * whole  # finished blocks, over all steps
    return math.sqrt((earlier * block[-1] + whole * block.sum() + last.sum()) / steps)


def _variances(length: int) -> np.ndarray:
    """After each step of a block: the latest draw is whole, and earlier ones nearly cancel."""
    weights = np.sqrt(np.arange(length, 0, -1))
    left_over = np.diff(weights, prepend=weights[:1]) ** 2
    return np.asarray(weights**2 + left_over.cumsum())


@functools.lru_cache(maxsize=64)
def best_length(epsilon: float, delta: float, rate: float, steps: int, longest: int) -> int:
    """The length that leaves the least summed noise, for a unit's chance to be in one step.

    Longer blocks cancel more noise, and gain less from sampling. So the error may fall or rise at
    first, and fall again towards a rate of 1, and all scales have to be tried.
    """
    accountant = accountants.create("prv", "gaussian")

    @functools.cache
    def error(length: int) -> float:
        goal: Any = {"target": epsilon, "delta": delta, "rate": min(rate * length, 1.0)}
        blocks = -(-steps // length)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                multiplier = budget.calibrate(
                    accountant, **goal, steps=blocks, elements=0, tolerance=None, options={}
                )
        except ValueError:
            return math.inf
        return multiplier * summed_noise(length, steps)

    def even(length: float) -> int:
        """The nearest length that wastes little of the last block, which counts in full."""
        blocks = max(round(steps / max(length, 1)), -(-steps // longest))
        return -(-steps // blocks)

    coarse = min({even(longest / 2**k) for k in range(longest.bit_length() + 1)} | {1}, key=error)
    near = min((coarse, even(coarse / _RATIO), even(coarse * _RATIO)), key=error)
    return min((near, even(near / _RATIO**0.5), even(near * _RATIO**0.5)), key=error)
