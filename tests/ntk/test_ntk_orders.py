import math

import pytest

from lsops import ntk

COMMON = {"depth": 3, "in_features": 50, "radius": 2.0, "epsilon": 0.5, "delta": math.exp(-10)}


def test_noise_order_has_the_value_worked_out_by_hand():
    # max(3, 50 / m) * 2 * sqrt(25) * 10 * m^1.5 / (1000 * 0.5)^2
    assert ntk.noise_order(n=1000, width=100, steps=25, **COMMON) == pytest.approx(1.2)
    assert ntk.noise_order(n=1000, width=4, steps=25, **COMMON) == pytest.approx(0.04)


def test_excess_risk_order_has_the_value_worked_out_by_hand():
    assert ntk.excess_risk_order(n=4096, **COMMON) == pytest.approx(1 / 4 + 3 * 80 / 8)
    assert ntk.excess_risk_order(n=1, **COMMON) == pytest.approx(1 + 50 * 80)


def test_advice_is_narrower_when_the_steps_grow_with_n():
    assert ntk.width_advice(4096) == pytest.approx((2**6, 2**16))
    assert ntk.width_advice(4096, steps=64) == pytest.approx((2**6, 2**14))


def test_the_noise_order_stops_falling_at_the_advised_width():
    def at_the_edge(n):
        width = round(ntk.width_advice(n, steps=math.isqrt(n))[1])
        return ntk.noise_order(n=n, width=width, steps=math.isqrt(n), **COMMON)

    assert at_the_edge(2**12) == pytest.approx(at_the_edge(2**24))
