"""Accountants: Opacus's for Gaussian steps, set to be tight, and one for Laplace steps."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from opacus.accountants import IAccountant, PRVAccountant, RDPAccountant, create_accountant
from scipy import optimize, special, stats

History = Sequence[tuple[float, float, int]]  # noise multiplier, sampling rate, steps

# Opacus's orders end at 63, which is too low for an epsilon under about 0.3.
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024]
_RELATIVE_ERROR = 0.01
_LARGEST_ERROR = 0.01
_LARGEST_GRID = 1 << 22
_LARGEST_PRV_EPSILON = 200  # beyond this the PRV accountant's exponentials overflow


def create(name: str, mechanism: str) -> IAccountant:
    if name == "gdp":
        raise ValueError(
            "accountant='gdp' is an approximation that can understate epsilon; use 'prv' or 'rdp'"
        )
    known: dict[str, Callable[[], IAccountant]] = {"prv": _TightPRV, "rdp": _WideRDP}
    gaussian: IAccountant = known[name]() if name in known else create_accountant(name)
    return LaplaceAccountant() if mechanism == "laplace" else gaussian


def mechanism_of(accountant: IAccountant) -> str:
    return "laplace" if isinstance(accountant, LaplaceAccountant) else "gaussian"


def is_gaussian_hook(hook: Callable[..., Any]) -> bool:
    """Whether ``hook`` came from a Gaussian accountant's ``get_optimizer_hook_fn``."""
    if not getattr(hook, "__qualname__", "").startswith("IAccountant.get_optimizer_hook_fn"):
        return False
    return mechanism_of(inspect.getclosurevars(hook).nonlocals["self"]) == "gaussian"


class _WideRDP(RDPAccountant):
    def get_epsilon(self, delta: float, alphas: Any = None, **kwargs: Any) -> float:
        return max(0.0, float(super().get_epsilon(delta, _ORDERS if alphas is None else alphas)))


class _TightPRV(PRVAccountant):
    """An upper bound on epsilon, whose slack shrinks with epsilon."""

    def get_epsilon(
        self,
        delta: float,
        *,
        eps_error: float | None = None,
        delta_error: float | None = None,
        **kwargs: Any,
    ) -> float:
        if any(multiplier == 0 for multiplier, _, _ in self.history):
            return math.inf
        merged: dict[tuple[float, float], int] = {}
        for multiplier, rate, steps in self.history:
            merged[multiplier, rate] = merged.get((multiplier, rate), 0) + steps
        history = tuple((*setting, steps) for setting, steps in merged.items())
        return _gaussian_epsilon(history, delta, eps_error, delta_error) if history else 0.0


@functools.lru_cache(maxsize=256)
def _gaussian_epsilon(
    history: History, delta: float, eps_error: float | None, delta_error: float | None
) -> float:
    if all(rate == 1 for _, rate, _ in history):
        return _unsampled_epsilon(math.sqrt(sum(steps / z**2 for z, _, steps in history)), delta)
    rdp, prv = create("rdp", "gaussian"), PRVAccountant()
    rdp.history = prv.history = list(history)
    # Both warn when a bound that only sizes the grid, or is only the fallback, could be tighter.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        loose = rdp.get_epsilon(delta)
        if not 0 < loose < _LARGEST_PRV_EPSILON:
            return loose
        if eps_error is None:
            # The grid spans about 2 (1.5 loose + 3), at a spacing of eps_error / fineness.
            fineness = math.sqrt(sum(steps for *_, steps in history) * math.log(12e3 / delta) / 2)
            affordable = (3 * loose + 6) * fineness / _LARGEST_GRID
            eps_error = max(min(_RELATIVE_ERROR * loose, _LARGEST_ERROR), affordable)
        try:
            tight = prv.get_epsilon(delta, eps_error=eps_error, delta_error=delta_error)  # type: ignore[arg-type]
        except (RuntimeError, ValueError):  # the grid cannot resolve this delta or this noise
            return loose
    return max(0.0, float(tight)) if tight < loose else loose


def _unsampled_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of one Gaussian release whose sensitivity is ``mu`` standard deviations."""

    def delta_at(epsilon: float) -> float:
        tail = math.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))
        return float(special.ndtr(mu / 2 - epsilon / mu) - tail)

    return _invert(delta_at, delta, mu * (mu / 2 + math.sqrt(-2 * math.log(delta))))


def _invert(delta_at: Callable[[float], float], delta: float, enough: float) -> float:
    """The least epsilon up to ``enough`` with ``delta_at(epsilon) <= delta``, rounded up."""
    if delta_at(0.0) <= delta:
        return 0.0
    tolerance = 1e-12 * enough
    root = optimize.brentq(lambda epsilon: delta_at(epsilon) - delta, 0, enough, xtol=tolerance)
    return min(enough, float(root) + 2 * tolerance)


class LaplaceAccountant(IAccountant):
    """Composes steps that are each ``ln(1 + q (e^(1/z) - 1))``-DP with delta 0."""

    def __init__(self) -> None:
        self.history: list[tuple[float, float, int]] = []

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        same = self.history and self.history[-1][:2] == (noise_multiplier, sample_rate)
        earlier = self.history.pop()[2] if same else 0
        self.history.append((noise_multiplier, sample_rate, earlier + 1))

    def get_epsilon(self, delta: float, *args: Any, **kwargs: Any) -> float:
        if any(multiplier == 0 for multiplier, _, _ in self.history):
            return math.inf
        # The same logarithm in two forms: one cannot overflow, the other keeps small values exact.
        costs = [
            (math.log1p(q * math.expm1(1 / z)) if z > 0.01 else 1 / z + math.log(q + 1e-43), steps)
            for z, q, steps in self.history
        ]
        total = math.fsum(cost * steps for cost, steps in costs)
        if delta == 0 or total == 0:
            return total
        # Each step's loss lies within its cost, and has a mean of at most cost tanh(cost / 2).
        mean = sum(steps * cost * math.tanh(cost / 2) for cost, steps in costs)
        spread = math.sqrt(-2 * math.log(delta) * sum(steps * cost**2 for cost, steps in costs))
        worst = _composed_epsilon(max(costs)[0], sum(steps for _, steps in costs), delta)
        return min(total, mean + spread, worst)

    def __len__(self) -> int:
        return len(self.history)

    @classmethod
    def mechanism(cls) -> str:
        return "laplace"


def _composed_epsilon(cost: float, steps: int, delta: float) -> float:
    """The best epsilon for any ``steps`` mechanisms that are each ``cost``-DP.

    The worst of them is randomized response, whose privacy loss is +cost or -cost at each step.
    """
    lies = np.arange(steps // 2 + 1)
    losses = (steps - 2 * lies) * cost
    chances = stats.binom.pmf(lies, steps, special.expit(-cost))

    def delta_at(epsilon: float) -> float:
        return float(chances @ -np.expm1(np.minimum(epsilon - losses, 0)))

    return _invert(delta_at, delta, steps * cost)
