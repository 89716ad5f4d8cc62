"""All that decides a run's privacy, and nothing that decides only its speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _checks
from ._accounting import budget, correlation
from ._clipping.bounds import is_per_layer
from ._noise_source import MECHANISMS
from ._release import STRATEGIES


class Schedule(NamedTuple):
    """A plan, worked out for a number of units.

    Attributes:
        rate: Each unit's chance to be in a release.
        period: The steps that count as one release: those of a shuffled epoch, or of a block
            with correlated noise, or else 1.
    """

    steps: int
    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a ``PrivateRun`` may spend, and how. Give epsilon or the noise, and epochs or steps.

    Args:
        delta: Well below 1 / the number of units.
        batch_size: The units in a step, over all processes; under Poisson sampling, on average.
        epsilon: What the whole run spends at most.
        noise_multiplier: The noise over the bound; 0 is for debugging.
        max_grad_norm: The bound on a unit's gradient, or one for each trainable parameter. None
            scales each gradient by 1 / (its norm + 0.01), so that there is nothing to tune.
        sampling: "poisson", or "shuffle" for fixed batches that use each unit once an epoch.
        max_records: The most records of one unit in a step, chosen at random; None takes all.
        correlation: So many steps in a row get noise that largely cancels in their sum. "auto"
            takes the number that leaves the least, which may be 1.
        size: A public count of the units, in place of the data's own.
        mechanism: "gaussian" clips in the L2 norm, "laplace" in the L1 norm.
        strategy: "noise_then_smooth", "smooth_then_noise" to smooth before clipping, or "sharpen"
            to sharpen before clipping and again after the noise.
        monitor: Release ``run.statistics()`` too, for 1.9% more noise on the gradient.
        clipping: "fixed", or "adaptive" for a bound that starts at ``max_grad_norm`` and follows
            the ``quantile`` of the gradients' norms. That turns ``monitor`` on.
    """

    delta: float
    batch_size: int
    epsilon: float | None = None
    noise_multiplier: float | None = None
    epochs: float | None = None
    steps: int | None = None
    max_grad_norm: float | Sequence[float] | None = None
    sampling: str = "poisson"
    max_records: int | None = None
    correlation: int | str = 1
    size: int | None = None
    mechanism: str = "gaussian"
    strategy: str = "noise_then_smooth"
    monitor: bool = False
    clipping: str = "fixed"
    quantile: float = 0.5

    def __post_init__(self) -> None:
        for pair in ("epsilon", "noise_multiplier"), ("epochs", "steps"):
            one, other = (getattr(self, name) for name in pair)
            if (one is None) == (other is None):
                raise ValueError(
                    f"give exactly one of {' and '.join(pair)}, got {one!r} and {other!r}"
                )
        _checks.choice("sampling", self.sampling, ("poisson", "shuffle"))
        _checks.choice("mechanism", self.mechanism, MECHANISMS)
        _checks.choice("strategy", self.strategy, STRATEGIES)
        _checks.choice("clipping", self.clipping, ("fixed", "adaptive"))
        if not isinstance(self.monitor, bool):
            raise TypeError(f"monitor must be True or False, got {self.monitor!r}")
        if self.clipping == "adaptive" and self.max_grad_norm is None:
            raise ValueError("clipping='adaptive' needs a max_grad_norm to start from, such as 1.0")
        if not 0 < _checks.number("quantile", self.quantile) < 1:
            raise ValueError(f"quantile must lie between 0 and 1, got {self.quantile!r}")
        if self.quantile != 0.5 and self.clipping != "adaptive":
            raise ValueError("quantile is what an adaptive bound follows; give clipping='adaptive'")
        checked: dict[str, Any] = {
            "monitor": self.monitor or self.clipping == "adaptive",
            "quantile": float(self.quantile),
            "correlation": self._checked_correlation(),
            "delta": budget.check_delta("delta", self.delta, self.mechanism),
            "batch_size": _checks.count("batch_size", self.batch_size),
        }
        for name, check in _OPTIONAL.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = check(name, value)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def _may_correlate(self) -> bool:
        return self.sampling == "poisson" and self.mechanism == "gaussian"

    def _checked_correlation(self) -> int | str:
        if isinstance(self.correlation, str):
            _checks.choice("correlation, unless it is a number,", self.correlation, ("auto",))
            if self.epsilon is None:
                raise ValueError(
                    "correlation='auto' compares the choices at one epsilon; give epsilon in place "
                    "of noise_multiplier, or give a number of steps"
                )
            return self.correlation
        length = _checks.count("correlation", self.correlation)
        if length > 1 and not self._may_correlate:
            raise ValueError(
                f"correlation={length} needs sampling='poisson' and mechanism='gaussian'; use "
                "those, or leave correlation at 1"
            )
        return length

    def schedule(self, units: int) -> Schedule:
        size = self.size or units
        if self.batch_size > size:
            raise ValueError(f"batch_size must be at most the {size} units, got {self.batch_size}")
        period = 1 if self.sampling == "poisson" else -(-size // self.batch_size)
        rate = self.batch_size / size if self.sampling == "poisson" else 1.0
        steps = self.steps or math.ceil((self.epochs or 0) * period / rate * (1 - 1e-12))
        if not self._may_correlate:
            return Schedule(steps, rate, period)
        longest, length = size // self.batch_size, self.correlation
        if isinstance(length, str):
            assert self.epsilon is not None
            length = correlation.best_length(self.epsilon, self.delta, rate, steps, longest)
        if length > longest:
            raise ValueError(
                f"correlation={length} would draw {length} batches of {self.batch_size} at once "
                f"from {size} units; give at most {longest}, or 'auto'"
            )
        length = min(length, steps)
        return Schedule(steps, length * self.batch_size / size, length)


def _bounds(name: str, value: Any) -> float | tuple[float, ...]:
    if is_per_layer(value):
        return tuple(_checks.positive(name, each) for each in value)
    return _checks.positive(name, value)


_OPTIONAL = {
    "epsilon": _checks.positive,
    "noise_multiplier": _checks.nonnegative,
    "epochs": _checks.positive,
    "steps": _checks.count,
    "max_grad_norm": _bounds,
    "max_records": _checks.count,
    "size": _checks.count,
}
