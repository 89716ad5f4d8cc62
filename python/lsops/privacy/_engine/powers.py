"""The power of the batch's size by which a loss scales each example: 0 in a sum, -1 in a mean.

A plain number does not say whether it was worked out from the size. So each term of a loss has the
powers that it may have, and among them those that are likely.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

SMALL_COUNT = 10  # up to this, a count that was read is too likely to equal a constant


class Power(NamedTuple):
    """``is_total`` says that the term has been joined over the batch."""

    possible: frozenset[float] = frozenset({0})
    likely: frozenset[float] = frozenset({0})
    is_total: bool = False

    def times(self, other: "Power") -> "Power":
        return Power(
            frozenset(a + b for a in self.possible for b in other.possible),
            frozenset(a + b for a in self.likely for b in other.likely),
            self.is_total or other.is_total,
        )


def _power(possible: set[float], likely: set[float], is_total: bool = False) -> Power:
    return Power(frozenset(possible), frozenset(likely), is_total)


ONE, SUM, MEAN = Power(), Power(is_total=True), _power({-1}, {-1}, True)
ANY = _power({*range(-2, 3)}, {*range(-2, 3)})


def scaled(terms: frozenset[Power], factor: Power) -> frozenset[Power]:
    return terms if factor == ONE else frozenset(each.times(factor) for each in terms or [ONE])


def exactly(power: float) -> Power:
    return _power({power}, {power})


def of_weights(weights: Tensor, size: int) -> Power:
    """For a backward pass that starts from each row's loss, with these."""
    low, high = map(float, weights.detach().aminmax())
    is_known = low == high and math.isfinite(low) and low != 0
    return SUM.times(of_factor(low, size, False, True, False) if is_known else ANY)


def of_factor(factor: float, size: int, is_divisor: bool, is_read: bool, is_size: bool) -> Power:
    """For a product with this number, or for a quotient if it is that's reciprocal.

    The loop may have read the size, and the number may then be that or its reciprocal.
    """
    factor = abs(factor)
    if _is_whole(1 / (factor * size)):
        return _power({-1, 0}, {-1} if is_size else {-1, 0})
    if _is_whole(factor / size):
        return _power({0, 1}, {1} if is_size else {0, 1})
    if is_divisor:
        return ONE
    if is_read and factor < 0.5:
        top = Fraction(factor).limit_denominator(10**8).numerator
        if top > SMALL_COUNT and size % top == 0:  # as is len(x) / len(dataset)
            return _power({0, 1}, {1})
    # A weight over the size has more digits than the weight.
    if (is_read or factor < 0.1) and _digits(factor * size) <= 3:
        return _power({-1, 0}, {-1, 0} if _digits(factor * size) <= _digits(factor) else {0})
    return ONE


def _digits(number: float) -> int:
    fits = (n for n in range(1, 5) if math.isclose(float(f"{number:.{n}g}"), number, rel_tol=1e-12))
    return next(fits, 5)


def _is_whole(number: float) -> bool:
    return round(number) != 0 and math.isclose(number, round(number), rel_tol=1e-7)
