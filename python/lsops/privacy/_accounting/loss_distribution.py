"""``dp-accounting``'s privacy loss distributions, on a grid that is chosen to suit the steps.

Its default grid is too coarse for much noise, and takes gigabytes for little. Any grid gives an
upper bound, so the choices here decide only the slack and the cost.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss

from .history import History, count

_SLACK = 1e-3  # the share of delta for the tails that are cut off, and the one for rounding
_KNOT_GAP = 0.01  # of the loss, far from 0
_LARGEST_GRID = 1 << 20
_WORK = 1 << 24  # grid points, over all settings
_FINEST = 1e-9
_MOST_STEPS = 3 * 10**7
_NOISE_RANGE = (0.05, 1e6)
_LEAST_RATE = 1e-10


def delta_curve(history: History, delta: float) -> Callable[[float], float]:
    """A bound on delta for each epsilon, sharp near ``delta``. It is 1 where no grid serves."""
    steps = count(history)
    # An error in one step's transform is multiplied by the steps, and can hide a small delta.
    errors = 8 * (steps + 16 * len(history))
    dtype = np.float64 if errors * np.finfo(float).eps < _SLACK * delta else np.longdouble
    rounding = errors * float(np.finfo(dtype).eps)
    if rounding > delta / 2 or steps > _MOST_STEPS or min(history)[0] < _NOISE_RANGE[0]:
        return lambda epsilon: 1.0
    history = [(min(z, _NOISE_RANGE[1]), max(q, _LEAST_RATE), n) for z, q, n in history]
    tail = max(_SLACK * delta, rounding) / 3
    cut = math.log(tail / steps)
    spacing = _spacing(history, cut)

    def composed(adjacency: AdjacencyType) -> Any:
        total = nothing = pld_pmf.DensePLDPmf(spacing, 0, np.ones(1, dtype), 0.0, True)
        for z, q, n in history:
            loss = GaussianPrivacyLoss(
                z, sampling_prob=q, adjacency_type=adjacency, log_mass_truncation_bound=cut
            )
            step = nothing.compose(_on_grid(loss, spacing))  # which gives it the dtype
            run = step.self_compose(n, tail / len(history)) if n > 1 else step
            total = total.compose(run, tail / len(history))
        return total

    both = [composed(AdjacencyType.REMOVE), composed(AdjacencyType.ADD)]
    return lambda epsilon: rounding + float(max(pmf.get_delta_for_epsilon(epsilon) for pmf in both))


def _on_grid(loss: GaussianPrivacyLoss, spacing: float) -> Any:
    """One step, from its exact delta at knots that thin out as the loss grows."""
    bounds: Any = loss.connect_dots_bounds()
    low = min(math.floor(bounds.epsilon_lower / spacing), -1)
    high = max(math.ceil(bounds.epsilon_upper / spacing), 1)
    ladder = np.exp(np.arange(0, math.log(max(high, -low)), _KNOT_GAP)).astype(int)
    knots = np.unique(np.concatenate([[low, 0, high], ladder, -ladder]).clip(low, high))
    deltas = np.minimum.accumulate(loss.get_delta_for_epsilon((knots * spacing).tolist()))
    return pld_pmf.create_pmf_pessimistic_connect_dots(spacing, knots, deltas).to_dense_pmf()


def _spacing(history: History, cut: float) -> float:
    """A step of the grid that adds about 0.1% to epsilon, or the least that is affordable."""
    z, q, steps = (np.array(column, float)[:, None] for column in zip(*history, strict=True))
    draws = np.linspace(-1, 1, 201) * math.sqrt(-2 * cut)
    density = np.exp(-(draws**2) / 2) / np.exp(-(draws**2) / 2).sum()
    # The loss at each draw of the noise, without the example in the batch and with it.
    chances = np.hstack([(1 - q) * density, q * density])
    exponents = np.hstack([draws / z - 0.5 / z**2, draws / z + 0.5 / z**2])
    losses = np.logaddexp(np.log1p(-q), np.log(q) + exponents)
    deviations = losses - (chances * losses).sum(1, keepdims=True)
    variances = (steps * chances * deviations**2).sum(1)
    spans, spread = np.ptp(losses, axis=1), math.sqrt(variances.sum())

    wanted = min(spread / math.sqrt(count(history)) / 12, spread / 100, 0.02)
    width = (variances / spans).sum() + 6 * spans.max() + 20 * spread  # as the library bounds it
    return float(max(wanted, width / min(_LARGEST_GRID, _WORK / len(history)), _FINEST))
