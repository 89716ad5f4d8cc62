"""``python -m lsops plan``."""

import argparse
import functools
import math
import re
import sys
import warnings

from . import _checks

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def set_up(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--epsilon", type=_number, help="the budget, to find the noise for")
    goal.add_argument("--noise-multiplier", type=_number, help="the noise, to find the epsilon of")
    parser.add_argument("--delta", type=_number, required=True, help="well below 1 / examples")
    rate = parser.add_mutually_exclusive_group(required=True)
    rate.add_argument("--sample-rate", type=_number, help="each example's chance to be in a batch")
    rate.add_argument("--batch-size", type=_whole_number, help="expected, over all processes")
    parser.add_argument(
        "--examples", type=_whole_number, help="in the data set; needed with --batch-size"
    )
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--steps", type=_whole_number)
    length.add_argument("--epochs", type=_number, help="of 1 / rate steps each, rounded")
    parser.add_argument("--accountant", type=str.lower, choices=("prv", "rdp"), default="prv")
    parser.add_argument(
        "--mechanism", type=str.lower, choices=("gaussian", "laplace"), default="gaussian"
    )
    parser.add_argument(
        "--parameters", type=_whole_number, default=0, help="how many numbers are trained"
    )
    parser.set_defaults(run=functools.partial(_run, parser))


def _number(text: str) -> float:
    """Reads 5e4, 50_000, 50,000 and 1/50000. A decimal comma, as in 0,005, is refused."""
    try:
        numerator, *rest = (
            float(part.replace(",", "") if _THOUSANDS.fullmatch(part) else part)
            for part in text.split("/", 1)
        )
        return numerator / rest[0] if rest else numerator
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(
            f"expected a number such as 0.01, 5e4, 50,000 or 1/60000, got {text!r}"
        ) from None


def _whole_number(text: str) -> int:
    value = _number(text)
    if not value.is_integer():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(value)


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            print(_plan(options))
    except ValueError as error:
        parser.error(str(error))
    except ArithmeticError:
        parser.error("the rate, the length or the noise is too extreme to account for")
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    return 0


def _plan(options: argparse.Namespace) -> str:
    from .privacy import epsilon_for, noise_multiplier_for  # here, because its import is slow
    from .privacy._accounting.budget import warn_of_large_delta
    from .privacy._report import rounded_up

    rate, steps = _rate(options), options.steps
    if steps is None:
        epochs = _checks.positive("--epochs", options.epochs)
        steps = math.ceil(epochs * round(1 / rate) * (1 - 1e-12))
    run = {name: getattr(options, name) for name in ("accountant", "mechanism", "parameters")}
    run |= {"sample_rate": rate, "steps": steps}
    noise, delta = options.noise_multiplier, options.delta
    if noise is None:
        found = noise_multiplier_for(target_epsilon=options.epsilon, target_delta=delta, **run)
        noise = rounded_up(found, 5)
    epsilon = rounded_up(epsilon_for(noise_multiplier=noise, delta=delta, **run), 5)
    # A batch holds at least one example, so the rate alone gives a least size of the data set.
    warn_of_large_delta(delta, options.examples or round(1 / rate))
    rows = {"sample_rate": rate, "steps": steps, "noise_multiplier": noise, "epsilon": epsilon}
    return "\n".join(f"{name}: {value:.10g}" for name, value in {**rows, "delta": delta}.items())


def _rate(options: argparse.Namespace) -> float:
    if options.batch_size is None:
        if options.examples is not None:
            _checks.count("--examples", options.examples)
        return _checks.chance("--sample-rate", options.sample_rate)
    if options.examples is None:
        raise ValueError("give --batch-size and --examples together, or --sample-rate")
    size = _checks.count("--batch-size", options.batch_size)
    return size / _checks.count("--examples", options.examples, minimum=size)
