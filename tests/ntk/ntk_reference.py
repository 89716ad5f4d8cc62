"""Slow and plain counterparts of lsops.ntk, from autograd, dense matrices and SciPy."""

import numpy as np
import torch
from scipy import optimize
from torch.nn import functional


def sphere(rows, features, dtype=torch.float64):
    return functional.normalize(torch.randn(rows, features, dtype=dtype))


def flat(module):
    return torch.cat([p.detach().reshape(-1) for p in module.parameters() if p.requires_grad])


def sizes(module):
    return [p.numel() for p in module.parameters() if p.requires_grad]


def jacobian(module, x):
    """One backward pass for each output: shape (rows * outputs, parameters)."""
    params = [p for p in module.parameters() if p.requires_grad]
    rows = []
    for output in module(x).reshape(-1):
        grads = torch.autograd.grad(output, params, retain_graph=True)
        rows.append(torch.cat([grad.reshape(-1) for grad in grads]))
    return torch.stack(rows)


def least_squares_in_balls(matrix, target, sizes, radius):
    """SciPy's minimum of mean((matrix v - target)^2) / 2, with each part of v in a ball."""
    matrix, target = np.asarray(matrix), np.asarray(target)
    masks = np.repeat(np.eye(len(sizes)), sizes, axis=1)
    result = optimize.minimize(
        lambda v: np.mean((matrix @ v - target) ** 2) / 2,
        np.zeros(matrix.shape[1]),
        jac=lambda v: matrix.T @ (matrix @ v - target) / len(target),
        constraints={
            "type": "ineq",
            "fun": lambda v: radius**2 - masks @ v**2,
            "jac": lambda v: -2 * masks * v,
        },
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 1000},
    )
    assert result.success, result.message
    return result
