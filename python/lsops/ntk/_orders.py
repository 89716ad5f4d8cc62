"""Conjectured orders of growth of DP-SGD's excess risk. None of them is a guarantee."""

import math

from .. import _checks


def noise_order(
    *,
    n: int,
    width: int,
    steps: int,
    depth: int,
    in_features: int,
    radius: float,
    epsilon: float,
    delta: float,
) -> float:
    """``max(L, d / m) R sqrt(T) log(1 / delta) m^(3/2) / (n epsilon)^2``: the noise's share.

    An order of growth without its constant, and no guarantee: only the ratio of two values means
    anything. m is the width, T the steps, L the depth, d the input's length and R the radius.
    """
    n = _checks.count("n", n)
    width = _checks.count("width", width)
    steps = _checks.count("steps", steps)
    shape = max(_checks.count("depth", depth), _checks.count("in_features", in_features) / width)
    privacy = (
        -math.log(_checks.probability("delta", delta)) / _checks.positive("epsilon", epsilon) ** 2
    )
    return shape * _checks.positive("radius", radius) * privacy * math.sqrt(steps * width**3) / n**2


def excess_risk_order(
    *, n: int, depth: int, in_features: int, radius: float, epsilon: float, delta: float
) -> float:
    """``n^(-1/6) + max(L, d / n) R log(1 / delta) / (epsilon^2 n^(1/4))``.

    The whole excess risk at width n and sqrt(n) steps. Each term is an order of growth without
    its constant, so the sum is no guarantee.
    """
    one_step = noise_order(
        n=n,
        width=n,
        steps=1,
        depth=depth,
        in_features=in_features,
        radius=radius,
        epsilon=epsilon,
        delta=delta,
    )
    return math.pow(n, -1 / 6) + one_step * math.pow(n, 1 / 4)


def width_advice(n: int, *, steps: int = 1) -> tuple[float, float]:
    """The widths ``sqrt(n)`` and ``n^(4/3) / steps^(1/3)``, between which to choose.

    Orders of growth without constants, and no guarantee. Past the upper one ``noise_order`` no
    longer falls with n. It is ``n^(4/3)`` for a fixed number of steps, and ``n^(7/6)`` for
    sqrt(n) of them.
    """
    n = _checks.count("n", n)
    return math.sqrt(n), math.pow(n**4 / _checks.count("steps", steps), 1 / 3)
