"""From steps to the epsilon that may be claimed, and from a target epsilon to the noise."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ... import _checks
from .accountants import Accountant, mechanism_of, with_history
from .history import History, count

NEGLIGIBLE_DELTA = 1e-7  # what the tails may add to a guarantee that is stated without delta
# The samplers' tails have 64 bits, so the draws end here, in units of the noise's scale.
_NORMAL_REACH = math.sqrt(2 * 65 * math.log(2))
_LAPLACE_REACH = 64 * math.log(2)
OPTIONS = ("alphas", "eps_error", "delta_error")  # of the accountants
_TOLERANCE = 0.005  # of the target epsilon
_NOISE_RANGE = (1e-3, 1e9)


def check_delta(name: str, value: Any, mechanism: str) -> float:
    delta = _checks.number(name, value)
    if not (0 < delta < 1 or (delta == 0 and mechanism == "laplace")):
        raise ValueError(
            f"{name} must lie between 0 and 1, and can be 0 only with Laplace noise, got {delta!r}"
        )
    return delta


def warn_of_large_delta(delta: float, units: int) -> None:
    """Warn if publishing one of so many units at random would meet this delta."""
    if delta * units >= 1:
        warnings.warn(
            f"delta={delta:g} promises nothing for {units} examples or people, since publishing "
            f"one of them at random would meet it; choose a delta well below {1 / units:.2g}",
            stacklevel=3,
        )


def tail_delta(history: History, mechanism: str, elements: int) -> float:
    """A bound on the chance of an output that a neighbouring data set's noise cannot reach.

    An example can shift the sum that far only in a step that draws it.
    """

    def normal(shift: float) -> float:
        return math.exp(-(max(_NORMAL_REACH - shift, 0) ** 2) / 2)

    def laplace(shift: float) -> float:
        return math.exp(min(shift - _LAPLACE_REACH, 0))

    beyond, small = (normal, 0.25) if mechanism == "gaussian" else (laplace, 0.0)
    return sum(steps * (elements * beyond(small) + q * beyond(1 / z)) for z, q, steps in history)


def _tail_allowance(delta: float) -> float:
    return delta / 2 if delta else NEGLIGIBLE_DELTA


def epsilon(
    accountant: Accountant, delta: float, elements: int, options: Mapping[str, Any]
) -> float:
    """The accountant's epsilon after the tails' share of delta; infinite if they take too much."""
    history: History = accountant.history
    if not history:
        return 0.0
    if any(multiplier == 0 for multiplier, _, _ in history):
        return math.inf
    tails = tail_delta(history, mechanism_of(accountant), elements)
    if tails > _tail_allowance(delta):
        return math.inf
    return float(accountant.get_epsilon(max(delta - tails, 0.0), **options))


def claim(accountant: Accountant, delta: Any, elements: int, options: Mapping[str, Any]) -> float:
    """``epsilon`` for a user's delta, with a warning that explains an infinite one."""
    delta = check_delta("delta", delta, mechanism_of(accountant))
    spent = epsilon(accountant, delta, elements, options)
    if spent == math.inf and all(entry[0] > 0 for entry in accountant.history):
        warnings.warn(
            f"no epsilon is claimed at delta={delta!r}: with so little noise, or so many "
            "parameters and steps, the ends of the sampler's tails would use up that delta",
            stacklevel=4,
        )
    return spent


def calibrate(
    accountant: Accountant,
    *,
    target: float,
    tolerance: float | None,
    delta: float,
    rate: float,
    steps: int,
    elements: int,
    options: Mapping[str, Any],
    earlier: History = (),
) -> float:
    """A noise multiplier whose ``epsilon`` is at most ``tolerance`` below ``target``.

    The target covers the ``earlier`` steps too. The accountant's own history is not read.
    """
    target = _checks.positive("target_epsilon", target)
    tolerance = _TOLERANCE * target if tolerance is None else tolerance
    tolerance = _checks.positive("epsilon_tolerance", tolerance)
    delta = check_delta("target_delta", delta, mechanism_of(accountant))
    trial = with_history(accountant, earlier)
    if earlier and (before := epsilon(trial, delta, elements, options)) >= target:
        raise ValueError(
            f"the {count(earlier)} steps already taken have spent epsilon {before:.4g} at "
            f"delta={delta:g}, which leaves nothing of the target of {target:g}; raise the target "
            "to cover them and the new steps"
        )

    def spent(multiplier: float) -> float:
        trial.history = [*earlier, (multiplier, rate, steps)]
        return epsilon(trial, delta, elements, options)

    def has_claim(multiplier: float) -> bool:
        tails = tail_delta([*earlier, (multiplier, rate, steps)], mechanism_of(trial), elements)
        return tails <= _tail_allowance(delta)

    # The central limit theorem's answer, as a first guess.
    mu = min(target, math.sqrt(4 * target)) / 4
    guess = 1 / math.sqrt(math.log1p(mu**2 / (rate**2 * steps)) + 1e-18)
    least = _least_noise(has_claim)
    if least == _NOISE_RANGE[1]:
        raise ValueError(
            f"no noise multiplier reaches target_epsilon={target!r}: over {steps} steps on "
            f"{elements} parameters, the ends of the sampler's tails would use up "
            f"delta={delta!r}; raise delta, take fewer steps or train fewer parameters"
        )
    multiplier = _search(spent, guess, least, target, tolerance)
    if multiplier == least and spent(least) < target - tolerance:
        warnings.warn(
            f"these steps spend epsilon {spent(multiplier):.3g}, not target_epsilon={target:g}: "
            f"with a noise multiplier under {multiplier:.3g}, the ends of the sampler's tails "
            "would use up delta, and no epsilon could be claimed",
            stacklevel=3,
        )
    return multiplier


def _least_noise(has_claim: Callable[[float], bool]) -> float:
    """The smallest multiplier whose tails leave an epsilon to claim."""
    low, high = _NOISE_RANGE
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if has_claim(middle) else (middle, high)
    return high


def _search(
    spent: Callable[[float], float], guess: float, least: float, target: float, tolerance: float
) -> float:
    """Secant steps between logarithms, where the curve is nearly a line, kept within a bracket.

    An evaluation can take a second, and this needs about four.
    """
    low, high = bounds = math.log(least), math.log(_NOISE_RANGE[1])
    aim = math.log(target - min(tolerance, target) / 2)
    x, slope, last = min(max(math.log(guess), low), high), -1.0, None
    while high - low > 1e-6:
        multiplier = least if x == bounds[0] else math.exp(x)
        value = spent(multiplier)
        if value <= target and (value >= target - tolerance or multiplier == least):
            return multiplier
        low, high = (x, high) if value > target else (low, x)
        if 0 < value < math.inf:
            y = math.log(value)
            if last is not None:
                slope = min((y - last[1]) / (x - last[0]), -0.01)
            last = x, y
            x += (aim - y) / slope
        if x <= low == bounds[0] and multiplier != least:
            x = low
        elif not low < x < high:
            x = (low + high) / 2
    if high == bounds[1]:
        raise ValueError(f"no noise multiplier reaches target_epsilon={target!r} at this delta")
    return math.exp(high)
