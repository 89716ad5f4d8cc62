"""``python -m lsops plan``."""

import argparse
import functools
import math
import re
import sys
import warnings
from typing import Any

from . import _checks

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SIZES = 8  # that are compared by default


def set_up(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--epsilon", type=_number, help="the budget, to find the noise for")
    goal.add_argument("--noise-multiplier", type=_number, help="the noise, to find the epsilon of")
    parser.add_argument("--delta", type=_number, required=True, help="well below 1 / examples")
    rate = parser.add_mutually_exclusive_group()
    rate.add_argument("--sample-rate", type=_number, help="each example's chance to be in a batch")
    rate.add_argument(
        "--batch-size",
        type=_whole_number,
        nargs="+",
        help="expected, over all processes; give several, or none, to compare them",
    )
    parser.add_argument(
        "--examples",
        type=_whole_number,
        help="or people, in the data set; needed with --batch-size",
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
    from .privacy._accounting.budget import warn_of_large_delta  # here, because its import is slow

    if options.examples is not None:
        _checks.count("--examples", options.examples)
    elif options.sample_rate is None:
        raise ValueError("give --batch-size and --examples together, or --sample-rate")
    if options.sample_rate is not None:
        rate = _checks.chance("--sample-rate", options.sample_rate)
        text = _lines(_run_at(rate, options))
    elif len(options.batch_size or ()) == 1:
        text = _lines(_run_at(_rate(options.batch_size[0], options), options))
    else:
        text = _comparison(options)
    # A batch holds at least one example, so the rate alone gives a least size of the data set.
    warn_of_large_delta(options.delta, options.examples or round(1 / options.sample_rate))
    return text


def _lines(run: dict[str, Any]) -> str:
    return "\n".join(f"{name}: {value:.10g}" for name, value in run.items())


def _rate(size: int, options: argparse.Namespace) -> float:
    size = _checks.count("--batch-size", size)
    return size / _checks.count("--examples", options.examples, minimum=size)


def _run_at(rate: float, options: argparse.Namespace) -> dict[str, Any]:
    from .privacy import epsilon_for, noise_multiplier_for
    from .privacy._report import rounded_up

    steps = options.steps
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
    rows = {"sample_rate": rate, "steps": steps, "noise_multiplier": noise, "epsilon": epsilon}
    return {**rows, "delta": delta}


def _comparison(options: argparse.Namespace) -> str:
    """The noise in the sum of all updates, over the number of gradients in that sum."""
    if options.epsilon is None or options.epochs is None:
        raise ValueError(
            "batch sizes are compared at one --epsilon and one number of --epochs; give those, or "
            "one --batch-size"
        )
    largest = max(options.examples // 2, 1).bit_length()
    sizes = options.batch_size or [2**k for k in range(largest)][-_SIZES:]
    runs = {size: _run_at(_rate(size, options), options) for size in sorted(set(sizes))}
    deviation = math.sqrt(2) if options.mechanism == "laplace" else 1.0  # of a draw of scale 1
    noises = {
        size: deviation * run["noise_multiplier"] / (size * math.sqrt(run["steps"]))
        for size, run in runs.items()
    }
    lines = ["batch_size     steps  noise_multiplier  noise_left  over_least"]
    for size, run in runs.items():
        lines.append(
            f"{size:10}{run['steps']:10}{run['noise_multiplier']:18.5g}{noises[size]:12.3g}"
            f"{noises[size] / min(noises.values()):12.2f}"
        )
    return "\n".join(lines)
