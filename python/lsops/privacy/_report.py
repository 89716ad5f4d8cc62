"""The guarantee of a run, as a reviewer needs it. It holds no key and nothing from the data."""

import datetime
import math
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from typing import Any

from .._smoothing import Smoothing
from ..optim._base import SmoothingOptimizer
from ._accounting import accountants, budget, history
from ._accounting.account import Account
from ._accounting.accountants import Accountant, mechanism_of

_ASSUMPTIONS = (
    "no statistic of a batch reaches the loss outside torch, as through NumPy",
    "only the parameters and the optimizer's state are released: no loss, batch or timing",
    "the number of examples, the initial weights, the preprocessing and all hyperparameters are "
    "public, and tuning on the private data is counted apart",
    "nobody else can read the memory or the traffic of the training processes",
)
_OWNER = "one owner: a person or other unit with all their records"
_CHANGES = {False: "is added or removed", True: "loses its gradient"}
_SEEDED = {True: "YES: whoever knows the seed can remove the noise", False: "no", None: "unknown"}
_CLIPPING: dict[Any, str] = {"automatic": ", automatic", "adaptive": " at first, then adaptive"}
_MONITORED = (
    "the training loss and the norms are noisy estimates, released within this epsilon for 1.9% "
    "more noise on the gradient than the multiplier"
)
_DELTAS = (1e-7, 1e-5, 1e-3, 0.01, 0.03, 0.1)  # the large ones give the best bounds on an attack
_FALSE_ALARMS = (0.001, 0.01)
_PACKAGES = ("lsops", "torch", "transformers", "peft", "trl")


@dataclass(frozen=True)
class PrivacyReport:
    """What ``report`` returns. ``str()`` is for reading, and ``to_dict()`` is JSON.

    Attributes:
        noise_multiplier: That of the last step. ``history`` has all, as (noise multiplier, sample
            rate, steps).
        max_grad_norm: As given; 1 under automatic ``clipping``. Epsilon does not depend on it.
        seeded: Whether any run that is counted here had a seed; None if that is not known.
        assumptions: What epsilon rests on, and the engine cannot see.
        doubts: Why no epsilon holds, if the engine has seen a reason. It is then infinite.
        epsilon_without_doubts: The figure that would have held.
        parameters: The most noise values in one release.
        date: When the report was made, in UTC.
        weights_sha256: The files that a trainer has saved with this report, and their hashes.
    """

    epsilon: float
    delta: float
    steps: int
    unit: str
    neighbours: str
    mechanism: str
    accountant: str
    sampling: str | None
    sample_rate: float | None
    expected_batch_size: float | None
    noise_multiplier: float | None
    history: tuple[history.Entry, ...]
    assumptions: tuple[str, ...]
    doubts: tuple[str, ...]
    max_grad_norm: float | tuple[float, ...] | None = None
    strategy: str | None = None
    grad_sample_mode: str | None = None
    processes: int | None = None
    secure_mode: bool | None = None
    seeded: bool | None = None
    clipping: str | None = None
    epsilon_without_doubts: float | None = None
    correlation: int = 1
    monitor: bool = False
    target_epsilon: float | None = None
    target_delta: float | None = None
    max_records: int | None = None
    smoothing: tuple[str, ...] | None = None
    parameters: int = 0
    versions: Mapping[str, str] = field(default_factory=dict, compare=False)
    date: str | None = field(default=None, compare=False)
    weights_sha256: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def epsilons(self) -> dict[float, float]:
        """Epsilon by delta, for its own and some others. All hold at once."""
        counter = accountants.create("rdp" if self.accountant == "rdp" else "prv", self.mechanism)
        counter.history = list(self.history)
        found = {
            delta: math.inf if self.doubts else budget.epsilon(counter, delta, self.parameters, {})
            for delta in _DELTAS
        }
        return dict(sorted({**found, self.delta: self.epsilon}.items()))

    @property
    def attack(self) -> dict[float, float]:
        """By its rate of false alarms, the most often that any test can detect a unit's use."""
        return _attack(self.epsilons)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON's types. An infinite epsilon, which JSON lacks, is None."""
        epsilons = self.epsilons
        derived = {"epsilons": epsilons, "attack": _attack(epsilons)}
        return {name: _plain(value) for name, value in (vars(self) | derived).items()}

    def __str__(self) -> str:
        noise = _span([entry[0] for entry in self.history], self.noise_multiplier)
        rate = _span([entry[1] for entry in self.history], self.sample_rate)
        batch = f"rate {rate}, expected batch {_text(self.expected_batch_size)}"
        has_target, epsilons = self.target_epsilon is not None, self.epsilons
        detected = (
            f"{rounded_up(100 * hits, 2):g}% of the time if it is wrong about {100 * alarms:g}%"
            for alarms, hits in _attack(epsilons).items()
        )
        rows = {
            "target": has_target * f"epsilon {self.target_epsilon} at delta {self.target_delta}",
            "attack": "a test of whether a unit was trained on can detect that at most "
            f"{' of those left out, and '.join(detected)}",
            "epsilons": ", ".join(
                f"{rounded_up(epsilon, 3):g} at delta {delta:g}"
                for delta, epsilon in epsilons.items()
            ),
            "unit": self.unit,
            "neighbours": self.neighbours,
            "sampling": f"{self.sampling}, {batch}" if self.sampling else "not set up here",
            "steps": str(self.steps),
            "noise": f"{self.mechanism}, multiplier {noise}",
            "correlation": f"blocks of {self.correlation} steps, each counted as one at that rate"
            if self.correlation > 1
            else "none",
            "statistics": self.monitor * _MONITORED,
            "bound": _text(self.max_grad_norm) + _CLIPPING.get(self.clipping, ""),
            "smoothing": f"{'; '.join(self.smoothing)}; {self.strategy}"
            if self.smoothing
            else "none" * (self.smoothing is not None),
            "accountant": self.accountant,
            "seeded": _SEEDED[self.seeded],
            "versions": ", ".join(map(" ".join, self.versions.items())),
            "date": self.date,
        }
        lines = [f"epsilon {rounded_up(self.epsilon, 4):.4g} at delta {self.delta:g}"]
        if self.doubts and self.epsilon_without_doubts is not None:
            lines[0] += f"; without the doubts, {rounded_up(self.epsilon_without_doubts, 4):.4g}"
        lines += [_wrapped(f"  {name:<12}", value) for name, value in rows.items() if value]
        lines += [f"  sha256      {own}  {name}" for name, own in self.weights_sha256.items()]
        for title, items in ("assumptions", self.assumptions), ("doubts", self.doubts):
            lines += [f"{title}:{'' if items else ' none'}", *(_wrapped("  - ", i) for i in items)]
        return "\n".join(lines)


def make_report(
    epsilon: float, delta: float, accountant: Accountant, doubts: Sequence[str]
) -> PrivacyReport:
    """What the accountant knows. Its owner fills in the settings."""
    account = Account.of(accountant)
    kind = "owner" if account.owners else "example"
    kind += f" in {account.owners!r}" if isinstance(account.owners, str) else ""
    return PrivacyReport(
        epsilon=math.inf if doubts else epsilon,
        epsilon_without_doubts=epsilon,
        delta=float(delta),
        steps=history.count(accountant.history),
        unit=_OWNER if account.owners else "one example: one index of the dataset",
        neighbours=f"one {kind} {_CHANGES[account.is_dealt]}",
        mechanism=mechanism_of(accountant),
        accountant=accountant.mechanism(),
        sampling=None,
        sample_rate=None,
        expected_batch_size=None,
        noise_multiplier=float(accountant.history[-1][0]) if accountant.history else None,
        history=history.merged(account.with_spared().history),
        assumptions=_ASSUMPTIONS,
        doubts=tuple(doubts),
        seeded=account.seeded,
        parameters=account.elements,
        versions={
            name: str(version)
            for name in _PACKAGES
            if (version := getattr(sys.modules.get(name), "__version__", None))
        },
        date=datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
    )


def smoothing_in(optimizer: Any) -> tuple[str, ...]:
    """Each different smoothing of an optimizer's param groups, by what is not the default."""
    inner = getattr(optimizer, "original_optimizer", optimizer)
    groups = inner.param_groups if isinstance(inner, SmoothingOptimizer) else ()
    usual, found = vars(Smoothing()), (vars(Smoothing.of(group)) for group in groups)
    texts = (
        ", ".join(f"{name} {value}" for name, value in own.items() if value != usual[name])
        for own in found
        if own["sigma"]
    )
    return tuple(dict.fromkeys(texts))


def rounded_up(value: float, digits: int) -> float:
    """The safe side, for an epsilon and for a noise multiplier alike."""
    return float(Context(prec=digits, rounding=ROUND_CEILING).create_decimal(str(value)))


def _attack(epsilons: Mapping[float, float]) -> dict[float, float]:
    pairs = [(delta, math.exp(min(epsilon, 99))) for delta, epsilon in epsilons.items()]
    return {
        alarms: min(1.0, *(alarms * factor + delta for delta, factor in pairs))
        for alarms in _FALSE_ALARMS
    }


def _span(values: Sequence[float], default: float | None) -> str:
    ends = min(values, default=default), max(values, default=default)
    return " to ".join(dict.fromkeys(map(_text, ends)))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    return None if value == math.inf else value


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{len(value)} per-layer bounds, from {_text(min(value))} to {_text(max(value))}"
    return "unknown" if value is None else f"{value:.5g}"


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(text, 88, initial_indent=label, subsequent_indent=" " * len(label))
