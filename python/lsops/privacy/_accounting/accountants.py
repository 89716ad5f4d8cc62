"""Accountants: two for Gaussian steps, and one for Laplace steps."""

import abc
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy import special, stats

from ... import _checks
from .._noise_source import MECHANISMS
from . import gaussian
from .history import Entry, History, extend, merged

_LEVELS, _GRID, _UNLIKELY = 8, 1024, 1e-20  # for Laplace steps whose noise varies


def create(name: str, mechanism: str) -> "Accountant":
    _checks.choice("mechanism", mechanism, MECHANISMS)
    if name == "gdp":
        raise ValueError(
            "accountant='gdp' is an approximation that can understate epsilon; use 'prv' or 'rdp'"
        )
    _checks.choice("accountant", name, ("prv", "rdp"))
    if mechanism == "laplace":
        return LaplaceAccountant()
    return TightPRV() if name == "prv" else WideRDP()


def with_history(accountant: "Accountant", history: History) -> "Accountant":
    """One of the same kind, which has counted these steps instead."""
    trial = copy.copy(accountant)
    trial.history = list(history)
    return trial


def other_mechanism(own: str, other: str) -> ValueError:
    return ValueError(
        f"this engine counts {own} steps, and cannot also count {other} ones; "
        "use a second engine, and add the two epsilons and the two deltas"
    )


def mechanism_of(accountant: "Accountant") -> str:
    return "laplace" if isinstance(accountant, LaplaceAccountant) else "gaussian"


class Accountant(abc.ABC):
    """Turns steps into epsilon. One of Opacus's has the same methods, and serves in its place."""

    _name: ClassVar[str]

    def __init__(self) -> None:
        self.history: list[Entry] = []

    def __len__(self) -> int:
        return len(self.history)

    @classmethod
    def mechanism(cls) -> str:
        """The name under which a state is saved."""
        return cls._name

    @abc.abstractmethod
    def get_epsilon(self, delta: float, *args: Any, **kwargs: Any) -> float:
        """An upper bound for ideal noise, which knows nothing of the sampler's tails or doubts."""

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        extend(self.history, noise_multiplier, sample_rate)

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """A hook for ``attach_step_hook`` that counts each step here."""

        def count_step(optimizer: Any) -> None:
            rate = min(sample_rate * optimizer.accumulated_iterations, 1.0)
            self.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=rate)

        return count_step

    def _account(self) -> Any:
        """The ``Account`` that an engine keeps on it, unless this is a shallow copy."""
        account = vars(self).get("_lsops_account")
        return account if account is not None and account.accountant is self else None

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """What Opacus's accountants save, with the ids of the runs and the doubts."""
        state = {} if destination is None else destination
        state.update(history=list(map(tuple, self.history)), mechanism=self.mechanism())
        if account := self._account():
            state["account"] = account.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Add a state's steps to those counted here. Outside an engine, they replace them."""
        account = self._account()
        if account and isinstance(state_dict, Mapping) and "runs" in state_dict:
            account.load(state_dict, [])  # an account alone, as from load_pickle
            return
        if not isinstance(state_dict, Mapping) or not {"history", "mechanism"} <= state_dict.keys():
            raise ValueError("expected an accountant's state_dict, with a history and a mechanism")
        if state_dict["mechanism"] != self.mechanism():
            raise ValueError(
                f"a budget counted by {state_dict['mechanism']} cannot be loaded into an "
                f"accountant that counts by {self.mechanism()}; make one of the same kind"
            )
        if account:
            account.load(state_dict.get("account"), state_dict["history"])
        else:
            self.history = list(state_dict["history"])


class WideRDP(Accountant):
    """The Renyi bound, at the best of the orders ``alphas``: by default, from 1.1 to 1024."""

    _name = "rdp"

    def get_epsilon(
        self, delta: float, alphas: Iterable[float] | None = None, *args: Any, **kwargs: Any
    ) -> float:
        orders = None if alphas is None else tuple(map(float, alphas))
        if orders is not None and not (orders and all(1 < order <= 1e5 for order in orders)):
            raise ValueError(f"alphas must be orders above 1 and at most 100000, got {alphas!r}")
        return gaussian.renyi_epsilon(merged(self.history), _checks.chance("delta", delta), orders)


class TightPRV(Accountant):
    """The bound from the privacy loss distribution.

    It chooses its own grid, so Opacus's ``eps_error`` and ``delta_error`` change nothing.
    """

    _name = "prv"

    def get_epsilon(self, delta: float, *args: Any, **kwargs: Any) -> float:
        return gaussian.tight_epsilon(merged(self.history), _checks.chance("delta", delta))


class LaplaceAccountant(Accountant):
    """Composes steps that are each ``ln(1 + q (e^(1/z) - 1))``-DP with delta 0."""

    _name = "laplace"

    def get_epsilon(self, delta: float, *args: Any, **kwargs: Any) -> float:
        if any(multiplier == 0 for multiplier, _, _ in self.history):
            return math.inf
        # The same logarithm in two forms: one cannot overflow, the other keeps small values exact.
        costs = [
            (math.log1p(q * math.expm1(1 / z)) if z > 0.01 else 1 / z + math.log(q + 1e-43), steps)
            for z, q, steps in merged(self.history)
        ]
        total = math.fsum(cost * steps for cost, steps in costs)
        if delta == 0 or total == 0:
            return total
        # Each step's loss lies within its cost, and has a mean of at most cost tanh(cost / 2).
        mean = sum(steps * cost * math.tanh(cost / 2) for cost, steps in costs)
        spread = math.sqrt(-2 * math.log(delta) * sum(steps * cost**2 for cost, steps in costs))
        costs.sort(reverse=True)
        size = -(-len(costs) // _LEVELS)
        levels = [
            (costs[k][0], sum(n for _, n in costs[k:][:size])) for k in range(len(costs))[::size]
        ]
        worst = [(costs[0][0], sum(steps for _, steps in costs))]
        return min(
            total, mean + spread, *(_composed(each, delta) for each in {(*levels,), (*worst,)})
        )


def _composed(levels: Sequence[tuple[float, int]], delta: float) -> float:
    """The best epsilon for any mechanisms of which so many steps are ``cost``-DP at each level.

    The worst of them is randomized response, whose privacy loss is +cost or -cost at each step.
    """
    parts = []
    for cost, steps in levels:
        lies = np.arange(steps + 1)
        parts.append(
            ((steps - 2 * lies) * cost, stats.binom.pmf(lies, steps, special.expit(-cost)))
        )
    losses, chances = parts.pop()
    for part in parts:
        (one, first), (two, second) = _coarse(losses, chances), _coarse(*part)
        losses, chances = np.add.outer(one, two).ravel(), np.outer(first, second).ravel()
    losses, chances = _coarse(losses, chances) if parts else (losses, chances)

    def delta_at(epsilon: float) -> float:
        return float(chances @ -np.expm1(np.minimum(epsilon - losses, 0)))

    return gaussian.invert(delta_at, delta, sum(cost * steps for cost, steps in levels))


def _coarse(losses: Any, chances: Any) -> tuple[Any, Any]:
    """With each loss rounded up to a grid over the likely ones, or else to the largest."""
    likely = losses[chances > _UNLIKELY]
    grid = np.append(np.linspace(likely.min(), likely.max(), _GRID), losses.max())
    return grid, np.bincount(grid.searchsorted(losses), chances, len(grid))
