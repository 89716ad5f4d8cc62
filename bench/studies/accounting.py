"""Epsilon by steps of the Poisson-sampled Gaussian mechanism, under four ways to add them up."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from opacus.accountants.analysis import gdp
from scipy import optimize

import lsops
from examples.support.training import DELTA

from ._context import Context
from ._report import distinct, where
from ._study import Study

LABELS = {
    "advanced": "advanced composition",
    "rdp": "moments (RDP)",
    "prv": "PRV, the default",
    "gdp": "Gaussian DP (not a bound)",
}


@dataclass(frozen=True)
class Settings:
    rate: float = 0.01
    noise_multipliers: tuple[float, ...] = (0.8, 5.0)
    steps: tuple[int, ...] = (10, 30, 100, 300, 1000, 3000, 10000)


def spent_epsilon(
    context: Context,
    *,
    noise_multiplier: float,
    rate: float,
    steps: int,
    delta: float,
    accountant: str = "prv",
) -> float:
    return lsops.privacy.epsilon_for(
        noise_multiplier=noise_multiplier,
        delta=delta,
        sample_rate=rate,
        steps=steps,
        accountant=accountant,
    )


def gaussian_dp(noise_multiplier: float, rate: float, steps: int, delta: float) -> float:
    """The central limit approximation. It comes from Opacus, because lsops refuses it."""
    return float(
        gdp.compute_eps_poisson(
            steps=steps, noise_multiplier=noise_multiplier, sample_rate=rate, delta=delta
        )
    )


def advanced_composition(noise_multiplier: float, rate: float, steps: int, delta: float) -> float:
    """The advanced composition theorem, over steps that sampling has amplified.

    One step is calibrated exactly, and delta is split as well as a grid allows between the steps
    and the theorem's own slack.
    """

    def total(share: float) -> float:
        step_delta = min(0.5, share * delta / (steps * rate))

        def excess(log_epsilon: float) -> float:
            budget = {"epsilon": math.exp(log_epsilon), "delta": step_delta}
            return lsops.privacy.gaussian_std(sensitivity=1.0, **budget) - noise_multiplier

        unsampled = math.exp(optimize.brentq(excess, -20, 6) if excess(-20) > 0 else -20)
        step = math.log1p(rate * math.expm1(unsampled))
        slack = (1 - share) * delta
        return step * (math.sqrt(-2 * steps * math.log(slack)) + steps * math.expm1(step))

    return min(total(share) for share in np.linspace(0.1, 0.9, 5).tolist())


def run(context: Context, settings: Settings) -> dict[str, Any]:
    calls = [
        {"noise_multiplier": z, "rate": settings.rate, "steps": steps, "delta": DELTA}
        for z in settings.noise_multipliers
        for steps in settings.steps
    ]
    rows = [
        {**call, "advanced": advanced_composition(**call), "gdp": gaussian_dp(**call)}
        for call in calls
    ]
    for name in "rdp", "prv":
        found = context.runs(name, spent_epsilon, [{**call, "accountant": name} for call in calls])
        for row, epsilon in zip(rows, found, strict=True):
            row[name] = epsilon
    return {"rows": rows}


def plot(figure: Figure, results: dict[str, Any]) -> None:
    multipliers = distinct(results["rows"], "noise_multiplier")
    panels = figure.subplots(1, len(multipliers), squeeze=False)[0]
    for axes, z in zip(panels, multipliers, strict=True):
        rows = where(results["rows"], noise_multiplier=z)
        for name, label in LABELS.items():
            style = "--" if name == "gdp" else ".-"
            axes.loglog(distinct(rows, "steps"), [row[name] for row in rows], style, label=label)
        axes.set_title(f"noise multiplier {z:g}, sampling rate {rows[0]['rate']:g}")
        axes.set(xlabel="steps", ylabel=f"epsilon at delta {rows[0]['delta']:g}")
    panels[-1].legend(fontsize=8)


STUDY = Study(
    "Epsilon by steps under advanced composition, RDP, Gaussian DP and PRV accounting",
    quick=Settings(steps=(10, 100, 1000)),
    full=Settings(),
    run=run,
    plot=plot,
)
