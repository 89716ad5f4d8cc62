"""The reference itself, against two methods that share nothing with it."""

import numpy as np
import pytest

import reference


@pytest.mark.parametrize("order", range(1, 9))
@pytest.mark.parametrize("n", [1, 2, 3, 4, 17, 64])
@pytest.mark.parametrize("sigma", [0, 0.3, 10])
def test_equals_a_dense_solve(n, sigma, order):
    x = np.random.default_rng(n).normal(size=n)
    dense = np.linalg.solve(reference.matrix(n, sigma, order), x)
    limit = 8 * np.finfo(float).eps * (1 + 4**order * sigma) * np.abs(x).max()
    assert np.abs(reference.solve(x, sigma, order) - dense).max() <= limit


@pytest.mark.parametrize("n", [3, 4, 31, 1000])
@pytest.mark.parametrize("sigma", [0.01, 1, 100])
def test_equals_thomas_with_sherman_morrison(n, sigma):
    x = np.random.default_rng(n).normal(size=n)
    assert np.abs(reference.solve(x, sigma) - reference.textbook_thomas(x, sigma)).max() < 1e-13
