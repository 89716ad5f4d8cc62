"""The guarantee of a run, as a reviewer needs it. It holds no key and nothing from the data."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Any

from ._accounting import history
from ._accounting.account import Account
from ._accounting.accountants import Accountant, mechanism_of

_ASSUMPTIONS = (
    "no statistic of a batch reaches the loss outside torch, as through NumPy",
    "only the parameters and the optimizer's state are released: no loss, batch or timing",
    "the number of examples, the initial weights, the preprocessing and all hyperparameters are "
    "public, and tuning on the private data is counted apart",
    "nobody else can read the memory or the traffic of the training processes",
)
_SEEDED = {True: "YES: whoever knows the seed can remove the noise", False: "no", None: "unknown"}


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

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON's types. An infinite epsilon, which JSON lacks, is None."""
        return {name: _plain(value) for name, value in vars(self).items()}

    def __str__(self) -> str:
        noise = _span([entry[0] for entry in self.history], self.noise_multiplier)
        rate = _span([entry[1] for entry in self.history], self.sample_rate)
        batch = f"rate {rate}, expected batch {_text(self.expected_batch_size)}"
        rows = {
            "unit": self.unit,
            "neighbours": self.neighbours,
            "sampling": f"{self.sampling}, {batch}" if self.sampling else "not set up here",
            "steps": str(self.steps),
            "noise": f"{self.mechanism}, multiplier {noise}",
            "bound": _text(self.max_grad_norm) + ", automatic" * (self.clipping == "automatic"),
            "accountant": self.accountant,
            "seeded": _SEEDED[self.seeded],
        }
        lines = [f"epsilon {rounded_up(self.epsilon, 4):.4g} at delta {self.delta:g}"]
        if self.doubts and self.epsilon_without_doubts is not None:
            lines[0] += f"; without the doubts, {rounded_up(self.epsilon_without_doubts, 4):.4g}"
        lines += [_wrapped(f"  {name:<12}", value) for name, value in rows.items()]
        for title, items in ("assumptions", self.assumptions), ("doubts", self.doubts):
            lines += [f"{title}:{'' if items else ' none'}", *(_wrapped("  - ", i) for i in items)]
        return "\n".join(lines)


def make_report(
    epsilon: float, delta: float, accountant: Accountant, doubts: Sequence[str]
) -> PrivacyReport:
    """What the accountant knows. Its owner fills in the settings."""
    return PrivacyReport(
        epsilon=math.inf if doubts else epsilon,
        epsilon_without_doubts=epsilon,
        delta=float(delta),
        steps=history.count(accountant.history),
        unit="one example: one index of the dataset",
        neighbours="one example is added or removed",
        mechanism=mechanism_of(accountant),
        accountant=accountant.mechanism(),
        sampling=None,
        sample_rate=None,
        expected_batch_size=None,
        noise_multiplier=float(accountant.history[-1][0]) if accountant.history else None,
        history=history.merged(accountant.history),
        assumptions=_ASSUMPTIONS,
        doubts=tuple(doubts),
        seeded=Account.of(accountant).seeded,
    )


def rounded_up(value: float, digits: int) -> float:
    """The safe side, for an epsilon and for a noise multiplier alike."""
    return float(Context(prec=digits, rounding=ROUND_CEILING).create_decimal(str(value)))


def _span(values: Sequence[float], default: float | None) -> str:
    ends = min(values, default=default), max(values, default=default)
    return " to ".join(dict.fromkeys(map(_text, ends)))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return None if value == math.inf else value


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{len(value)} per-layer bounds, from {_text(min(value))} to {_text(max(value))}"
    return "unknown" if value is None else f"{value:.5g}"


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(text, 88, initial_indent=label, subsequent_indent=" " * len(label))
