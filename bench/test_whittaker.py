"""The Whittaker smoother at order 2 in float64, with a weight for each point of each line.

Every contender takes NumPy arrays, or lists where it needs them, and returns a new result. What
does not depend on the weights is prepared off the clock.
"""

import numpy as np
import pytest
import torch
from scipy.linalg import solveh_banded

import lsops
from tests.optional import require

SIGMA = 100.0
WORK = {"4096 lines of 512": (4096, 512), "one line of 1e6": (1, 10**6)}
LARGER = {
    "40960 lines of 512": ((40960, 512), (4096, 512)),
    "one line of 1e7": ((10**7,), (10**6,)),
}


def with_scipy(y, weights):
    """All lines as one banded system, in the layout that LAPACK takes without a copy."""
    ones = np.ones(y.shape[1] - 2)
    bands = np.zeros((y.shape[1], 3))
    for offset, products in enumerate(([1, 4, 1], [-2, -2], [1])):
        bands[: len(bands) - offset, offset] = SIGMA * np.convolve(ones, products)
    penalty = np.tile(bands, (len(y), 1))
    options = {"overwrite_ab": True, "overwrite_b": True, "check_finite": False}

    def call():
        matrix = penalty.copy()
        matrix[:, 0] += weights.ravel()
        return solveh_banded(matrix.T, (weights * y).ravel(), lower=True, **options)

    return call


def with_pybaselines(y, weights):
    """The system that its own algorithms reuse. pentapy is its fastest solver."""
    require("pentapy")
    system = require("pybaselines._banded_utils").PenalizedSystem(y.shape[1], SIGMA, 2)
    return lambda: [
        system.solve(system.add_diagonal(w), w * line, overwrite_b=True)
        for line, w in zip(y, weights, strict=True)
    ]


def with_eilers(y, weights):
    smoother = require("whittaker_eilers").WhittakerSmoother(SIGMA, 2, y.shape[1])
    pairs = list(zip(y.tolist(), weights.tolist(), strict=True))

    def smooth(line, w):
        smoother.update_weights(w)
        return smoother.smooth(line)

    return lambda: [smooth(*pair) for pair in pairs]


def with_lsops(y, weights, device):
    if device.type != "cpu":
        y, weights = (torch.from_numpy(array).to(device) for array in (y, weights))
    return lambda: lsops.whittaker(y, SIGMA, weights=weights)


PEERS = {
    "solveh_banded": with_scipy,
    "pybaselines": with_pybaselines,
    "whittaker-eilers": with_eilers,
}


def inputs(shape):
    return np.random.default_rng(0).uniform(0.1, 1, (2, *shape))


@pytest.mark.parametrize("contender", ["lsops", *PEERS])
@pytest.mark.parametrize("work", WORK)
def test_whittaker(timed, device, work, contender):
    y, weights = inputs(WORK[work])
    if contender == "lsops":
        call = with_lsops(y, weights, device)
    else:
        call = PEERS[contender](y, weights)
        expected = lsops.whittaker(y, SIGMA, weights=weights)
        np.testing.assert_allclose(np.reshape(call(), y.shape), expected, atol=1e-10)
    timed(f"whittaker, {work}", contender, call)


@pytest.mark.parametrize("contender", ["lsops", "a tenth of it"])
@pytest.mark.parametrize("work", LARGER)
def test_whittaker_is_linear(timed, device, work, contender):
    whole, tenth = LARGER[work]
    y, weights = inputs(whole if contender == "lsops" else tenth)
    timed(f"whittaker, {work}", contender, with_lsops(y, weights, device))
