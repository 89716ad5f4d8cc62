"""References for the Whittaker smoother, in hundreds of digits. Nothing here uses lsops."""

import decimal
import itertools
import math

import mpmath
import numpy as np

DIGITS = 300  # the matrices' condition numbers stay below 1e240


def _system(y, sigma, weights, order, number):
    """The entries of W + sigma D^T D that are not zero, by row and column, and W y."""
    weights = np.where(np.isnan(y), 0, np.broadcast_to(weights, len(y))).tolist()
    rows = [{i: number(w)} for i, w in enumerate(weights)]
    stencil = [(-1) ** k * math.comb(order, k) for k in range(order + 1)]
    strength = number(float(sigma))
    for start in range(len(y) - order):
        for (i, a), (j, b) in itertools.product(enumerate(stencil, start), repeat=2):
            rows[i][j] = rows[i].get(j, 0) + strength * (a * b)
    pairs = zip(weights, np.asarray(y, float).tolist(), strict=True)
    return rows, [number(w) * number(value if w else 0) for w, value in pairs]


def dense(y, sigma, weights=1.0, order=2):
    """One short line, by mpmath's LU on the whole matrix."""
    with mpmath.workdps(DIGITS):
        rows, right = _system(y, sigma, weights, order, mpmath.mpf)
        matrix = mpmath.matrix([[row.get(j, 0) for j in range(len(y))] for row in rows])
        return np.array([float(value) for value in mpmath.lu_solve(matrix, right)])


def banded(y, sigma, weights=1.0, order=2, right=None):
    """One line of any length, by elimination within the band. ``right`` replaces W y."""
    with decimal.localcontext(decimal.Context(DIGITS)):
        rows, z = _system(y, sigma, weights, order, decimal.Decimal)
        if right is not None:
            z = [decimal.Decimal(value) for value in right]
        for i, row in enumerate(rows):
            later = [j for j in row if j > i]
            for below in later:
                factor = row[below] / row[i]
                z[below] -= factor * z[i]
                for j in later:
                    rows[below][j] -= factor * row[j]
        for i, row in reversed(list(enumerate(rows))):
            z[i] = (z[i] - sum(row[j] * z[j] for j in row if j > i)) / row[i]
        return np.array(z, float)
