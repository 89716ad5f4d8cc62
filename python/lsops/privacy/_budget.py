"""From steps to the epsilon that may be claimed, and from a target epsilon to the noise."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from opacus.accountants import IAccountant

from .. import _checks
from ._accountants import History, mechanism_of
from ._mechanisms import _NEGLIGIBLE_DELTA

# The samplers' tails have 64 bits, so the draws end here, in units of the noise's scale.
_NORMAL_REACH = math.sqrt(2 * 65 * math.log(2))
_LAPLACE_REACH = 64 * math.log(2)
_NOISE_RANGE = (1e-3, 1e9)


def check_delta(name: str, value: Any, mechanism: str) -> float:
    delta = _checks.number(name, value)
    if not (0 < delta < 1 or (delta == 0 and mechanism == "laplace")):
        raise ValueError(
            f"{name} must lie between 0 and 1, and can be 0 only with Laplace noise, got {delta!r}"
        )
    return delta


def tail_delta(history: History, mechanism: str, elements: int) -> float:
    """A bound on the chance of an output that a neighbouring data set's noise cannot reach."""

    def normal(shift: float) -> float:
        return math.exp(-(max(_NORMAL_REACH - shift, 0) ** 2) / 2)

    def laplace(shift: float) -> float:
        return math.exp(min(shift - _LAPLACE_REACH, 0))

    beyond, small = (normal, 0.25) if mechanism == "gaussian" else (laplace, 0.0)
    return sum(steps * (elements * beyond(small) + beyond(1 / z)) for z, _, steps in history)


def epsilon(
    accountant: IAccountant, delta: float, elements: int, options: Mapping[str, Any]
) -> float:
    """The accountant's epsilon after the tails' share of delta; infinite if they take too much."""
    history: History = accountant.history
    if not history:
        return 0.0
    if any(multiplier == 0 for multiplier, _, _ in history):
        return math.inf
    tails = tail_delta(history, mechanism_of(accountant), elements)
    if tails > (delta / 2 if delta else _NEGLIGIBLE_DELTA):
        return math.inf
    return float(accountant.get_epsilon(max(delta - tails, 0.0), **options))


def calibrate(
    accountant: IAccountant,
    *,
    target: float,
    tolerance: float,
    delta: float,
    rate: float,
    steps: int,
    elements: int,
    options: Mapping[str, Any],
) -> float:
    """A noise multiplier whose ``epsilon`` is at most ``tolerance`` below ``target``."""
    trial = copy.copy(accountant)

    def spent(multiplier: float) -> float:
        trial.history = [(multiplier, rate, steps)]
        return epsilon(trial, delta, elements, options)

    # The central limit theorem's answer, as a first guess.
    mu = min(target, math.sqrt(4 * target)) / 4
    guess = 1 / math.sqrt(math.log1p(mu**2 / (rate**2 * steps)) + 1e-18)
    return _search(spent, guess, target, tolerance)


def _search(
    spent: Callable[[float], float], guess: float, target: float, tolerance: float
) -> float:
    """Secant steps between logarithms, where the curve is nearly a line, kept within a bracket.

    An evaluation can take a second, and this needs about four.
    """
    low, high = bounds = [math.log(end) for end in _NOISE_RANGE]
    aim = math.log(target - min(tolerance, target) / 2)
    x, slope, last = min(max(math.log(guess), low), high), -1.0, None
    while high - low > 1e-6:
        value = spent(math.exp(x))
        if target - tolerance <= value <= target:
            return math.exp(x)
        low, high = (x, high) if value > target else (low, x)
        if 0 < value < math.inf:
            y = math.log(value)
            if last is not None:
                slope = min((y - last[1]) / (x - last[0]), -0.1)
            last = x, y
            x += (aim - y) / slope
        if not low < x < high:
            x = (low + high) / 2
    if high == bounds[1]:
        raise ValueError(f"no noise multiplier reaches target_epsilon={target!r} at this delta")
    return math.exp(high)
