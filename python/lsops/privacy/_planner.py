"""A budget worked out before there is a model or a data set, by the engine's own functions."""

from .. import _checks
from ._accounting import accountants, budget


def noise_multiplier_for(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    steps: int,
    accountant: str = "prv",
    mechanism: str = "gaussian",
    parameters: int = 0,
    epsilon_tolerance: float | None = None,
) -> float:
    """The noise multiplier that ``make_private_with_epsilon`` would choose.

    Args:
        parameters: How many numbers are trained. The ends of the sampler's tails take a share of
            delta for each, which matters once parameters x steps / delta nears 1e17.
    """
    return budget.calibrate(
        accountants.create(accountant, mechanism),
        target=target_epsilon,
        tolerance=epsilon_tolerance,
        delta=target_delta,
        rate=_checks.chance("sample_rate", sample_rate),
        steps=_checks.count("steps", steps),
        elements=_checks.count("parameters", parameters, minimum=0),
        options={},
    )


def epsilon_for(
    *,
    noise_multiplier: float,
    delta: float,
    sample_rate: float,
    steps: int,
    accountant: str = "prv",
    mechanism: str = "gaussian",
    parameters: int = 0,
) -> float:
    """What ``get_epsilon`` would report after these steps. See ``noise_multiplier_for``."""
    counter = accountants.create(accountant, mechanism)
    multiplier = _checks.nonnegative("noise_multiplier", noise_multiplier)
    rate = _checks.chance("sample_rate", sample_rate)
    if steps := _checks.count("steps", steps, minimum=0):
        counter.history = [(multiplier, rate, steps)]
    return budget.claim(counter, delta, _checks.count("parameters", parameters, minimum=0), {})
