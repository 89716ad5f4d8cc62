"""Upper bounds on the epsilon of Poisson-sampled Gaussian steps, in bounded time and memory.

The modules that call ``dp-accounting`` are imported on first use, since its import is slow.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from .history import Entry, History, merged

_ORDERS = (
    *(tenths / 10 for tenths in range(11, 110)),
    *range(11, 65),
    *(80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),  # for an epsilon under about 0.3
)
_FEW_SETTINGS = 8
_LEVELS = 192
_MOST_NOISE = 1e100  # whose square is still a float
_MARGIN = 1.001  # for the rounding in the grid's masses


def rounded(history: History, levels: int) -> tuple[Entry, ...]:
    """About ``levels`` settings, with multipliers rounded down and rates up, which is sound.

    A step's cost grows like q^2 (exp(1 / z^2) - 1). Levels spaced evenly in the integral of the
    square root of the cost's density add the least to the total.
    """
    if len(history) <= levels:
        return tuple(history)
    multipliers, rates, steps = (np.array(column) for column in zip(*history, strict=True))
    if len(set(rates)) > levels // 2:
        ladder = np.geomspace(rates.min(), rates.max(), max(levels // 8, 2))
        rates = ladder[np.searchsorted(ladder, rates).clip(max=len(ladder) - 1)]
    share = max(levels // len(set(rates)), 1)
    for rate in set(rates):
        members = np.flatnonzero(rates == rate)
        members = members[np.argsort(multipliers[members])]
        power = multipliers[members] ** -2.0
        log_cost = power + np.log(-np.expm1(-power))
        density = steps[members] * np.exp((log_cost - log_cost[0]).clip(min=-50))
        distance = np.sqrt(density[1:] * np.abs(np.diff(log_cost))).cumsum()
        level = np.append(0, distance * (share / (distance.max(initial=0) + 1e-300))).astype(int)
        multipliers[members] = multipliers[members[np.searchsorted(level, level)]]
    return merged(zip(multipliers.tolist(), rates.tolist(), steps.tolist(), strict=True))


@functools.lru_cache(maxsize=256)
def renyi_epsilon(
    history: tuple[Entry, ...], delta: float, orders: tuple[float, ...] | None = None
) -> float:
    """The Renyi bound, at the best of the orders.

    Fractional orders are slow, so whole ones, on a coarse copy of the settings, narrow the search.
    """
    from . import renyi

    history = _costly(history)
    if not history:
        return 0.0
    if min(history)[0] < 1 / _MOST_NOISE:
        return math.inf
    if len(history) <= _FEW_SETTINGS and orders is not None:
        return renyi.best(history, delta, orders)[0]
    ladder, coarse = sorted(orders or _ORDERS), rounded(history, _FEW_SETTINGS)
    best = renyi.best(coarse, delta, [order for order in ladder if order % 1 == 0] or ladder)[1]
    value, best = renyi.best(coarse, delta, [order for order in ladder if abs(order - best) < 1])
    if len(history) <= _FEW_SETTINGS:
        return value
    nearby = ladder[max(ladder.index(best) - 1, 0) : ladder.index(best) + 4]
    return renyi.best(rounded(history, _LEVELS), delta, nearby)[0]


@functools.lru_cache(maxsize=256)
def tight_epsilon(history: tuple[Entry, ...], delta: float) -> float:
    """The bound from the privacy loss distribution, or another where that is lower."""
    history = _costly(history)
    if not history:
        return 0.0
    if min(history)[0] < 1 / _MOST_NOISE:
        return math.inf
    unsampled = _unsampled_epsilon(math.sqrt(sum(steps / z**2 for z, _, steps in history)), delta)
    if all(rate == 1 for _, rate, _ in history):
        return unsampled
    from . import loss_distribution

    loose = min(unsampled, renyi_epsilon(rounded(history, _FEW_SETTINGS), delta))
    with np.errstate(all="ignore"):
        curve = loss_distribution.delta_curve(rounded(history, _LEVELS), delta)
        tight = invert(curve, delta, loose) * _MARGIN
    return tight if tight < loose else min(loose, renyi_epsilon(history, delta))


def _costly(history: History) -> tuple[Entry, ...]:
    """The steps that can use an example. Opacus's hook gives rates above 1 for joined batches."""
    return merged((min(z, _MOST_NOISE), min(q, 1), steps) for z, q, steps in history if q)


def _unsampled_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of one Gaussian release whose sensitivity is ``mu`` standard deviations."""

    def delta_at(epsilon: float) -> float:
        tail = math.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))
        return float(special.ndtr(mu / 2 - epsilon / mu) - tail)

    enough = mu * (mu / 2 + math.sqrt(-2 * math.log(delta)))
    return invert(delta_at, delta, enough) if mu < 1e4 else enough  # or the exponent cancels


def invert(delta_at: Callable[[float], float], delta: float, enough: float) -> float:
    """The least epsilon up to ``enough`` with ``delta_at(epsilon) <= delta``, rounded up."""
    if delta_at(0.0) <= delta:
        return 0.0
    if delta_at(enough) > delta:
        return enough
    tolerance = 1e-12 * enough
    root = optimize.brentq(lambda epsilon: delta_at(epsilon) - delta, 0, enough, xtol=tolerance)
    return min(enough, float(root) + 2 * tolerance)
