"""The Whittaker kernels against solves in hundreds of digits, on each of their routes."""

import functools

import numpy as np
import pytest
import torch

import lsops
import precise
from lsops import _native

orders = pytest.mark.parametrize("order", [1, 2, 3])


def smooth(device, y, sigma, weights=1.0, **options):
    tensor = torch.tensor(y, device=device)
    return lsops.whittaker(tensor, sigma, weights=weights, **options).cpu().numpy()


def assert_near(found, expected, y, bound):
    """Each line's error, relative to the largest value of its data and its solution."""
    scale = np.maximum(np.nanmax(abs(y), -1), abs(expected).max(-1))
    errors = abs(found - expected).max(-1) / scale
    assert errors.max() <= bound, errors


def gappy(shape, seed=0):
    """Values and weights. A fifth of all but the first three points are missing."""
    random = np.random.default_rng(seed)
    y, weights = random.normal(1, 1, shape), random.uniform(0.1, 3, shape)
    y[..., 3:][random.random(shape)[..., 3:] < 0.1] = np.nan
    weights[..., 3:][random.random(shape)[..., 3:] < 0.1] = 0
    return y, weights


@functools.cache
def short_lines(order):
    sigmas, cases = [1e-6, 1.0, 1e10], []
    for size in [*range(1, 9), 17]:
        y, weights = gappy((3, size), size)
        lines = zip(y, sigmas, weights, strict=True)
        cases.append((y, sigmas, weights, np.stack([precise.dense(*x, order) for x in lines])))
    return cases


@orders
def test_short_lines_against_a_dense_solve(backend, order):
    for y, sigmas, weights, expected in short_lines(order):
        assert_near(smooth(backend, y, sigmas, weights, order=order), expected, y, 1e-14)
        alone = smooth(backend, y[2], sigmas[2], weights[2], order=order)
        assert_near(alone, expected[2], y[2], 1e-14)


@orders
def test_the_banded_reference_is_the_dense_one(order):
    for y, sigmas, weights, expected in short_lines(order):
        found = [precise.banded(*line, order) for line in zip(y, sigmas, weights, strict=True)]
        np.testing.assert_allclose(found, expected, rtol=1e-15)


def hard_weights(size):
    random, at = np.random.default_rng(0), np.arange(size)
    return [
        np.ones(size),
        abs(at - size / 2) > size / 2 - 50,  # a long gap
        at < 20,  # a long gap at either end
        at >= size - 20,
        np.isin(at, [0, 1, size - 1]),  # just enough points
        np.isin(at, [500, 501, 502]),
        10 ** random.uniform(-15, 15, size),
        10 ** random.uniform(-60, 60, size) * (random.random(size) < 0.02),
        np.where(at == size // 3, 1e12, 1e-12),
        np.exp(-(np.linspace(-40, 40, size) ** 2)),  # down through the denormal numbers
    ]


@functools.cache
def hard_lines(order, sigma):
    weights = np.array(hard_weights(1100), float)
    y = np.random.default_rng(1).normal(3, 1, weights.shape)
    lines = zip(y, weights, strict=True)
    return y, weights, np.stack([precise.banded(line, sigma, w, order) for line, w in lines])


@orders
@pytest.mark.parametrize("sigma", [1e-100, 1e-6, 1e3, 1e10, 1e100])
def test_long_gaps_and_uneven_weights(backend, order, sigma):
    y, weights, expected = hard_lines(order, sigma)
    bound = 1e-9 if order == 3 else 1e-11
    assert_near(smooth(backend, y, sigma, weights, order=order), expected, y, bound)
    alone = [smooth(backend, a, sigma, w, order=order) for a, w in zip(y, weights, strict=True)]
    assert_near(np.stack(alone), expected, y, bound)


@functools.cache
def lines_of(size, order):
    y, weights = gappy((3, size))
    lines = zip(y, weights, strict=True)
    return y, weights, np.stack([precise.banded(line, 50, w, order) for line, w in lines])


@orders
@pytest.mark.parametrize("size", [15, 16, 33, 64, 65, 129, 512, 513, 577, 1024, 1025, 2049])
def test_lengths_around_the_edges_of_blocks(backend, order, size):
    y, weights, expected = lines_of(size, order)
    for lines in 1, 2, 3:
        found = smooth(backend, y[:lines], 50, weights[:lines], order=order)
        assert_near(found, expected[:lines], y[:lines], 1e-13)
        found = smooth(backend, y[:lines].T.copy(), 50, weights[:lines].T, order=order, dim=0)
        assert_near(found.T, expected[:lines], y[:lines], 1e-13)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("shared", [(), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_any_axis_with_weights_and_sigmas_that_broadcast(backend, dim, shared):
    shape, random = (11, 19, 17), np.random.default_rng(0)
    compact = [1 if axis in shared else n for axis, n in enumerate(shape)]
    y, weights = random.normal(size=shape), random.uniform(0.1, 3, compact)
    sigma = random.uniform(0, 9, compact[:dim] + compact[dim + 1 :])
    found = smooth(backend, y, sigma, weights, dim=dim)

    y, weights, found = (np.moveaxis(a, dim, -1) for a in np.broadcast_arrays(y, weights, found))
    identity = np.eye(shape[dim])
    differences = np.diff(identity, 2, axis=0)
    matrix = weights[..., None] * identity + sigma[..., None, None] * (differences.T @ differences)
    assert_near(found, np.linalg.solve(matrix, (weights * y)[..., None])[..., 0], y, 1e-12)


@orders
def test_a_polynomial_below_the_order_is_kept_across_any_gap(backend, order):
    at = np.linspace(-1, 1, 100_000)
    curve = np.polyval([3, -2, 1][-order:], at)
    y = np.where((abs(at) < 0.4) | (abs(at) > 0.9), np.nan, curve)
    for sigma in 1e10, 1e30:
        found, known = smooth(backend, y, sigma, order=order), ~np.isnan(y)
        assert_near(found[known], curve[known], y, 1e-15 * len(y))
        # The 5,000 points before the first are extrapolated from rounded values.
        assert_near(found, curve, y, 1e-15 * (len(y) + 5000 ** (order - 1)))


@orders
def test_sigma_0_returns_the_data(backend, order):
    y = np.random.default_rng(0).normal(size=(5, 70))
    assert np.array_equal(smooth(backend, y, 0, order=order), y)
    assert_near(smooth(backend, y, 0, 10 ** (20 * y), order=order), y, y, 1e-15)


@pytest.mark.parametrize("lines", [1, 11])
@pytest.mark.parametrize("at", [0, 700, 1099])
@pytest.mark.parametrize("value", [-1e-300, np.nan, np.inf, 1e101])
def test_a_bad_weight_is_found_anywhere(backend, lines, at, value):
    y, weights = np.ones((2, lines, 1100))
    y[-1, 700], weights[-1, at] = np.nan, value
    with pytest.raises(ValueError, match=rf"weights\[{lines - 1}, {at}\] must be finite"):
        smooth(backend, y, 1, weights)


@orders
@pytest.mark.parametrize("lines", [1, 11])
def test_a_line_needs_as_many_points_as_the_order(backend, order, lines):
    y = np.ones((lines, 90))
    y[-1, order:] = np.nan
    assert_near(smooth(backend, y, 1, order=order), np.ones_like(y), y, 1e-11)
    y[-1, 0] = np.nan
    with pytest.raises(ValueError, match=rf"y\[{lines - 1}, :\] has too few .* {order - 1} of 90"):
        smooth(backend, y, 1, order=order)


def test_threads_do_not_change_the_bits(backend, set_threads):
    y, weights = gappy((301, 200))
    results = []
    for threads in 1, 3:
        set_threads(threads)
        results.append(smooth(backend, y, 7, weights))
    assert np.array_equal(*results)
    assert_near(results[0][-1], precise.banded(y[-1], 7, weights[-1]), y[-1], 1e-13)


def test_the_binding_checks_its_arguments(device):
    y, out = torch.ones(2, 2, 5, 3, dtype=torch.float64, device=device)
    call = _native.module(y).whittaker
    for arguments, error, message in [
        ((y, y, y, out, 4), ValueError, "order must be an integer from 1 to 3"),
        ((y[0], y[0], y[0], out[0], 2), ValueError, "three axes"),
        ((y, y[:1], y, out, 2), ValueError, "weights has shape"),
        ((y, y, y.float(), out, 2), TypeError, "sigmas has dtype"),
        ((y, y, y, y, 2), ValueError, "overlap"),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments, False)
    assert not call(y, y, y, y.new_empty(3, 5, 2).permute(2, 1, 0), 2, False)
