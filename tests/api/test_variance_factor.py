import numpy as np
import pytest

import reference
from lsops import variance_factor


@pytest.mark.parametrize("order", [1, 2, 8])
@pytest.mark.parametrize("n", [1, 2, 3, 40])
def test_is_the_trace(n, order):
    inverse = np.linalg.inv(reference.matrix(n, 0.7, order))
    expected = np.trace(inverse @ inverse) / n
    assert variance_factor(0.7, order=order, n=n) == pytest.approx(expected, rel=1e-10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sigma", [0, 1e-300, 1e-9, 1, 5, 1e8, 1e200])
def test_limit_at_order_one(sigma):
    expected = (1 + 2 * sigma) / (1 + 4 * sigma) ** 1.5
    assert variance_factor(sigma) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", range(2, 9))
@pytest.mark.parametrize("sigma", [1e-4, 1, 1e8])
def test_limit_is_that_of_long_rings(sigma, order):
    expected = variance_factor(sigma, order=order, n=2**16)
    assert variance_factor(sigma, order=order) == pytest.approx(expected, rel=1e-12)


def test_a_ring_longer_than_one_chunk():
    assert variance_factor(1, n=2**21 + 3) == pytest.approx(3 / 5**1.5, rel=1e-12)


@pytest.mark.parametrize("options", [{"sigma": -1}, {"order": 9}, {"n": 0}, {"n": 2.5}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        variance_factor(**{"sigma": 1, **options})
